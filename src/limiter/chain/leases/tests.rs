//! Tests of leases, on replicas that share one Redis.

use std::sync::Arc;

use fastrand::Rng;

use crate::limiter::{
    Limiter,
    testing::{Rig, request},
    tests::outcome,
};

const STRICT: &str = "- { key: strict, rate_limit: { algorithm: sliding_log, limit: 3, per: 1d } }";

async fn two_replicas(limit: &str) -> (Rig, [Arc<Limiter>; 2]) {
    let text = format!("- {{ key: k, rate_limit: {{ {limit} }} }}\n{STRICT}");
    let rig = Rig::start(&text).await;
    let replicas = [rig.replica(&text).await, rig.replica(&text).await];
    replicas.iter().for_each(|replica| replica.shared.catalog.stores[0].set_replicas(2));
    (rig, replicas)
}

/// Returns how many of the calls are admitted. Each top-up finishes before the next call.
async fn admitted(replica: &Arc<Limiter>, call: &str, times: usize) -> u64 {
    let mut admitted = 0;
    for _ in 0..times {
        admitted += u64::from(outcome(replica, &request(call)).await.starts_with("ok"));
        replica.finish().await;
    }
    admitted
}

#[tokio::test]
async fn a_lease_is_spent_with_no_round_trip_and_refunded_when_idle() {
    let (mut rig, [replica, other]) =
        two_replicas("algorithm: fixed_window, limit: 1000, per: 1d, lease: 100").await;
    assert_eq!(admitted(&replica, "k", 11).await, 11);
    assert_eq!(outcome(&other, &request("k*0")).await, "ok 899");
    rig.at("999ms");
    replica.chain.leases.refund_idle().await;
    assert_eq!(outcome(&replica, &request("k")).await, "ok 988");
    rig.at("2s");
    replica.chain.leases.refund_idle().await;
    assert_eq!(outcome(&other, &request("k*0")).await, "ok 988");

    admitted(&replica, "k", 1).await;
    rig.stop_redis().await;
    assert_eq!(outcome(&replica, &request("k*40")).await, "ok 947");
}

#[tokio::test]
async fn replicas_never_spend_more_than_the_limit_and_in_the_end_spend_all() {
    for algorithm in ["fixed_window", "token_bucket"] {
        let (_rig, replicas) =
            two_replicas(&format!("algorithm: {algorithm}, limit: 300, per: 1d, lease: 40")).await;
        for seed in 0..8 {
            let (rng, mut spent) = (&mut Rng::with_seed(seed), 0);
            for _ in 0..150 {
                let (replica, cost) = (&replicas[rng.usize(..2)], rng.u64(1..6));
                let answer = outcome(replica, &request(&format!("k={seed}*{cost}"))).await;
                if answer.starts_with("ok") {
                    spent += cost;
                } else {
                    assert!(spent + cost + 2 * 40 > 300, "seed {seed}: denied at {spent}");
                }
                if rng.bool() {
                    replica.finish().await;
                }
            }
            for replica in &replicas {
                replica.finish().await;
                replica.chain.leases.refund_all().await;
            }
            assert_eq!(
                spent + admitted(&replicas[0], &format!("k={seed}"), 90).await,
                300,
                "seed {seed}"
            );
        }
    }
}

#[tokio::test]
async fn a_windows_lease_ends_with_the_window() {
    let (rig, [replica, other]) =
        two_replicas("algorithm: fixed_window, limit: 100, per: 1m, lease: 20").await;
    rig.at("59.9s");
    admitted(&replica, "k", 1).await;
    rig.at("60s");
    assert_eq!(admitted(&other, "k*100", 1).await, 1);
    assert_eq!(admitted(&replica, "k", 1).await, 0);
    replica.chain.leases.refund_all().await;
    assert_eq!(admitted(&replica, "k", 1).await, 0, "nothing goes back to a later window");
}

#[tokio::test]
async fn a_lease_keeps_calls_all_or_nothing_and_yields_to_other_numbers() {
    let (_rig, [replica, _]) =
        two_replicas("algorithm: token_bucket, limit: 100, per: 1d, lease: 20").await;
    assert_eq!(admitted(&replica, "k strict", 10).await, 3);
    assert_eq!(admitted(&replica, "k@3/1d", 1).await, 0);
    replica.chain.leases.refund_all().await;
    assert_eq!(outcome(&replica, &request("k*0")).await, "ok 97");
}

#[tokio::test]
async fn a_replicas_own_lease_never_denies_a_call_that_fits() {
    for algorithm in ["fixed_window", "token_bucket"] {
        let (_rig, [replica, _]) =
            two_replicas(&format!("algorithm: {algorithm}, limit: 20, per: 1h, lease: 5")).await;
        for (call, left) in [("k", 19), ("k", 18), ("k*8", 10), ("k*9", 1), ("k*-3", 4), ("k*4", 0)]
        {
            assert_eq!(
                outcome(&replica, &request(call)).await,
                format!("ok {left}"),
                "{algorithm}"
            );
            replica.finish().await;
        }
    }
}

#[tokio::test]
async fn a_budget_that_a_call_names_twice_is_leased_whole_or_not_at_all() {
    for algorithm in ["fixed_window", "token_bucket"] {
        let (rig, _) = two_replicas("unlimited: true").await;
        let rule = format!(
            "- {{ key: k, rate_limit: {{ algorithm: {algorithm}, limit: 20, per: 1d, lease: 4 }} }}"
        );
        let replica = rig.replica(&rule).await;
        for spent in 0..=20 {
            let call = format!("k={spent}");
            assert_eq!(admitted(&replica, &call, spent).await, spent as u64);
            let pairs = admitted(&replica, &format!("{call} {call}"), 11).await;
            assert_eq!(pairs, (20 - spent as u64) / 2, "{algorithm} after {spent}");
        }
    }
}
