//! Tests of amounts, price lists and the metrics of settles, on memory and Redis.

mod tables;

use std::sync::Arc;

use crate::{
    features::reservations::{Actual, SettleState::Settled},
    limiter::{
        Limiter,
        testing::{Rig, request, total},
        tests::{one_limit, outcome},
    },
};

const LLM: &str = "\
- key: k
  rate_limits:
  - { name: spend, algorithm: fixed_window, limit: 10000000, per: 1d, hold: 10m, cost: { in: 3, out: 15 } }
  - { name: in, algorithm: sliding_log, limit: 90000, per: 1m, hold: 10m, cost: { in: 1 } }
  - { name: out, algorithm: token_bucket, limit: 90000, per: 1m, hold: 10m, cost: { out: 1 } }
  - { name: plain, algorithm: sliding_counter, limit: 90000, per: 1m, hold: 10m }";

pub async fn reserve(limiter: &Arc<Limiter>, call: &str) -> String {
    let rules = limiter.shared.rules();
    limiter.decide(&rules, &request(call)).await.unwrap().reservation.unwrap()
}

/// Returns the usage of each of the descriptor's limits.
pub async fn used(limiter: &Arc<Limiter>, descriptor: &str) -> Vec<u64> {
    let rules = limiter.shared.rules();
    let decision = limiter.decide(&rules, &request(&format!("{descriptor}*0"))).await.unwrap();
    assert_eq!(decision.reservation, None);
    decision.limits.iter().map(|one| one.reading.used).collect()
}

fn actual(cost: Option<u64>, amounts: &[(&'static str, u64)]) -> Actual {
    Actual {
        cost,
        amounts: amounts.iter().map(|&(name, amount)| (name.into(), amount)).collect(),
        ..Actual::default()
    }
}

#[tokio::test]
async fn money_and_each_kind_of_token_are_settled_on_their_own() {
    let rig = Rig::start(LLM).await;
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k penstock.amount=in*1000 penstock.amount=out*4000").await;
        assert_eq!(used(limiter, "k").await, [63_000, 1_000, 4_000, 1]);
        assert_eq!(
            limiter.settle_state(id.as_bytes(), actual(Some(7), &[("out", 300)])).await,
            Ok(Settled)
        );
        assert_eq!(used(limiter, "k").await, [7_500, 1_000, 300, 7]);
    }
    let of_spend = |name| rig.metric(&format!(r#"{name}{{domain="test",rule="k",name="spend"}}"#));
    assert_eq!(of_spend("penstock_priced_cost_total"), Some(63_000.0));
    assert_eq!(of_spend("penstock_priced_cost_returned_total"), Some(55_500.0));
    assert_eq!(rig.metric("penstock_unpriced_amounts_total"), Some(0.0));
}

#[tokio::test]
async fn an_estimate_of_nothing_reserves_at_the_prices_of_its_check_and_may_overspend() {
    let rig = Rig::start(LLM).await;
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k").await;
        let dearer = crate::policy::testing::rules(&LLM.replace("in: 3", "in: 300"));
        limiter.shared.replace_policy(dearer).unwrap();
        let amounts = "penstock.amount=in*5 penstock.amount=out*999999 penstock.amount=typo*1";
        outcome(limiter, &request(&format!("penstock.settle={id} {amounts}"))).await;
        assert_eq!(used(limiter, "k").await, [15_000_000, 5, 990_000, 1]);
        assert_eq!(outcome(limiter, &request("k penstock.amount=other")).await, "retry 1d");
        assert_eq!(total(limiter, "penstock_unpriced_amounts_total"), 2);
        assert_eq!(total(limiter, "penstock_unmatched_total"), 0);
    }
}

#[tokio::test]
async fn a_plain_cost_that_only_price_lists_could_take_is_counted_as_unpriced() {
    let rig =
        one_limit("algorithm: fixed_window, limit: 100, per: 1h, hold: 1m, cost: { a: 1 }").await;
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k penstock.amount=a*5").await;
        outcome(limiter, &request(&format!("penstock.settle={id}*50"))).await;
        assert_eq!(used(limiter, "k").await, [5]);
        assert_eq!(total(limiter, "penstock_unpriced_amounts_total"), 1);
    }
}

#[tokio::test]
async fn a_price_is_summed_exactly_rounded_up_once_and_never_wraps() {
    let prices = "cost: { a: 0.1, b: .2, c: 0.000001, d: 1_000_000_000_000 }";
    let rig = one_limit(&format!("algorithm: fixed_window, limit: 100, per: 1h, {prices}")).await;
    let most = format!("k penstock.amount=d*{0} penstock.amount=d*{0}", u64::MAX);
    rig.expect(&[
        ("0s", "k penstock.amount=a*10 penstock.amount=b*10", "ok 97"),
        ("0s", "k penstock.amount=a*3 penstock.amount=b*3", "ok 96"),
        ("0s", "k penstock.amount=c*1000001", "ok 94"),
        ("0s", "k*50", "ok 94"),
        ("0s", "k*0 penstock.amount=a*100", "ok 94"),
        ("0s", "k*-1 penstock.amount=a*20", "ok 96"),
        ("0s", &most, "never"),
    ])
    .await;
}

#[tokio::test]
async fn cost_charged_less_cost_returned_is_what_the_budget_holds() {
    let rig = one_limit("algorithm: fixed_window, limit: 5800, per: 1h, hold: 1m").await;
    let count = |name| rig.metric(&format!(r#"penstock_{name}_total{{domain="test",rule="k"}}"#));
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k*10").await;
        limiter.settle_state(id.as_bytes(), Some(5_000).into()).await.unwrap();
    }
    assert_eq!(rig.admitted("k*0", 5).await, 5);
    assert_eq!([count("cost"), count("near_limit")], [Some(5_000.0), Some(0.0)]);
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k*700").await;
        limiter.settle_state(id.as_bytes(), Some(100).into()).await.unwrap();
        outcome(limiter, &request("k*-30")).await;
        assert_eq!(used(limiter, "k").await, [5_070]);
    }
    assert_eq!([count("cost"), count("cost_returned")], [Some(5_700.0), Some(630.0)]);
}

#[tokio::test]
async fn without_the_store_an_estimate_of_nothing_is_settled_on_the_local_share() {
    let limit = "limit: 100, per: 1h, hold: 1m, cost: { a: 1 }, on_store_failure: local";
    let mut rig = one_limit(&format!("algorithm: fixed_window, {limit}")).await;
    rig.stop_redis().await;
    let limiter = &rig.limiters[1];
    let id = reserve(limiter, "k").await;
    assert_eq!(limiter.settle_state(id.as_bytes(), actual(None, &[("a", 100)])).await, Ok(Settled));
    assert_eq!(outcome(limiter, &request("k")).await, "retry 1s");
}

#[tokio::test]
async fn a_domain_can_ignore_refunds_and_still_settle() {
    let limit = "algorithm: fixed_window, limit: 100, per: 1h, hold: 1m";
    let rig =
        Rig::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}\nrefunds: false")).await;
    for limiter in &rig.limiters {
        let id = reserve(limiter, "k*50").await;
        assert_eq!(outcome(limiter, &request("k*-30")).await, "ok 50");
        limiter.settle_state(id.as_bytes(), Some(10).into()).await.unwrap();
        assert_eq!(used(limiter, "k").await, [10]);
    }
    assert_eq!(rig.metric(r#"penstock_ignored_refunds_total{domain="test"}"#), Some(1.0));
}
