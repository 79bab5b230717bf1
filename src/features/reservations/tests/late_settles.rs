//! Tests of settles that come late or after a reset, on a manual clock.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::{
    features::{
        pricing::tests::{reserve, used},
        reservations::SettleState::{Settled, Unknown},
    },
    limiter::{
        Limiter, Request,
        testing::{Rig, SETTINGS, replica, request},
        tests::one_limit,
    },
    policy::DEFAULT_STORE,
    store::{
        Backend,
        testing::{Postgres, postgres_backend},
    },
    time::{Clock, DAY, HOUR, MILLISECOND, MINUTE, SECOND},
};

const METERS: [&str; 4] = ["fixed_window", "sliding_counter", "sliding_log", "token_bucket"];

async fn on_postgres(limit: &str) -> (Arc<Limiter>, Clock, Postgres) {
    let (clock, server) = (Clock::manual(), Postgres::start());
    let rules = format!("- {{ key: k, rate_limit: {{ {limit} }} }}");
    let limiter = replica(&rules, SETTINGS, &clock, &[DEFAULT_STORE], |_, _, metrics| {
        postgres_backend(&server, &clock, metrics) as Arc<dyn Backend>
    });
    (limiter.await, clock, server)
}

fn pass(clock: &Clock, span: u64) {
    clock.set(clock.now() + span);
}

#[tokio::test]
async fn a_settle_after_hold_corrects_the_cost_for_one_more_hold() {
    let rig = one_limit("algorithm: fixed_window, limit: 1000, per: 1d, hold: 1s").await;
    for limiter in &rig.limiters {
        let [late, too_late] = [reserve(limiter, "k*10").await, reserve(limiter, "k*10").await];
        pass(&rig.clock, 1_999 * MILLISECOND);
        assert_eq!(limiter.settle_state(late.as_bytes(), Some(900).into()).await, Ok(Settled));
        pass(&rig.clock, MILLISECOND);
        assert_eq!(limiter.settle_state(too_late.as_bytes(), Some(50).into()).await, Ok(Unknown));
        assert_eq!(used(limiter, "k").await, [910]);
    }
}

#[tokio::test]
async fn in_postgres_it_does_so_for_as_long_as_the_charge_is_kept() {
    let limit = "algorithm: fixed_window, limit: 1000, calendar: year, hold: 1s";
    let (limiter, clock, _server) = on_postgres(limit).await;
    // Into January, so that the year does not end on the way.
    pass(&clock, 30 * DAY);
    for (owner, wait) in [("k=a", 2_500 * MILLISECOND), ("k=b", 44 * DAY)] {
        let id = reserve(&limiter, &format!("{owner}*10")).await;
        pass(&clock, wait);
        assert_eq!(limiter.settle_state(id.as_bytes(), Some(900).into()).await, Ok(Settled));
        assert_eq!(used(&limiter, owner).await, [900]);
    }
}

