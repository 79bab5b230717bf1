//! A repeat offender is shut out by every replica, on every kind of Redis.

use std::{thread, time::Duration};

use crate::support::{
    envoy::Envoy, fleet::Cluster, penstock::Penstock, redis::Redis, upstream::Upstream,
};

fn envoy_for(server: &Penstock, upstream: &Upstream) -> Envoy {
    Envoy::start_edited("envoy.yaml", server.grpc_port(), upstream, |config| {
        config.replace("domain: api", "domain: test")
    })
}

/// The `Retry-After` of the first denial.
fn overrun(envoy: &Envoy) -> u64 {
    let mut replies = (0..10_000).map(|_| envoy.get("/", &[("x-api-key", b"k")]));
    let denial = replies.find(|reply| reply.status == 429).unwrap();
    denial.header("retry-after").parse().unwrap()
}

#[test]
fn passing_a_limit_earns_an_hour_that_the_log_shows_and_a_reset_lifts() {
    let rules = "- { key: api_key, rate_limit: { unit: second, requests_per_unit: 5, block: 1h } }";
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let [first, second] = [(); 2].map(|()| Penstock::start(rules, &["--redis", &redis.url()]));
    assert_eq!(overrun(&envoy_for(&first, &upstream)), 3600);
    let began = &first.logged("denied")[0];
    assert_eq!((&began["reason"], &began["blocked_ms"]), (&"over_limit".into(), &3_600_000.into()));

    assert!(!second.check("api_key=k").allowed);
    assert_eq!(second.logged("denied")[0]["reason"], "blocked");
    second.reset("api_key=k");
    assert!(second.check("api_key=k").allowed);
}

#[test]
fn a_caller_who_waits_as_long_as_it_is_told_is_admitted() {
    let rules =
        "- { key: api_key, rate_limit: { algorithm: sliding_log, limit: 1, per: 1s, block: 2s } }";
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let server = Penstock::start(rules, &["--redis", &redis.url()]);
    let envoy = envoy_for(&server, &upstream);
    let told = overrun(&envoy);
    assert_eq!(told, 2);
    // Redis's own clock is what is tested.
    thread::sleep(Duration::from_secs(told));
    assert_eq!(envoy.get("/", &[("x-api-key", b"k")]).status, 200);
}

#[test]
fn a_call_across_cluster_nodes_begins_one_block_and_charges_nothing_during_it() {
    let rules = "\
- { key: k, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d, block: [1h, 2h] } }
- { key: j, rate_limit: { algorithm: sliding_log, limit: 99, per: 1d } }";
    let cluster = Cluster::start();
    let flags = ["--redis", &cluster.url(), "--denial-cache-size", "0"];
    let server = Penstock::start(rules, &flags);
    for owner in 0..20 {
        assert_eq!(server.admitted(&format!("k={owner} j"), 3), 1);
    }
    assert_eq!(server.metric("penstock_blocks_total"), 20.0);
    assert_eq!(server.metric("penstock_blocked_total"), 20.0);
    assert_eq!(server.left("j"), 79);
}
