//! Replicas that take their Redis to be far away, and whose callers cannot wait for it.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;

use crate::{
    algorithm::Wait,
    limiter::{
        Limiter, Request,
        testing::{Rig, request},
        tests::outcome,
    },
    time::{self, DAY, SECOND},
};

const FAR: Duration = Duration::from_secs(600);
const OTHER: &str = "- { key: never, rate_limit: { algorithm: sliding_log, limit: 0, per: 1d } }";

async fn distant<const N: usize>(limit: &str) -> (Rig, [Arc<Limiter>; N]) {
    let text = format!("- {{ key: k, rate_limit: {{ {limit} }} }}\n{OTHER}");
    let (rig, mut replicas) = (Rig::start(&text).await, Vec::new());
    for _ in 0..N {
        let replica = rig.replica(&text).await;
        replica.overrides.refresh(crate::store::StoreId::DEFAULT).await.unwrap();
        replica.shared.catalog.stores[0].set_replicas(N as u64);
        replica.shared.catalog.stores[0].set_round_trip(Some(FAR));
        replicas.push(replica);
    }
    (rig, replicas.try_into().ok().unwrap())
}

/// Returns whether the call is allowed, and whether its answer is degraded.
async fn hurried(replica: &Arc<Limiter>, call: &str) -> (bool, bool) {
    let (rules, call) =
        (replica.shared.rules(), Request { deadline: Some(time::now() + FAR), ..request(call) });
    let decision = replica.decide(&rules, &call).await.unwrap();
    (decision.allowed, decision.is_degraded())
}

/// Returns the retry time of a call that is denied, once the replica has heard from the store again.
async fn wait_of(replica: &Arc<Limiter>, call: &str) -> Option<Wait> {
    let (rules, call) =
        (replica.shared.rules(), Request { deadline: Some(time::now() + FAR), ..request(call) });
    let decision = replica.decide(&rules, &call).await.unwrap();
    assert!(!decision.is_degraded());
    // A read, and then perhaps a top-up.
    replica.finish().await;
    replica.finish().await;
    (!decision.allowed).then(|| decision.limits[0].reading.retry)
}

async fn used(replica: &Arc<Limiter>, call: &str) -> u64 {
    let rules = replica.shared.rules();
    replica.decide(&rules, &request(&format!("{call}*0"))).await.unwrap().limits[0].reading.used
}

async fn rest(replicas: &[Arc<Limiter>]) {
    for replica in replicas {
        replica.finish().await;
        replica.chain.leases.refund_all().await;
    }
}

#[tokio::test]
async fn all_that_is_admitted_is_charged_and_is_at_most_the_limit_and_one_overdraft_each() {
    for algorithm in ["fixed_window", "token_bucket", "gcra, burst: 100"] {
        let limit = format!(
            "algorithm: {algorithm}, limit: 100, per: 1d, lease: 20, overdraft: 8, on_store_failure: open"
        );
        let (_rig, replicas) = distant::<3>(&limit).await;
        for seed in 0..12 {
            let (rng, mut admitted, owner) = (&mut Rng::with_seed(seed), 0, format!("k={seed}"));
            for _ in 0..200 {
                let (replica, cost) = (&replicas[rng.usize(..3)], rng.u64(1..5));
                let other = if rng.u8(..10) == 0 { " never" } else { "" };
                let (is_allowed, is_degraded) =
                    hurried(replica, &format!("{owner}*{cost}{other}")).await;
                assert!(!is_degraded, "seed {seed}");
                admitted += cost * u64::from(is_allowed);
                match rng.u8(..20) {
                    0 => rest(std::slice::from_ref(replica)).await,
                    1..8 => replica.finish().await,
                    _ => {}
                }
            }
            rest(&replicas).await;
            assert!((97..=100 + 3 * 8).contains(&admitted), "{algorithm}, seed {seed}: {admitted}");
            assert_eq!(used(&replicas[0], &owner).await, admitted, "{algorithm}, seed {seed}");
        }
    }
}

