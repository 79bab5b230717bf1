//! Tests of adaptive limits, on memory and Redis.

mod traffic;

use crate::{
    features::reservations::Actual,
    limiter::{
        testing::{Rig, metrics_page, request, total},
        tests::{one_limit, outcome},
    },
    time::{HOUR, MILLISECOND, SECOND},
};

pub const ADAPTIVE: &str =
    "algorithm: concurrency, limit: 40, hold: 1m, adaptive: { min: 5, latency: 1s }";
const LIMIT_SERIES: &str = r#"penstock_adaptive_limit{domain="test",rule="k",name="k",owner="k="}"#;
impl Rig {
    /// Makes `calls` concurrent calls that each take `latency`. Returns how many were admitted.
    async fn round(&self, call: &str, calls: usize, latency: u64) -> usize {
        let all = self.reserve_all(&request(call), calls).await;
        let admitted = all[0].len();
        self.pass(latency);
        self.settle_all(all, Actual::default()).await;
        admitted
    }

    async fn limit_of(&self, call: &str) -> u64 {
        let mut limits = Vec::new();
        for limiter in &self.limiters {
            let explanation =
                limiter.explain(&limiter.shared.rules(), &request(call), &[], true).await;
            limits.push(explanation.descriptors[0].limits[0].state.as_ref().unwrap().limit);
        }
        assert_eq!(limits[0], limits[1]);
        limits[0]
    }
}

#[tokio::test]
async fn the_limit_follows_latency_and_rises_fast_only_while_it_is_the_bottleneck() {
    let rig = one_limit(ADAPTIVE).await;
    assert_eq!(rig.round("k", 50, 2 * SECOND).await, 40);
    assert_eq!(rig.limit_of("k").await, 20);
    assert_eq!(rig.metric(LIMIT_SERIES), Some(20.0));
    for _ in 0..10 {
        rig.round("k", 10, 100 * MILLISECOND).await;
    }
    let calm = rig.limit_of("k").await;
    assert!(calm <= 22, "{calm}");
    for _ in 0..16 {
        rig.round("k", 50, 100 * MILLISECOND).await;
    }
    assert_eq!(rig.limit_of("k").await, 40);
    for _ in 0..8 {
        rig.round("k", 50, 30 * SECOND).await;
    }
    assert_eq!(rig.limit_of("k").await, 5);
}

#[tokio::test]
async fn the_policy_says_which_response_codes_lower_a_crowded_limit() {
    for (listed, lowering) in [
        ("", &[503, 504][..]),
        (", overloaded: [429, 500]", &[429, 500]),
        (", overloaded: []", &[]),
    ] {
        let rig =
            one_limit(&ADAPTIVE.replace("latency: 1s", &format!("latency: 1s{listed}"))).await;
        for status in [200, 429, 500, 503, 504] {
            for (limiter, ids) in rig.limiters.iter().zip(rig.reserve_all(&request("k"), 40).await)
            {
                for id in ids {
                    let settle = format!("penstock.status=s*{status} penstock.settle={id}");
                    outcome(limiter, &request(&settle)).await;
                }
            }
            assert_eq!(
                rig.limit_of("k").await < 40,
                lowering.contains(&status),
                "{status}{listed}"
            );
            rig.pass(20 * SECOND);
        }
        assert_eq!(total(&rig.limiters[1], "penstock_unmatched_total"), 0);
    }
}

#[tokio::test]
async fn overloaded_settles_and_holds_that_run_out_each_lower_a_crowded_limit() {
    let rig = one_limit(ADAPTIVE).await;
    let overloaded = Actual { overloaded: true, ..Actual::default() };
    for expected in [39, 31, 16] {
        rig.settle_all(rig.reserve_all(&request("k"), 40).await, overloaded.clone()).await;
        assert_eq!(rig.limit_of("k").await, expected);
    }
    for limiter in &rig.limiters {
        limiter.reset(&limiter.shared.rules(), &request("k")).await.unwrap();
    }
    assert_eq!(rig.admitted("k", 50).await, 40);
    rig.pass(HOUR / 2);
    rig.limiters[0].shared.catalog.memory.remove_expired();
    assert_eq!([rig.limit_of("k").await, rig.limit_of("k").await], [27, 27]);
    // A few callers that never settle are no sign of overload.
    rig.pass(20 * SECOND);
    assert_eq!(rig.admitted("k", 8).await, 8);
    rig.pass(HOUR / 2);
    assert_eq!(rig.limit_of("k").await, 40);
}

#[tokio::test]
async fn an_override_sets_the_ceiling() {
    let rig = one_limit(ADAPTIVE).await;
    rig.round("k", 50, 2 * SECOND).await;
    assert_eq!([rig.limit_of("k@30/1s").await, rig.limit_of("k@10/1s").await], [20, 10]);
    for _ in 0..24 {
        rig.round("k@60/1s", 70, 100 * MILLISECOND).await;
    }
    assert_eq!([rig.limit_of("k@60/1s").await, rig.limit_of("k").await], [60, 40]);
    assert_eq!(rig.ask(&request("k@0/1s")).await, "never");
}

#[tokio::test]
async fn a_smaller_limit_on_the_same_budget_stays_smaller() {
    let rule = |key, limit| {
        let limit = ADAPTIVE.replace("limit: 40", &format!("limit: {limit}, budget: b, by: []"));
        format!("- {{ key: {key}, rate_limit: {{ {limit} }} }}\n")
    };
    let rig = Rig::start(&(rule("k", 40) + &rule("batch", 24))).await;
    assert_eq!(rig.round("batch", 50, 2 * SECOND).await, 24);
    assert_eq!([rig.admitted("batch", 50).await, rig.admitted("k", 50).await], [12, 8]);
}

#[tokio::test]
async fn without_redis_a_replica_keeps_its_share_of_the_last_limit() {
    let mut rig = one_limit(ADAPTIVE).await;
    rig.round("k", 50, 2 * SECOND).await;
    assert_eq!(rig.limit_of("k").await, 20);
    rig.stop_redis().await;
    let replica = &rig.limiters[1];
    replica.shared.catalog.stores[0].set_replicas(2);
    let mut admitted = 0;
    for _ in 0..40 {
        admitted += u32::from(outcome(replica, &request("k")).await == "ok");
    }
    assert_eq!(admitted, 10);
    assert!(metrics_page(replica).contains(&format!("{LIMIT_SERIES} 20\n")));
}

#[tokio::test]
async fn a_wait_in_a_leaky_bucket_is_not_the_service_s_latency() {
    let queue = "algorithm: leaky_bucket, limit: 1, per: 1s, max_delay: 1m";
    let rig =
        Rig::start(&format!("- {{ key: k, rate_limits: [{{ {ADAPTIVE} }}, {{ {queue} }}] }}"))
            .await;
    let [on_memory, on_redis] = rig.reserve_all(&request("k"), 40).await;
    for limiter in &rig.limiters {
        limiter.finish().await;
    }
    // Each call starts a second after the one before, and takes half of the target.
    rig.pass(SECOND / 2);
    for (one, other) in on_memory.into_iter().zip(on_redis) {
        rig.settle_all([vec![one], vec![other]], Actual::default()).await;
        assert_eq!(rig.limit_of("k").await, 40);
        rig.pass(SECOND);
    }
}
