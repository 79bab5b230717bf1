//! Tests of blocks, on memory and Redis.

use crate::{
    algorithm::Algorithm,
    limiter::{
        testing::{Rig, request, total},
        tests::{one_limit, outcome},
    },
    time::{Clock, MINUTE, SECOND},
};

const ONE_A_SECOND: &str = "algorithm: fixed_window, limit: 1, per: 1s";

#[tokio::test]
async fn every_rate_blocks_for_longer_each_time_until_it_forgives() {
    for algorithm in Algorithm::of_rates().map(Algorithm::name) {
        let queue = if algorithm == "leaky_bucket" { ", max_delay: 0s" } else { "" };
        let limit = format!("algorithm: {algorithm}, limit: 1, per: 1s{queue}");
        let rig = one_limit(&format!("{limit}, block: [1m, 10m], forgive: 1h")).await;
        rig.expect(&[
            ("0s", "k", "ok 0"),
            ("0s", "k", "retry 1m"),
            ("0s", "k=other", "ok 0"),
            ("20s", "k", "retry 40s"),
            ("59.5s", "k", "retry 500ms"),
            ("1m", "k", "ok 0"),
            ("1m", "k", "retry 10m"),
            ("11m", "k", "ok 0"),
            ("11m", "k", "retry 10m"),
            ("70m", "k", "ok 0"),
            ("71m", "k", "ok 0"),
            ("71m", "k", "retry 1m"),
        ])
        .await;
        let count = |name| rig.metric(&format!(r#"{name}{{domain="test",rule="k"}}"#));
        assert_eq!(count("penstock_blocks_total"), Some(4.0), "{algorithm}");
        assert_eq!(count("penstock_blocked_total"), Some(2.0), "{algorithm}");
    }
}

#[tokio::test]
async fn the_retry_time_is_the_later_of_the_block_and_the_budget() {
    let rig = one_limit("algorithm: fixed_window, limit: 1, per: 1h, block: [100ms, 2h]").await;
    rig.expect(&[
        ("0s", "k", "ok 0"),
        ("0s", "k", "retry 1h"),
        // The first denial is still cached, but a new offence must go to the store.
        ("500ms", "k", "retry 2h"),
        ("1h500ms", "k", "retry 1h"),
        ("2h500ms", "k", "ok 0"),
    ])
    .await;
}

#[tokio::test]
async fn a_call_during_a_block_is_charged_nothing() {
    let rig = Rig::start(
        "- { key: k, rate_limit: { unit: hour, requests_per_unit: 3, block: 10m } }\n\
         - { key: j, rate_limit: { algorithm: sliding_log, limit: 9, per: 1d } }",
    )
    .await;
    rig.expect(&[("55m", "k*3", "ok 0"), ("55m", "k", "retry 10m")]).await;
    rig.at("61m");
    assert_eq!(rig.admitted("k j", 5).await, 0);
    rig.expect(&[("65m", "k", "ok 2"), ("65m", "j", "ok 8")]).await;
}

#[tokio::test]
async fn only_a_spent_budget_is_an_offence() {
    let rig = Rig::start(&format!(
        "- {{ key: k, rate_limit: {{ {ONE_A_SECOND}, block: 1h }} }}\n\
         - {{ key: none, rate_limit: {{ unit: day, requests_per_unit: 0 }} }}"
    ))
    .await;
    rig.expect(&[
        ("0s", "k*2", "never"),
        ("0s", "k none", "never"),
        ("0s", "k", "ok 0"),
        ("0s", "k*0", "retry 1s"),
        ("1s", "k k", "never"),
        ("1s", "k", "ok 0"),
        ("1s", "k", "retry 1h"),
        ("2s", "k*0", "retry 3599s"),
        ("2s", "k*-1", "ok 1"),
    ])
    .await;
}

#[tokio::test]
async fn a_shadow_counts_its_blocks_and_denies_nothing() {
    let rig = one_limit(&format!("{ONE_A_SECOND}, block: 1h, shadow_mode: true")).await;
    rig.expect(&[("0s", "k", "ok"), ("0s", "k", "ok"), ("1m", "k", "ok"), ("1h", "k", "ok")]).await;
    assert_eq!(rig.decisions("k", "shadow_denied"), Some(2.0));
    assert_eq!(rig.metric(r#"penstock_blocks_total{domain="test",rule="k"}"#), Some(1.0));
}

#[tokio::test]
async fn replicas_agree_on_a_block_explain_it_and_lift_it() {
    let rules = format!("- {{ key: k, rate_limit: {{ {ONE_A_SECOND}, block: [1m, 1h] }} }}");
    let (rig, call) = (Rig::start(&rules).await, request("k"));
    let other = rig.replica(&rules).await;
    rig.expect(&[("0s", "k", "ok 0"), ("0s", "k", "retry 1m")]).await;
    rig.at("15s");
    assert_eq!(outcome(&other, &call).await, "retry 45s");
    for limiter in [&rig.limiters[0], &other] {
        let rules = limiter.shared.rules();
        let explanation = limiter.explain(&rules, &call, &[], true).await;
        let state = explanation.descriptors[0].limits[0].state.as_ref();
        assert_eq!(state.unwrap().blocked_seconds, Some(45.0));
        limiter.reset(&rules, &call).await.unwrap();
    }
    rig.expect(&[("15s", "k", "ok 0"), ("15s", "k", "retry 1m")]).await;
}

#[tokio::test]
async fn a_known_block_holds_while_redis_is_away() {
    let mut rig = one_limit("unit: second, requests_per_unit: 1, block: 1h").await;
    rig.expect(&[("0s", "k", "ok 0"), ("0s", "k", "retry 1h")]).await;
    rig.stop_redis().await;
    rig.at("20m");
    assert_eq!(outcome(&rig.limiters[1], &request("k")).await, "retry 40m");
    assert_eq!(total(&rig.limiters[1], "penstock_lost_charges_total"), 0);
    rig.at("1h");
    assert_eq!(outcome(&rig.limiters[1], &request("k")).await, "ok");
}

/// Every release must be able to read what earlier ones stored.
#[tokio::test]
async fn a_block_keeps_its_name_and_form_and_expires_once_forgiven() {
    let rig = one_limit(&format!("{ONE_A_SECOND}, block: [1m, 1h]")).await;
    rig.expect(&[("0s", "k", "ok 0"), ("0s", "k", "retry 1m")]).await;
    let name = "test:1:{106}:Q0N_kKvgSA49itf_f0DZeQ";
    let stored: Vec<u8> = rig.server.run(&format!("GET {name}"));
    let (start, minute) = (Clock::MANUAL_START, MINUTE);
    let [until, forgiven_at] = [start + minute, start + 1440 * minute].map(u64::to_le_bytes);
    assert_eq!(stored, [&until[..7], &forgiven_at[..7], &[1]].concat());
    let (seconds, _): (u64, u64) = rig.server.run("TIME");
    let expires = seconds + rig.server.run::<u64>(&format!("TTL {name}"));
    assert!(expires.abs_diff(start / SECOND + 86_400) < 300, "{expires}");
}
