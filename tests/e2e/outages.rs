//! Redis goes away, in each of the ways that it does.

use std::time::Duration;

use futures_util::future::join_all;

use crate::support::{
    client::{Grpc, RateLimitResponse, admitted_across, ask_with_deadline},
    fleet,
    load::{Load, Record, pass_seconds},
    penstock::Penstock,
    process::{Signal, assert_within, eventually, free_port, in_time, is_strict, now},
    proxy::Proxy,
    redis::Redis,
};

pub const THREE: &str = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 3, per: 1h } }";
const FAILED_AT_ONCE: &str = r#"penstock_store_failures_total{cause="unavailable"}"#;

/// With a store timeout that never passes, so only a Redis that is really gone degrades an answer.
fn on(url: &str, rules: &str) -> Penstock {
    Penstock::start(rules, &["--redis", url])
}

/// For waiting out a Redis that is silent. A busy machine can miss this timeout too, so any one call
/// may be degraded, and charged all the same.
fn with_short_timeout(url: &str, rules: &str) -> Penstock {
    Penstock::start(rules, &["--redis", url, "--store-timeout", "250ms"])
}

/// Makes a call for each number, fifty at a time.
async fn ask_many(client: &Grpc, numbers: std::ops::Range<u32>) -> Vec<RateLimitResponse> {
    let calls: Vec<_> = numbers.map(|number| format!("open={number} sum")).collect();
    let mut answers = Vec::new();
    for crowd in calls.chunks(50) {
        answers.extend(join_all(crowd.iter().map(|call| client.ask(call))).await);
    }
    answers
}

