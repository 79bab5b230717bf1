//! Two replicas on one Redis spend one budget.

use std::time::Duration;

use crate::support::{
    client::admitted_across,
    penstock::Penstock,
    process::{NEVER, now, span_text},
    proxy::Proxy,
    redis::Redis,
};

#[tokio::test]
async fn parallel_calls_admit_exactly_the_limit() {
    let algorithms = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket", "gcra"];
    let rule = |algorithm| {
        let burst = if algorithm == "gcra" { ", burst: 10" } else { "" };
        let limit = format!("algorithm: {algorithm}, limit: 10, per: 365d{burst}");
        format!("- {{ key: {algorithm}, rate_limit: {{ {limit} }} }}\n")
    };
    let (redis, rules) = (Redis::start(), algorithms.map(rule).concat());
    let servers = [(); 2].map(|()| Penstock::start(&rules, &["--redis", &redis.url()]));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    for algorithm in algorithms {
        for round in 0..10 {
            let admitted = admitted_across(&replicas, &format!("{algorithm}={round}"), 50).await;
            assert_eq!(admitted, 10, "{algorithm}");
        }
    }
}

#[tokio::test]
async fn parallel_denials_take_nothing_from_a_shared_budget() {
    let rules = "- { key: group, rate_limit: { algorithm: sliding_log, limit: 10, per: 1h } }\n\
                 - { key: route, rate_limit: { algorithm: token_bucket, limit: 3, per: 1h } }";
    let redis = Redis::start();
    let servers = [(); 2].map(|()| Penstock::start(rules, &["--redis", &redis.url()]));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    assert_eq!(admitted_across(&replicas, "group route", 200).await, 3);
    assert_eq!(admitted_across(&replicas, "group", 200).await, 7);
}

#[tokio::test]
async fn a_replica_far_from_redis_is_slower_and_as_exact() {
    const ROUND_TRIP: Duration = Duration::from_millis(200);
    let rules = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 30, per: 1h } }";
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let servers = [proxy.url(), redis.url()].map(|url| Penstock::start(rules, &["--redis", &url]));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    proxy.delay(ROUND_TRIP);
    let started = now();
    assert_eq!(replicas[0].admitted("k", 1).await, 1);
    assert!(started.elapsed() >= ROUND_TRIP);
    assert_eq!(admitted_across(&replicas, "k", 50).await, 29);
}

#[tokio::test]
async fn a_key_prefix_keeps_two_fleets_apart() {
    let rules = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 1, per: 1h } }";
    let redis = Redis::start();
    for (prefix, admitted) in [("a", 1), ("b", 1), ("a", 0)] {
        let server = Penstock::start(rules, &["--redis", &redis.url(), "--key-prefix", prefix]);
        assert_eq!(server.grpc().await.admitted("k", 2).await, admitted);
    }
}

#[tokio::test]
async fn leases_admit_no_more_than_the_limit_and_go_back_when_a_replica_drains() {
    let rules =
        "- { key: k, rate_limit: { algorithm: token_bucket, limit: 500, per: 365d, lease: 50 } }";
    let redis = Redis::start();
    let flags = ["--redis", &redis.url(), "--drain-timeout", &span_text(NEVER)];
    let mut servers = [(); 2].map(|()| Penstock::start(rules, &flags));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    for _ in 0..10 {
        assert_eq!(admitted_across(&replicas, "k", 20).await, 20);
    }
    servers[1].stop();
    let crowd = admitted_across(&replicas[..1], "k", 400).await;
    servers[0].await_metric("penstock_leased_units", 0.0);
    servers[0].stop();
    let last = Penstock::start(&rules.replace(", lease: 50", ""), &["--redis", &redis.url()]);
    assert_eq!(crowd + last.grpc().await.admitted("k", 100).await, 300);
}
