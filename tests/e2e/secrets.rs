//! A secret is nowhere to be found, and a caller's text steers nothing that shows it.

use serde_json::json;

use crate::support::{
    browser::Browser,
    client::{self, check_body},
    peers::Collector,
    penstock::Penstock,
    postgres::{Postgres, program},
    process::{eventually, output_of},
    redis::Redis,
};

const MARK: &str = "hunter2";
const RULES: &str = "\
- key: api_key
  detailed_metric: true
  rate_limits:
  - { name: pace, algorithm: token_bucket, limit: 2, per: 1d, block: 1h }
  - { name: quota, algorithm: fixed_window, limit: 9, per: 365d, hold: 1h, store: ledger }
- { key: api_key, value: hunter2-spelt, rate_limit: { algorithm: gcra, limit: 0, per: 1d } }
- { key: partner, value: hunter2-redacted, redact: true, rate_limit: { algorithm: gcra, limit: 0, per: 1d } }
- key: org
  descriptors:
  - { key: email, value_to_metric: true, rate_limit: { name: seats, algorithm: fixed_window, limit: 1, per: 365d, hold: 1h, store: ledger } }
- { key: cookie, regex: 'sid=(?<who>.*)', rate_limit: { algorithm: concurrency, limit: 1, hold: 1h, by: who, adaptive: { latency: 1s } } }
keys: { email: { secret: true } }";

const CALLS: [&str; 9] = [
    "api_key=hunter2-matched",
    "api_key=hunter2-spelt",
    "partner=hunter2-redacted",
    "partner=hunter2-other",
    "org=acme,email=hunter2-declared",
    "email=hunter2-misplaced,org=acme",
    "cookie=sid=hunter2-group",
    "authorization=Bearer-hunter2-unmatched",
    "X-Session-Id=hunter2-named",
];

fn everything_in(redis: &Redis) -> String {
    let contents = |key: &String| {
        let parts: Vec<Vec<u8>> = match &*redis.run::<String>(&format!("TYPE {key}")) {
            "string" => vec![redis.run(&format!("GET {key}"))],
            "hash" => redis.run(&format!("HGETALL {key}")),
            "zset" => redis.run(&format!("ZRANGE {key} 0 -1")),
            "none" => Vec::new(),
            other => panic!("{key} is a {other}"),
        };
        format!("{key} {}\n", String::from_utf8_lossy(&parts.concat()))
    };
    redis.run::<Vec<String>>("KEYS *").iter().map(contents).collect()
}

fn dump_of(postgres: &Postgres) -> String {
    let mut dump = program("pg_dump");
    let dump = output_of(dump.env("PGOPTIONS", "-c bytea_output=escape").arg(postgres.url()));
    String::from_utf8(dump.stdout).unwrap()
}

#[test]
fn a_planted_secret_is_in_no_store_log_metric_trace_route_or_page() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let (collector, port, _serving) = Collector::start();
    let (ledger, traces) =
        (format!("ledger={}", postgres.url()), format!("http://127.0.0.1:{port}"));
    let stores = ["--redis", &redis.url(), "--store", &ledger];
    let tracing = ["--otlp-endpoint", &traces, "--otlp-protocol", "grpc", "--log-level", "debug"];
    let mut server = Penstock::start(RULES, &[&stores[..], &tracing].concat());
    // A replica stores its summary only for others to read.
    let _reader = Penstock::start(RULES, &stores);
    let parent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
    for (domain, call) in
        CALLS.repeat(3).into_iter().flat_map(|call| [("test", call), ("tset", call)])
    {
        let (headers, body) = ([("traceparent", parent.as_bytes())], check_body(domain, call));
        client::send("POST", server.address("http"), "/v1/check", &headers, &body.to_string());
    }
    let mut found = Vec::new();
    for command in [
        "override set test api_key=hunter2-overridden --limit 7",
        "override set test org=acme,email=hunter2-overridden --limit 7",
        "grant test api_key=hunter2-granted --name quota --amount 5",
        "grant test api_key=hunter2-credited --name quota --amount 5 --expires never",
        "adjust test api_key=hunter2-adjusted --name quota --amount 5 --id a --reason r",
        "reset test api_key=hunter2-reset",
        "explain test api_key=hunter2-spelt partner=hunter2-other cookie=sid=hunter2-group",
        "charges test --owner api_key=hunter2-matched",
    ] {
        found.push((command, server.manage(command).unwrap()));
    }
    let routes = ["/v1/top", "/v1/fleet", "/v1/rules", "/v1/status", "/v1/overrides"];
    for route in routes.into_iter().chain([
        "/v1/usage?domain=test",
        "/v1/charges?domain=test",
        "/v1/credits?domain=test",
    ]) {
        let reply = client::get(server.address("admin"), route, &[]);
        assert_eq!(reply.status, 200, "{route}");
        found.push((route, reply.body));
    }
    let page = Browser::open(&format!("http://{}/", server.address("admin")));
    page.shows("body", "authorization=#.*org=acme,email=#|org=acme,email=#.*authorization=#");
    found.push(("the page", page.run("return document.body.outerHTML", json!([])).to_string()));
    found.push(("the metrics", server.get("/metrics").body));
    let stored = eventually("a summary is stored", || {
        Some(everything_in(&redis)).filter(|all| all.contains("authorization=#"))
    });
    found.extend([("Redis", stored), ("PostgreSQL", dump_of(&postgres))]);
    server.stop();
    found.push(("the log", server.process.log()));
    found.push(("the traces", format!("{:?}", collector.0.lock())));

    let digest = regex::Regex::new("#[0-9a-f]{16}").unwrap();
    for (place, text) in found {
        assert!(!text.contains(MARK), "{place}: {text}");
        let is_only_figures = ["adjust", "reset", "grant"].iter().any(|own| place.starts_with(own));
        assert!(is_only_figures || digest.is_match(&text), "{place} shows no digest: {text}");
    }
}

