//! The files of config/ and deploy/ are safe as they stand, behind real proxies.

use std::fs;

use serde_json::Value as Json;

use crate::{
    gate_defaults::raw_status,
    support::{
        client::{self, check_body},
        envoy::Envoy,
        gate_proxy::GateProxy,
        penstock::{Penstock, command},
        process::{eventually, output_of},
        project,
        upstream::Upstream,
    },
};

const SPELLINGS: [&str; 11] = [
    "/login/",
    "/LOGIN",
    "/x%2F..%2Flogin",
    "//login",
    "/%6cogin?a=b",
    "/x/../login",
    "/login;a=b",
    "/x/..;/login",
    "/login%2f",
    "/login;%2F..%2Fx",
    "/x;%2F..%2Flogin",
];

fn start() -> (Penstock, Upstream) {
    (Penstock::serve(&project("config"), &[]), Upstream::start())
}

fn remaining(server: &Penstock, domain: &str, descriptor: &str, limit: &str) -> u64 {
    let answer = server.post("/v1/check", check_body(domain, &format!("{descriptor}*0"))).json();
    let found = answer["limits"].as_array().unwrap().iter().find(|own| own["name"] == limit);
    found.unwrap()["remaining"].as_str().unwrap().parse().unwrap()
}

/// Tries every way round the starter's limit on logins, through the proxy at `address`.
fn assert_logins_are_limited(address: &str, server: &Penstock, upstream: &Upstream) {
    let get = |path, account: &str| {
        let headers = [("x-account", account.as_bytes()), ("x-api-key", b"k")];
        client::get(address, path, &headers).status
    };
    let daily = || remaining(server, "api", "api_key=k", "daily");
    assert_eq!(get("/login", "ada"), 200);
    assert!(daily() < 50_000, "a login counts against its key");
    assert_eq!([get("/login", "ada"), get("/login", "ada")], [200, 200]);
    assert_eq!(SPELLINGS.map(|path| (path, get(path, "ada"))), SPELLINGS.map(|path| (path, 429)));
    assert_eq!(["ADA", "a\u{200b}da"].map(|account| get("/login", account)), [429, 429]);

    let anonymous = ["/login", "/login/", "/LOGIN", "/login"];
    assert_eq!(anonymous.map(|path| client::get(address, path, &[]).status), [200, 200, 200, 429]);
    // nginx passes this byte on, and the others refuse it themselves.
    let unreadable = raw_status(address, "/login", "x-account: ada\x1f");
    assert!([400, 429].contains(&unreadable), "{unreadable}");

    assert_eq!(upstream.served(), 6);
    assert_eq!([get("/login", "bob"), get("/logins", "ada")], [200, 200]);
}

fn assert_logins_are_limited_behind(start_proxy: fn(&Penstock, &Upstream) -> GateProxy) {
    let (server, upstream) = start();
    assert_logins_are_limited(&start_proxy(&server, &upstream).address, &server, &upstream);
}

#[test]
fn no_login_gets_round_envoy() {
    let (server, upstream) = start();
    let envoy = Envoy::start("envoy.yaml", server.grpc_port(), &upstream);
    assert_logins_are_limited(&envoy.address, &server, &upstream);
}

#[test]
fn no_login_gets_round_the_envoy_of_compose() {
    let (server, upstream) = start();
    let envoy =
        Envoy::start_edited("compose/envoy.yaml", server.grpc_port(), &upstream, |config| {
            config
                .replace("address: 0.0.0.0", "address: 127.0.0.1")
                .replace("address: penstock", "address: 127.0.0.1")
                .replace(
                    "address: upstream, port_value: 80 ",
                    "address: 127.0.0.1, port_value: 9000 ",
                )
        });
    assert_logins_are_limited(&envoy.address, &server, &upstream);
}

#[test]
fn no_login_gets_round_nginx() {
    assert_logins_are_limited_behind(GateProxy::nginx);
}

#[test]
fn no_login_gets_round_caddy() {
    assert_logins_are_limited_behind(GateProxy::caddy);
}

#[test]
#[ignore = "needs Traefik, which .ci/run installs"]
fn no_login_gets_round_traefik() {
    assert_logins_are_limited_behind(GateProxy::traefik);
}

#[test]
fn the_envoy_of_compose_handles_requests_as_the_starters_does() {
    let filters = |file| {
        let text = fs::read_to_string(project(file)).unwrap();
        let config: Json = serde_yaml::from_str(&text).unwrap();
        config.pointer("/static_resources/listeners/0/filter_chains").unwrap().clone()
    };
    assert_eq!(filters("deploy/compose/envoy.yaml"), filters("deploy/envoy.yaml"));
}

#[test]
fn the_starter_limits_a_private_address_and_a_caller_without_a_key() {
    let server = Penstock::serve(&project("config"), &[]);
    let headers = [("x-forwarded-for", &b"10.1.2.3"[..]), ("x-forwarded-uri", b"/")];
    let reply = client::get(server.address("http"), "/v1/gate/api", &headers);
    assert_eq!(
        reply.header("ratelimit-policy"),
        r#""per-address";q=100;w=10, "burst";q=120;w=60, "daily";q=50000;w=86400"#
    );
}

#[test]
fn no_shipped_policy_gives_a_warning() {
    let folders = ["config", "config/billing", "config/llm"].map(project);
    let files = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let files = files.map(|file| file.unwrap().path()).filter(|path| path.is_file());
    for path in files.chain([project("config/billing")]) {
        let said =
            String::from_utf8(output_of(command().arg("validate").arg(&path)).stdout).unwrap();
        assert!(said.starts_with("ok: ") && said.contains(" 0 warnings"), "{path:?}: {said}");
    }
}

#[test]
fn a_new_session_or_spelling_escapes_no_metering() {
    let (server, upstream) = start();
    let envoy = Envoy::start("envoy-metering.yaml", server.grpc_port(), &upstream);
    for (path, session) in [("/", b"a"), ("//batch", b"b"), ("/BATCH", b"c")] {
        let headers = [("x-session", &session[..]), ("x-forwarded-for", b"6.6.6.6")];
        let reply = envoy.get(path, &headers);
        let is_queued = reply.header("ratelimit-policy").contains("\"pace\"");
        assert_eq!((reply.status, is_queued), (200, path != "/"), "{path}");
    }
    eventually("the address has paid what the three calls cost", || {
        let left = remaining(&server, "agents", "remote_address=127.0.0.1", "address-tokens");
        (left == 20_000_000 - 3 * 42).then_some(())
    });
}

#[test]
fn a_call_that_names_no_job_does_not_pass_the_queue() {
    let (server, upstream) = start();
    let envoy = Envoy::start("envoy-queue.yaml", server.grpc_port(), &upstream);
    assert_eq!((envoy.get("/", &[]).status, upstream.served()), (400, 0));
}