#[tokio::test]
async fn a_budget_that_has_been_overdrawn_is_not_overdrawn_again_once_its_denial_is_forgotten() {
    let (rig, [near, far]) =
        distant("algorithm: fixed_window, limit: 10, per: 1d, lease: 5, overdraft: 4").await;
    assert!(outcome(&near, &request("k*10")).await.starts_with("ok"));
    assert_eq!(hurried(&far, "k*4").await, (true, false));
    let replicas = [near, far.clone()];
    rest(&replicas).await;
    let rules = far.shared.rules();
    let (_, call) = crate::limiter::plan::plan(&far, &rules, &request("k"));
    far.chain.stores.spent().reset(call.items[0].budget());
    assert_eq!(hurried(&far, "k").await, (false, false));
    rest(&replicas).await;
    rig.at("1d");
    assert_eq!(hurried(&far, "k").await, (true, false));
}

#[tokio::test]
async fn nothing_is_overdrawn_past_a_whole_budget_or_in_an_outage() {
    let limit = "algorithm: fixed_window, limit: 3, per: 1d, lease: 5, overdraft: 9, on_store_failure: closed";
    let (mut rig, [replica]) = distant(limit).await;
    assert_eq!(hurried(&replica, "k=a*4").await, (false, false));
    rig.stop_redis().await;
    replica.finish().await;
    assert!(!outcome(&replica, &request("k=b*0")).await.is_empty());
    assert_eq!(hurried(&replica, "k=c").await, (false, true));
}

#[tokio::test]
async fn without_an_overdraft_a_spent_budgets_denial_is_not_degraded() {
    let (rig, [replica]) = distant("algorithm: fixed_window, limit: 10, per: 1d, lease: 5").await;
    assert!(outcome(&replica, &request("k*10")).await.starts_with("ok"));
    rig.at("1h");
    assert_eq!(hurried(&replica, "k").await, (false, false));
}

#[tokio::test]
async fn what_a_replica_heard_long_ago_does_not_send_a_caller_away_for_the_day() {
    let (rig, [near, far]) =
        distant("algorithm: fixed_window, limit: 10, per: 1d, lease: 5, overdraft: 4").await;
    // The budget `b` is overdrawn, so its next call cannot be admitted unasked.
    assert!(outcome(&near, &request("k=b*10")).await.starts_with("ok"));
    assert!(outcome(&far, &request("k=a*10")).await.starts_with("ok"));
    assert_eq!(wait_of(&far, "k=b").await, None);
    for call in ["k=a", "k=b"] {
        assert_eq!(wait_of(&far, call).await, Some(Wait::For(DAY)));
        outcome(&near, &request(&format!("{call}*-5"))).await;
    }
    rig.at("5s");
    assert_eq!(wait_of(&far, "k=a").await, None);
    assert_eq!(wait_of(&far, "k=b").await, Some(Wait::UNKNOWN));
    rig.at("6s");
    assert_eq!(wait_of(&far, "k=b").await, None);
}

#[tokio::test]
async fn a_caller_who_waits_for_an_overdrawn_bucket_is_admitted() {
    let (rig, [near, far]) =
        distant("algorithm: token_bucket, limit: 10, per: 10s, lease: 4, overdraft: 5").await;
    assert!(outcome(&near, &request("k*10")).await.starts_with("ok"));
    assert_eq!(wait_of(&far, "k").await, None);
    assert_eq!(wait_of(&far, "k").await, Some(Wait::For(2 * SECOND)));
    rig.at("2s");
    assert_eq!(wait_of(&far, "k").await, None);
}

#[tokio::test]
async fn a_large_call_is_admitted_on_its_retry_or_told_the_truth() {
    let (rig, replicas) =
        distant::<1>("algorithm: fixed_window, limit: 100, per: 1d, lease: 40, overdraft: 20")
            .await;
    let far = &replicas[0];
    assert_eq!(wait_of(far, "k*101").await, Some(Wait::Never));
    assert_eq!(wait_of(far, "k*60").await, Some(Wait::UNKNOWN));
    assert_eq!(wait_of(far, "k*60").await, None);
    wait_of(far, "k*60").await;
    assert_eq!(wait_of(far, "k*60").await, Some(Wait::For(DAY)));
    // Calls that cannot fit keep nothing from other replicas.
    for at in ["20s", "40s"] {
        rig.at(at);
        wait_of(far, "k*60").await;
        far.chain.leases.refund_idle().await;
    }
    assert_eq!(far.shared.chain.leases.units(), 0);
    assert_eq!(used(far, "k").await, 60);
}