#[tokio::test]
async fn a_paused_redis_costs_callers_nothing_and_gets_no_flood_when_it_resumes() {
    let rules = "- { key: open, rate_limit: { algorithm: fixed_window, limit: 0, per: 1h } }\n\
                 - { key: sum, rate_limit: { unit: year, requests_per_unit: 1000000 } }";
    let redis = Redis::start();
    let server = with_short_timeout(&redis.url(), rules);
    let client = server.grpc().await;
    redis.process.signal(Signal::STOP);
    if is_strict() {
        assert_envoys_deadline_is_met(&server);
    }
    in_time("the breaker opens", async {
        let before = server.metric(FAILED_AT_ONCE);
        while server.metric(FAILED_AT_ONCE) == before {
            assert!(ask_many(&client, 0..50).await.iter().all(RateLimitResponse::is_degraded));
        }
    })
    .await;

    let mut answers = ask_many(&client, 0..2_000).await;
    let memory = server.resident_megabytes();
    answers.extend(ask_many(&client, 2_000..6_000).await);
    assert!(server.resident_megabytes() < memory + 5.0);
    assert!(answers.iter().all(|answer| answer.is_allowed() && answer.is_degraded()));
    assert_eq!((server.metric("penstock_store_up"), server.get("/readyz").status), (0.0, 200));

    redis.process.signal(Signal::CONT);
    let resumed = now();
    assert!(!client.enforcing("open").await.is_allowed());
    assert_within("enforcing after a pause", resumed, 2);
    // A read can overtake the background task that is sending thousands of pending writes.
    in_time("what was admitted is charged", async {
        let left = 1_000_000 - answers.len() as u32;
        while client.enforcing("sum*0").await.statuses[0].limit_remaining > left {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
    let sent = server.metric("penstock_store_batch_size_sum");
    // One sum for each budget. Each call twice over would be a flood.
    assert!(is_strict() || sent < 1.5 * answers.len() as f64, "{sent} calls were sent");
}

/// Each thread has its own connection to Redis, and the server's threads take new callers in turn.
#[tokio::test]
async fn a_thread_that_was_idle_loses_no_charges_in_an_outage_that_another_has_found() {
    let rules = "- { key: k, rate_limit: { unit: year, requests_per_unit: 1000 } }";
    let redis = Redis::start();
    let link = Proxy::start(redis.port);
    let server = Penstock::start(rules, &["--redis", &link.url(), "--store-timeout", "2s"]);
    let (busy, idle) = (server.grpc().await, server.grpc().await);
    link.hold_back();
    in_time("the breaker opens", async {
        while server.metric(FAILED_AT_ONCE) == 0.0 {
            assert!(busy.ask("k=in_doubt").await.is_degraded());
        }
    })
    .await;
    for (client, calls) in [(&busy, 20), (&idle, 5)] {
        let answers = join_all((0..calls).map(|_| client.ask("k=counted"))).await;
        assert!(answers.iter().all(|answer| answer.is_allowed() && answer.is_degraded()));
    }

    link.cut();
    link.let_through();
    eventually("all are charged", || {
        let read = server.check("k=counted*0");
        (!read.degraded && read.remaining == [975]).then_some(())
    });
}

fn assert_envoys_deadline_is_met(server: &Penstock) {
    let deadline = Some(Duration::from_millis(20));
    let load = Load::start(server.address("grpc"), deadline, |n| format!("open={n} sum"));
    pass_seconds(30.0);
    let records = load.finish();
    let in_time = records.iter().filter(|record| record.is_allowed() && !record.is_exact()).count();
    eprintln!("{in_time} of {} calls got the configured answer in time", records.len());
    assert!(100 * in_time >= 99 * records.len());
}

#[tokio::test]
async fn a_callers_deadline_brings_an_answer_and_never_opens_the_breaker() {
    let redis = Redis::start();
    let rules = THREE.replace("limit: 3", "limit: 5");
    let server = Penstock::start(&rules, &["--redis", &redis.url(), "--threads", "1"]);
    redis.process.signal(Signal::STOP);
    for _ in 0..3 {
        // The store's timeout never passes, so only the deadline can have brought this.
        let answer =
            ask_with_deadline(server.address("grpc"), "k", Duration::from_millis(200)).await;
        assert!(answer.is_allowed() && answer.is_degraded());
    }
    assert_eq!(server.metric("penstock_store_up"), 1.0);
    redis.process.signal(Signal::CONT);
    assert_eq!(server.grpc().await.admitted("k", 5).await, 2, "each is charged, and once");
}

#[tokio::test]
async fn redis_may_start_late_forget_its_scripts_and_restart() {
    let port = free_port();
    let server = on(&format!("redis://127.0.0.1:{port}"), THREE);
    let client = server.grpc().await;
    if is_strict() {
        // A long absence must not make it slower to come back.
        pass_seconds(10.0);
    }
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
    fleet::await_copy(&old, &new);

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
    let server = with_short_timeout(&url, &THREE.replace("limit: 3", "limit: 1000"));
    let client = server.grpc().await;
    let before = client.enforcing("k").await.statuses[0].limit_remaining;
    fleet::await_copy(&primary, &replica);
    eventually("the sentinel knows the replica", || sentinel.process.log().find("+slave"));

    primary.process.signal(Signal::STOP);
    server.await_metric("penstock_store_up", 0.0);
    fleet::fail_over(&sentinel, &replica);
    let promoted = now();
    let after = client.enforcing("k").await;
    assert_within("enforcing after a Sentinel failover", promoted, 3);
    assert!(after.is_allowed() && after.statuses[0].limit_remaining < before);
    assert!(!client.enforcing(&format!("k*{before}")).await.is_allowed());
    server.await_metric("penstock_store_up", 1.0);
}

#[tokio::test]
async fn local_spends_a_share_and_charges_it_to_redis_afterwards() {
    let limit = "algorithm: fixed_window, on_store_failure: local";
    let rules = format!(
        "- {{ key: brief, rate_limit: {{ {limit}, limit: 5, per: 1s }} }}\n\
         - {{ key: odd, rate_limit: {{ {limit}, limit: 5, per: 365d }} }}\n\
         - {{ key: even, rate_limit: {{ {limit}, limit: 10, per: 365d }} }}"
    );
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let mut servers = [(); 2].map(|()| on(&proxy.url(), &rules));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    servers.iter().for_each(|server| server.await_metric("penstock_replicas", 2.0));

    proxy.point_at(None);
    proxy.cut();
    for replica in &replicas {
        for (key, share) in [("odd", 2), ("even", 5)] {
            let answers = join_all((0..20).map(|_| replica.ask(key))).await;
            assert!(answers.iter().all(|answer| answer.is_degraded()));
            assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), share);
        }
    }
    let admitted = |records: &[Record]| records.iter().filter(|one| one.is_allowed()).count();
    let started = now();
    let load = Load::start(servers[0].address("grpc"), None, |_| "brief".into());
    load.await_answers("each window brings a new share", |records| admitted(records) >= 6);
    let records = load.finish();
    let windows = started.elapsed().as_secs() as usize + 2;
    assert!(admitted(&records) <= 2 * windows);

    proxy.point_at(Some(redis.port));
    for replica in &replicas {
        replica.enforcing("even=other").await;
    }
    servers.iter().for_each(|server| server.await_metric("penstock_store_up", 1.0));
    for replica in &replicas {
        replica.enforcing("odd*0 even*0").await;
    }
    assert_eq!(admitted_across(&replicas, "even", 20).await, 0);
    assert_eq!(admitted_across(&replicas, "odd", 20).await, 1);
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