#[test]
fn what_was_stored_before_a_key_became_secret_is_listed_as_a_digest_and_still_applies() {
    let rules =
        "- { key: user, rate_limit: { algorithm: fixed_window, limit: 9, per: 365d, hold: 1h } }";
    let postgres = Postgres::start();
    let store = ["--store", &format!("default={}", postgres.url())];
    let earlier = Penstock::start(rules, &store);
    earlier.set_override("user=hunter2", 20);
    earlier.reserve("user=hunter2");

    let server = Penstock::start(&format!("{rules}\nkeys: {{ user: {{ secret: true }} }}"), &store);
    for command in ["override export", "usage test", "charges test --json"] {
        let listing = server.manage(command).unwrap();
        assert!(listing.contains('#') && !listing.contains(MARK), "{command}: {listing}");
    }
    let export = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&export, server.manage("override export").unwrap()).unwrap();
    server.remove_override("user=hunter2");
    assert_eq!(server.left("user=hunter2"), 8);
    server.manage(&format!("override import {}", export.path().display())).unwrap();
    assert_eq!(server.left("user=hunter2"), 19);
}

#[test]
fn one_domains_secret_hides_nothing_on_the_bills_of_another() {
    let rules = "\
- { key: user, rate_limit: { algorithm: fixed_window, limit: 9, per: 365d, hold: 1h } }
---
{ domain: other, keys: { user: { secret: true } } }";
    let postgres = Postgres::start();
    let server = Penstock::start(rules, &["--store", &format!("default={}", postgres.url())]);
    server.set_override("user=ada", 20);
    server.reserve("user=ada");
    for command in ["override list", "usage test", "charges test --owner user=ada"] {
        let listing = server.manage(command).unwrap();
        assert!(listing.contains("user=ada"), "{command}: {listing}");
    }
}

#[test]
fn a_digest_in_place_of_a_value_is_refused() {
    let server =
        Penstock::start("- { key: token, rate_limit: { unit: year, requests_per_unit: 1 } }", &[]);
    assert_eq!(server.admitted("token=hunter2", 2), 1);
    let top = client::get(server.address("admin"), "/v1/top", &[]).body;
    let shown = regex::Regex::new("token=#[0-9a-f]+").unwrap().find(&top).unwrap().as_str();
    for command in [format!("reset test {shown}"), format!("override set test {shown} --limit 9")] {
        assert!(server.manage(&command).unwrap_err().contains("is a digest"), "{command}");
    }
    assert_eq!(server.listed_overrides(), Some(Vec::new()));
}

#[test]
fn hidden_characters_are_escaped_wherever_a_value_is_shown_and_can_be_given_back() {
    let rules = "- { key: user, detailed_metric: true, rate_limit: { algorithm: fixed_window, limit: 1, per: 365d, hold: 1h } }";
    let postgres = Postgres::start();
    let server = Penstock::start(rules, &["--store", &format!("default={}", postgres.url())]);
    let (caller, escaped) = ("user=a\u{202e}b\u{9b}c", r"user=a\xe2\x80\xaeb\xc2\x9bc");
    assert_eq!(server.admitted(caller, 2), 1);
    server.manage("adjust test user=b --amount 1 --id a\u{202e} --reason r\u{202e}").unwrap();
    server.post("/v1/check", check_body("d\u{202e}", "k\u{9b}=v"));

    let page = Browser::open(&format!("http://{}/", server.address("admin")));
    let mut shown = vec![page.shows("body", &regex::escape(escaped)), server.get("/metrics").body];
    server.logged("denied");
    shown.push(server.process.log());
    for command in
        ["usage test --csv", "charges test --csv", "charges test --json", "top", "top --json"]
    {
        shown.push(server.manage(command).unwrap());
    }
    for text in shown {
        let has_caller = ["xaeb", "u202eb", "u{202e}b"].iter().any(|end| text.contains(end));
        assert!(has_caller && !text.contains(['\u{202e}', '\u{9b}']), "{text}");
    }
    page.click("denied", escaped);
    page.shows("#explanation", "Denied by user");
    server.manage(&format!("reset test {escaped}")).unwrap();
    assert_eq!(server.admitted(caller, 2), 1);
}
