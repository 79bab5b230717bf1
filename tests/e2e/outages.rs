//! Redis goes away, in each of the ways that it does.

use std::time::Duration;

use crate::support::{
    client::admitted_across,
    fleet,
    load::{Load, pass_seconds},
    penstock::Penstock,
    process::{Signal, assert_within, eventually, free_port, is_strict, now},
    proxy::Proxy,
    redis::Redis,
};

pub const THREE: &str = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 3, per: 1h } }";

/// With a timeout that a busy machine meets, but short enough to wait out.
pub fn on(url: &str, rules: &str) -> Penstock {
    Penstock::start(
        rules,
        &["--redis", url, "--store-timeout", if is_strict() { "250ms" } else { "2s" }],
    )
}

#[tokio::test]
async fn a_paused_redis_costs_callers_nothing_and_gets_no_flood_when_it_resumes() {
    let rules = "- { key: open, rate_limit: { algorithm: fixed_window, limit: 0, per: 1h } }\n\
                 - { key: sum, rate_limit: { unit: year, requests_per_unit: 1000000 } }";
    let redis = Redis::start();
    let server = on(&redis.url(), rules);
    let deadline = Duration::from_millis(if is_strict() { 20 } else { 1_000 });
    redis.process.signal(Signal::STOP);
    let load = Load::start(server.address("grpc"), Some(deadline), |n| format!("open={n} sum"));
    pass_seconds(10.0);
    let memory = server.resident_megabytes();
    pass_seconds(20.0);
    assert!(server.resident_megabytes() < memory + 5.0);
    assert_eq!((server.metric("penstock_store_up"), server.get("/readyz").status), (0.0, 200));
    let records = load.finish();
    let in_time = records.iter().filter(|record| record.is_allowed() && !record.is_exact()).count();
    eprintln!("{in_time} of {} calls got the configured answer in time", records.len());
    assert!(100 * in_time >= 99 * records.len());
    assert!(server.metric("penstock_lost_charges_total") > 0.9 * records.len() as f64);

    redis.process.signal(Signal::CONT);
    let (resumed, client) = (now(), server.grpc().await);
    assert!(!client.enforcing("open").await.is_allowed());
    assert_within("enforcing after a pause", resumed, 2);
    let left = client.enforcing("sum*0").await.statuses[0].limit_remaining;
    assert!(left > 1_000_000 - 512, "only the batch in flight may land: {left} left");
}

#[tokio::test]
async fn a_short_deadline_alone_never_opens_the_breaker() {
    let redis = Redis::start();
    let server = Penstock::start(THREE, &["--redis", &redis.url()]);
    let mut client = server.grpc().await;
    redis.process.signal(Signal::STOP);
    client.timeout = Some(Duration::from_millis(400));
    for _ in 0..3 {
        client.send(crate::support::client::request("k")).await.ok();
    }
    assert_eq!(server.metric("penstock_store_up"), 1.0);
    redis.process.signal(Signal::CONT);
    client.timeout = None;
    // The first was on its way. The others were dropped unsent, since their caller had gone.
    assert_eq!(client.admitted("k", 3).await, 2);
}

#[tokio::test]
async fn redis_may_start_late_forget_its_scripts_and_restart() {
    let port = free_port();
    let server = on(&format!("redis://127.0.0.1:{port}"), THREE);
    let client = server.grpc().await;
    pass_seconds(10.0);
    assert!(client.ask("k").await.is_degraded());
    assert_eq!((server.get("/healthcheck").status, server.metric("penstock_store_up")), (200, 0.0));
    for _ in 0..2 {
        let (redis, started) = (Redis::start_on(port, &[]), now());
        assert!(client.enforcing("k").await.is_allowed());
        assert_within("enforcing after a start", started, 2);
        redis.run::<()>("SCRIPT FLUSH");
        assert_eq!(client.admitted("k", 5).await, 2);
        client.ask("k*-1").await;
    }
}

#[tokio::test]
async fn an_idle_connection_that_redis_closes_costs_no_call() {
    let redis = Redis::start();
    let server = on(&redis.url(), THREE);
    redis.run::<()>("CLIENT KILL TYPE normal");
    eventually("it reconnects", || (redis.info::<u32>("connected_clients") == 4).then_some(()));
    assert_eq!(server.grpc().await.admitted("k", 5).await, 3);
}

