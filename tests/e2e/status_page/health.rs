//! What the page says when something is wrong.

use serde_json::json;
use tempfile::NamedTempFile;

use super::*;
use crate::support::{
    client::wire::ratelimit::config::ratelimit::v3::{
        RateLimitConfig,
        rate_limit_config::{Limit, Rule},
    },
    envoy::Envoy,
    load::Load,
    peers::ControlPlane,
    process::{Signal, eventually, free_port, replace_file},
    redis::Redis,
    upstream::Upstream,
};

#[test]
fn old_figures_are_dated_wherever_one_is_looking() {
    let mut server = Penstock::start(&format!("- {{ key: k, rate_limit: {{ {ONCE} }} }}"), &[]);
    let browser = open(&server);
    browser.resize(1280, 300);
    browser.run("scrollTo(0, document.body.scrollHeight)", json!([]));
    server.process.signal(Signal::STOP);
    browser.shows("#stale", r"These figures are .*\d+ s old. This replica does not answer");
    let is_in_view =
        "const { top, bottom } = document.getElementById('stale').getBoundingClientRect();
        return scrollY > 300 && top >= 0 && bottom <= innerHeight";
    assert_eq!(browser.run(is_in_view, json!([])), true);
    assert_eq!(
        browser.run("return getComputedStyle(document.getElementById('badges')).filter", json!([])),
        "grayscale(1)"
    );
    server.process.signal(Signal::CONT);
    browser.shows("#stale", "^$");
    server.stop();
    browser.shows("#stale", "old. This replica does not answer");
}

#[test]
fn a_rotated_token_is_named_as_the_cause() {
    let folder = tempfile::TempDir::new().unwrap();
    let token = NamedTempFile::new_in(&folder).unwrap();
    replace_file(&token, "first");
    let server =
        Penstock::start("- key: k", &["--admin-token-file", token.path().to_str().unwrap()]);
    let browser = Browser::open(&format!("http://me:first@{}/", server.address("admin")));
    browser.shows("#badges", "1 replica");
    replace_file(&token, "second");
    browser.shows("#stale", "The token is no longer accepted");
}

#[test]
fn each_rule_says_what_it_does_while_redis_is_full_or_gone() {
    let mut redis = Redis::start();
    let rules = format!(
        "- {{ key: shut, rate_limit: {{ {ONCE}, on_store_failure: closed }} }}\n- {{ key: lax, rate_limit: {{ {ONCE} }} }}"
    );
    let server = Penstock::start(&rules, &["--redis", &redis.url()]);
    let _load = Load::start_within(1, server.address("grpc"), None, |number| {
        format!("{}={number}", ["shut", "lax"][number as usize % 2])
    });
    let browser = open(&server);
    browser.shows("#badges", "Redis is up");
    let (shut, lax) = ("#rules tr[data-key*=shut]", "#rules tr[data-key*=lax]");

    redis.fill();
    browser.shows("#alarms", "Redis has been full for .* has reached its maxmemory");
    browser.shows(shut, r"Now refusing new callers.* refused");
    browser.shows(lax, r"Now limiting new callers on each replica’s share.* let in");

    redis.process.kill();
    let cause =
        format!("Redis has been down for .*{}: .*1 “closed” limit: refusing", redis.address());
    browser.shows("#alarms", &cause);
    browser.shows(shut, r"Now refusing every call.* refused");
    browser.shows(lax, r"Now admitting .* let in");
    explain(&browser, "shut=a");
    browser.shows("#explanation", "^Unknown.*the store is not reachable");

    redis.restart();
    browser.shows("#alarms", r"^Redis lost data .* ago\. [^.]*\.$");
    server.rewrite("- kye: k");
    browser.shows("#alarms", "policy.yaml:3: unknown key");
}

#[test]
fn it_says_that_no_policy_has_arrived_and_then_shows_the_one_that_does() {
    let (port, upstream) = (free_port(), Upstream::start());
    let server = Penstock::unconfigured(&["--xds-addr", &format!("127.0.0.1:{port}")]);
    let browser = open(&server);
    browser.shows("#alarms", "^No policy has arrived");
    browser.shows("#rules", "No policy has arrived");
    browser.shows("#replicas", "not ready; no policy yet");
    explain(&browser, "k=v");
    browser.shows("#explanation", "^No policy has arrived");

    let (plane, _serving) = ControlPlane::start(port, None);
    const YEAR: i32 = 6;
    let rate_limit = Some(Limit { unit: YEAR, requests_per_unit: 1, ..Limit::default() });
    let rule = Rule { key: "remote_address".into(), rate_limit, ..Rule::default() };
    plane.push(
        "1",
        &RateLimitConfig { name: "a".into(), domain: "api".into(), descriptors: vec![rule] },
    );
    let envoy = Envoy::start("envoy.yaml", server.grpc_port(), &upstream);
    eventually("Envoy denies", || (envoy.get("/", &[]).status == 429).then_some(()));
    browser.shows("#denied", "remote_address=127.0.0.1");
    browser.shows("#alarms", "^$");
}