#[tokio::test]
async fn in_postgres_a_calls_whole_cost_is_on_the_bill_of_its_check() {
    let limit = "algorithm: fixed_window, limit: 1000, per: 1d, hold: 1m";
    let (limiter, clock, server) = on_postgres(limit).await;
    pass(&clock, DAY - SECOND);
    let id = reserve(&limiter, "k*100").await;
    pass(&clock, 2 * SECOND);
    assert_eq!(limiter.settle_state(id.as_bytes(), Some(400).into()).await, Ok(Settled));
    let bills = server
        .run(r#"SELECT used, extract(epoch FROM window_end)::bigint FROM "a ""test""".usage"#);
    assert_eq!(bills, format!("400|{}", (Clock::MANUAL_START + DAY) / SECOND));
}

/// Asserts that an estimate from before a reset is not refunded, and that a later one is corrected as usual.
async fn settle_across_a_reset(limiter: &Arc<Limiter>, clock: &Clock) {
    let [cheaper, dearer] = [reserve(limiter, "k*300").await, reserve(limiter, "k*100").await];
    pass(clock, 1);
    limiter.reset(&limiter.shared.rules(), &request("k")).await.unwrap();
    pass(clock, 1);
    let newer = reserve(limiter, "k*500").await;
    for (id, cost, left) in [(cheaper, 0, 500), (dearer, 130, 530), (newer, 200, 230)] {
        assert_eq!(limiter.settle_state(id.as_bytes(), Some(cost).into()).await, Ok(Settled));
        assert_eq!(used(limiter, "k").await, [left]);
    }
}

#[tokio::test]
async fn a_settle_from_before_a_reset_refunds_nothing_that_was_spent_since() {
    for meter in METERS {
        let limit = format!("algorithm: {meter}, limit: 1000, per: 30d, hold: 1h");
        let rig = one_limit(&limit).await;
        for limiter in &rig.limiters {
            settle_across_a_reset(limiter, &rig.clock).await;
        }
        if meter != "sliding_log" {
            let (limiter, clock, _server) = on_postgres(&limit).await;
            settle_across_a_reset(&limiter, &clock).await;
        }
    }
}

#[tokio::test]
async fn a_request_id_is_remembered_for_ten_minutes_after_its_settle_too() {
    let rig = one_limit("algorithm: fixed_window, limit: 1000, per: 1d, hold: 1s").await;
    let (limiter, call) =
        (&rig.limiters[0], Request { request_id: Some("a".into()), ..request("k*10") });
    let rules = limiter.shared.rules();
    let check = async || limiter.decide(&rules, &call).await.unwrap().reservation.unwrap();
    let id = check().await;
    assert_eq!(limiter.settle_state(id.as_bytes(), Some(7).into()).await, Ok(Settled));
    for (wait, is_repeat, spent) in [(10 * MINUTE, true, 7), (HOUR, false, 17)] {
        pass(&rig.clock, wait);
        limiter.shared.catalog.memory.remove_expired();
        assert_eq!((check().await == id, used(limiter, "k").await), (is_repeat, vec![spent]));
    }
}

#[tokio::test]
async fn an_id_with_any_letter_changed_settles_nothing() {
    let rig = one_limit("algorithm: fixed_window, limit: 1000, per: 1d, hold: 1m").await;
    let limiter = &rig.limiters[0];
    let id = reserve(limiter, "k*10").await;
    for position in 0..id.len() {
        let mut changed = id.clone().into_bytes();
        changed[position] = if changed[position] == b'A' { b'B' } else { b'A' };
        for text in [&changed[..], &id.as_bytes()[..position]] {
            assert_eq!(limiter.settle_state(text, Some(0).into()).await, Ok(Unknown));
        }
    }
    assert_eq!(used(limiter, "k").await, [10]);
}

#[tokio::test]
async fn reservations_that_open_in_one_script_keep_their_own_records() {
    let rules = "\
- key: k
  rate_limits:
  - { algorithm: token_bucket, limit: 100, per: 30d, hold: 1h }
  - { algorithm: fixed_window, limit: 100, per: 1h, hold: 1h }
- { key: plain, rate_limit: { algorithm: fixed_window, limit: 100, per: 1h } }";
    let rig = Rig::start(rules).await;
    let (limiter, rules) = (&rig.limiters[1], rig.limiters[1].shared.rules());
    let check = async |call: &str| {
        let request = Request { request_id: Some("id".into()), ..request(call) };
        let decision = limiter.decide(&rules, &request).await.unwrap();
        decision.allowed.then(|| decision.reservation.unwrap_or_default())
    };
    let repeated = check("k=repeated*60").await;
    let calls = ["k=a*10", "k=repeated*60", "k=denied*101", "k=b*10", "k=c*10", "plain=a"];
    let ids = join_all(calls.map(check)).await;
    assert_eq!((&ids[1], &ids[2]), (&repeated, &None));
    for (at, owner, cost) in [(0, "k=a", 1), (1, "k=repeated", 2), (3, "k=b", 30)] {
        let id = ids[at].as_ref().unwrap();
        assert_eq!(limiter.settle_state(id.as_bytes(), Some(cost).into()).await, Ok(Settled));
        assert_eq!(used(limiter, owner).await, [cost; 2]);
    }
    assert_eq!(used(limiter, "k=denied").await, [0; 2]);

    // The record names its window, so the refund does not go to the next one.
    pass(&rig.clock, 61 * MINUTE);
    reserve(limiter, "k=c*20").await;
    let id = ids[4].as_ref().unwrap();
    assert_eq!(limiter.settle_state(id.as_bytes(), Some(0).into()).await, Ok(Settled));
    assert_eq!(used(limiter, "k=c").await, [20; 2]);
}
