//! Tests of the denial cache, and of the charges that it defers.

use crate::limiter::testing::{Rig, metrics_page, request};

#[tokio::test]
async fn the_denial_cache_answers_as_the_store_would() {
    let limits = [
        "unit: minute, requests_per_unit: 3",
        "algorithm: fixed_window, limit: 40, per: 300ms, charge: always",
        "algorithm: sliding_counter, limit: 9, per: 700ms, charge: always",
        "algorithm: token_bucket, limit: 9, per: 2s, charge: always",
        "algorithm: sliding_log, limit: 4, per: 1500ms",
        "algorithm: sliding_log, limit: 4, per: 1500ms, charge: always",
        "algorithm: gcra, limit: 3, per: 1s",
    ];
    let rule = |(number, limit)| format!("- {{ key: k{number}, rate_limit: {{ {limit} }} }}\n");
    let rig = Rig::start(&limits.into_iter().enumerate().map(rule).collect::<String>()).await;
    let mut now = 0;
    for seed in 0..100 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let call = format!("k{}={seed} k{}={seed}", rng.usize(..7), rng.usize(..7));
        for _ in 0..100 {
            let before = now;
            now += if rng.u8(..20) == 0 { rng.u64(..1_500) } else { rng.u64(..20) };
            // Flush twice a second, as the server does.
            if now / 500 > before / 500 {
                rig.at(&format!("{}ms", (before / 500 + 1) * 500));
                rig.limiters[1].chain.pending_writes.flush().await;
            }
            rig.at(&format!("{now}ms"));
            rig.ask(&request(&call)).await;
        }
    }
    let page = metrics_page(&rig.limiters[1]);
    let hits = page.lines().find_map(|line| line.strip_prefix("penstock_denial_cache_hits_total "));
    assert!(hits.unwrap().parse::<u64>().unwrap() > 4_000, "{hits:?}");
}

#[tokio::test]
async fn a_cached_denial_respects_cost_overrides_refunds_and_reloads() {
    let rule = |limit| {
        format!("- {{ key: k, rate_limit: {{ algorithm: sliding_log, limit: {limit}, per: 1h }} }}")
    };
    let rig = Rig::start(&rule(5)).await;
    rig.expect(&[("0s", "k*4", "ok 1"), ("0s", "k*2", "retry 1h"), ("0s", "k", "ok 0")]).await;
    rig.expect(&[("0s", "k", "retry 1h"), ("0s", "k@6/1h", "ok 0"), ("0s", "k*-2", "ok 1")]).await;
    rig.expect(&[("0s", "k", "ok 0"), ("0s", "k", "retry 1h")]).await;
    for limiter in &rig.limiters {
        limiter.shared.replace_policy(crate::policy::testing::rules(&rule(7))).unwrap();
    }
    rig.expect(&[("0s", "k", "ok 1")]).await;
    assert_eq!(rig.decisions("k", "denied"), Some(3.0), "counts outlive a reload");
}

#[tokio::test]
async fn any_other_call_on_a_budget_counts_the_costs_that_were_skipped() {
    let rules = |limit| {
        format!(
            "- {{ key: k, rate_limit: {{ unit: hour, requests_per_unit: {limit} }} }}\n\
             - {{ key: shared, rate_limit: {{ unit: hour, requests_per_unit: 100 }} }}"
        )
    };
    let rig = Rig::start(&rules(2)).await;
    assert_eq!(rig.admitted("k=a shared", 10).await + rig.admitted("k=b shared", 10).await, 4);
    rig.expect(&[("0s", "shared", "ok 79")]).await;
    assert_eq!(rig.admitted("k=c", 10).await, 2);
    rig.expect(&[("0s", "k=c*-9", "ok 1")]).await;
    for limiter in &rig.limiters {
        limiter.shared.replace_policy(crate::policy::testing::rules(&rules(13))).unwrap();
    }
    assert_eq!(rig.admitted("k=a", 10).await, 3);
}
