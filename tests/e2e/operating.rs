//! The admin listener, and the commands that call a running server.

use std::fs;

use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;

use crate::support::{
    client::{self, check_body},
    fleet::Cluster,
    penstock::{Penstock, command},
    process::{assert_within, eventually, free_port, now, output_of},
    project,
    redis::Redis,
};

const RULES: &str = "\
- key: tenant
  rate_limits:
  - { name: hourly, algorithm: sliding_log, limit: 2, per: 1h }
  - { name: monthly, algorithm: fixed_window, limit: 100, calendar: month }
- { key: token, redact: true, rate_limit: { unit: year, requests_per_unit: 1 } }";

/// Runs a command against a server. Gives the exit code and everything printed.
pub fn cli(server: &Penstock, arguments: &str) -> (i32, String) {
    let mut command = command();
    command.env("PENSTOCK_GRPC_ADDR", server.address("grpc"));
    command.env("PENSTOCK_ADMIN_ADDR", server.address("admin"));
    let output = output_of(command.args(arguments.split(' ')));
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn hourly_limit(server: &Penstock, tenant: &str) -> Json {
    server.post("/v1/check", check_body("test", &format!("tenant={tenant}*0"))).json()["limits"][0]
        ["limit"]
        .take()
}

#[test]
fn an_override_reaches_every_replica_and_outlives_them() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    for url in [redis.url(), cluster.url()] {
        let start = || Penstock::start(RULES, &["--redis", &url]);
        let servers = [start(), start()];
        assert_eq!(cli(&servers[0], "override set test tenant=vip --limit 5").0, 0);
        let set = now();
        assert_eq!(hourly_limit(&servers[0], "vip"), "5");
        eventually("it spreads", || (hourly_limit(&servers[1], "vip") == "5").then_some(()));
        assert_within("an override spreads", set, 1);
        assert_eq!(servers[0].logged("override set")[0]["descriptor"], "tenant=vip");

        drop(servers);
        let servers = [start(), start()];
        let statuses = [0, 1, 0, 1, 0, 1].map(|one| cli(&servers[one], "check test tenant=vip").0);
        assert_eq!(
            (statuses, hourly_limit(&servers[0], "other")),
            ([0, 0, 0, 0, 0, 1], json!("2"))
        );
        assert_eq!(cli(&servers[1], "override remove test tenant=vip"), (0, "removed\n".into()));
        eventually("it goes", || (hourly_limit(&servers[0], "vip") == "2").then_some(()));
        assert_eq!(
            cli(&servers[1], "reset test tenant=vip"),
            (0, "reset: hourly, monthly\n".into())
        );
        assert_eq!(cli(&servers[1], "check test tenant=vip --cost 2").0, 0);
    }
}

#[test]
fn overrides_are_listed_removed_by_id_and_redacted() {
    let server = Penstock::start(RULES, &[]);
    cli(&server, "override set test tenant=a\u{1b}[2J --name monthly --limit 7 --ttl 30d");
    cli(&server, "override set test token=hunter2 --limit 3");
    let (_, table) = cli(&server, "override list");
    assert!(table.contains(r"tenant=a\u{1b}[2J ") && table.contains("never"), "{table}");
    let listed: Json = serde_json::from_str(&cli(&server, "override list --json").1).unwrap();
    assert_eq!(listed["overrides"][0]["limit"], "7");
    let remove = format!("override remove --id {}", listed["overrides"][1]["id"].as_str().unwrap());
    assert_eq!([cli(&server, &remove).0, cli(&server, &remove).0], [0, 1]);
    server.logged("override removed");
    assert!(!(table + &server.process.log()).contains("hunter2"));

    for (arguments, field) in [
        ("override set other tenant=a --limit 1", "`domain`"),
        ("override set test user=a --limit 1", "`entries`"),
        (
            "override set test tenant=a --limit 1 --name daily",
            "`name` must be one of hourly, monthly",
        ),
        ("override set test tenant=a --limit 1000000000001", "`limit`"),
        ("override set test tenant=a --limit 1 --ttl soon", "`ttl`"),
        ("reset test user=a", "`descriptors`"),
    ] {
        let (code, text) = cli(&server, arguments);
        assert!(code == 1 && text.contains(field), "{arguments}: {text}");
    }
}

#[test]
fn check_says_what_happened_and_exits_accordingly() {
    // A port that no other test's server takes once this one has stopped.
    let mut server =
        Penstock::start(RULES, &["--grpc-addr", &format!("127.0.0.1:{}", free_port())]);
    let (code, text) = cli(&server, "check test tenant=a --cost 2");
    assert!(code == 0 && text.starts_with("allowed\n") && text.contains("98 of 100"), "{text}");
    let (code, text) = cli(&server, "check test tenant=a token=b");
    assert!(code == 1 && text.starts_with("denied: retry in 3"), "{text}");
    assert!(cli(&server, "check test tenant=b --json").1.starts_with(r#"{"allowed":true"#));
    assert_eq!(cli(&server, "check test tenant").0, 2);
    server.stop();
    let (code, text) = cli(&server, "check test tenant=a");
    assert!(code == 2 && text.contains("cannot connect"), "{text}");
}

#[test]
fn a_web_page_cannot_drive_the_admin_listener() {
    let server = Penstock::start(RULES, &[]);
    let (address, body) = (server.address("admin"), check_body("test", "tenant=a").to_string());
    let own = format!("http://{address}");
    for (header, value, status) in [
        ("origin", &*own, 200),
        ("host", "localhost:6070", 200),
        ("origin", "https://example.test", 403),
        ("origin", "http://127.0.0.1:1", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "cross-site", 403),
        ("host", "rebound.example.test:6070", 403),
    ] {
        let reply =
            client::send("POST", address, "/v1/reset", &[(header, value.as_bytes())], &body);
        assert_eq!(reply.status, status, "{header}: {value}");
    }
    assert_eq!(server.post("/v1/reset", body).status, 404, "not on the callers' listener");
}

#[test]
fn the_admin_listener_needs_a_token_off_loopback_and_checks_it() {
    let mut open = command();
    open.args([
        "serve",
        "--admin-addr",
        "0.0.0.0:0",
        "--grpc-addr",
        "127.0.0.1:0",
        "--http-addr",
        "127.0.0.1:0",
    ]);
    let refusal = output_of(open.arg("--config").arg(project("config")));
    assert!(
        !refusal.status.success()
            && String::from_utf8_lossy(&refusal.stderr).contains("--admin-token-file")
    );

    let token = NamedTempFile::new().unwrap();
    fs::write(&token, "sesame\n").unwrap();
    let flag = format!("--admin-token-file={}", token.path().display());
    let server = Penstock::start(RULES, &[&flag]);
    let status = |given: &str| {
        client::get(
            server.address("admin"),
            "/v1/overrides",
            &[("authorization", given.as_bytes())],
        )
        .status
    };
    assert_eq!(
        ["Bearer sesame", "Basic OnNlc2FtZQ==", "Bearer sesam", "Bearer ", ""].map(status),
        [200, 200, 401, 401, 401]
    );
    assert_eq!(
        [cli(&server, "override list").0, cli(&server, &format!("override list {flag}")).0],
        [1, 0]
    );
    fs::write(&token, "").unwrap();
    assert_eq!(["Bearer sesame", "Basic Og=="].map(status), [401, 401]);
}