#[tokio::test]
async fn a_primary_and_its_replica_may_swap_behind_one_address() {
    let old = fleet::primary();
    let (new, proxy) = (fleet::replica_of(&old), Proxy::start(old.port));
    let server = on(&proxy.url(), THREE);
    let client = server.grpc().await;
    assert_eq!(client.admitted("k", 1).await, 1);
    eventually("the charge is copied", || (new.run::<u32>("DBSIZE") == 2).then_some(()));

    new.run::<()>("REPLICAOF NO ONE");
    old.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    proxy.point_at(Some(new.port));
    let swapped = now();
    assert!(client.enforcing("k").await.is_allowed());
    assert_within("enforcing after a swap", swapped, 2);
    assert_eq!(client.admitted("k", 5).await, 1);
}

#[tokio::test]
async fn sentinel_failovers_are_followed() {
    let primary = fleet::primary();
    let replica = fleet::replica_of(&primary);
    let sentinel = fleet::sentinel(&primary, &["requirepass s3cret"]);
    let dead = free_port();
    let url = format!(
        "redis+sentinel://127.0.0.1:{dead},{}/main?sentinel_pass=s3cret",
        sentinel.address()
    );
    let server = on(&url, THREE);
    let client = server.grpc().await;
    assert_eq!(client.admitted("k", 1).await, 1);
    eventually("the charge is copied", || (replica.run::<u32>("DBSIZE") == 2).then_some(()));
    eventually("the sentinel knows the replica", || sentinel.process.log().find("+slave"));

    primary.process.signal(Signal::STOP);
    fleet::await_promotion(&replica);
    let promoted = now();
    assert!(client.enforcing("k").await.is_allowed());
    assert_within("enforcing after a Sentinel failover", promoted, 3);
    assert_eq!(client.admitted("k", 5).await, 1);
    server.await_metric("penstock_store_up", 1.0);
}

#[tokio::test]
async fn local_spends_a_share_and_leaves_no_debt_in_redis() {
    let limit = "algorithm: fixed_window, on_store_failure: local";
    let rules = format!(
        "- {{ key: k, rate_limit: {{ {limit}, limit: 5, per: 10s }} }}\n\
         - {{ key: share, rate_limit: {{ {limit}, limit: 10, per: 365d }} }}"
    );
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let mut servers = [(); 2].map(|()| on(&proxy.url(), &rules));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    servers.iter().for_each(|server| server.await_metric("penstock_replicas", 2.0));

    proxy.point_at(None);
    proxy.cut();
    let load = Load::start(servers[0].address("grpc"), None, |_| "k".into());
    pass_seconds(25.0);
    for replica in &replicas {
        let answers = futures_util::future::join_all((0..20).map(|_| replica.ask("share"))).await;
        assert!(answers.iter().all(|answer| answer.is_degraded()));
        assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), 5);
    }
    let admitted = load.finish().iter().filter(|record| record.is_allowed()).count();
    assert!((6..=8).contains(&admitted), "2 in each of 3 or 4 windows, not {admitted}");

    proxy.point_at(Some(redis.port));
    servers.iter().for_each(|server| server.await_metric("penstock_store_up", 1.0));
    let (second, _): (u64, u64) = redis.run("TIME");
    pass_seconds((10 - second % 10) as f64);
    assert_eq!(admitted_across(&replicas, "k", 20).await, 5);
    servers[1].stop();
    servers[0].await_metric("penstock_replicas", 1.0);
}

#[tokio::test]
async fn an_error_answer_is_unavailable() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    let server = Penstock::start(THREE, &["--redis", &url, "--on-store-failure", "error"]);
    let status = server.grpc().await.send(crate::support::client::request("k")).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
    let call = r#"{"domain": "test", "descriptors": [{"entries": [{"key": "k"}]}]}"#;
    assert_eq!(server.post("/json", call).status, 503);
}

#[test]
fn an_eviction_policy_that_resets_budgets_is_warned_of() {
    let redis = Redis::start_on(free_port(), &["maxmemory 1gb", "maxmemory-policy volatile-lru"]);
    let server = on(&redis.url(), THREE);
    assert!(
        matches!(&server.logged("eviction policy")[..], [one] if one["policy"] == "volatile-lru")
    );
}
