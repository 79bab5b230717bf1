//! Tests of reservations and permits, on memory and Redis.

mod late_settles;
mod repeats;

use fastrand::Rng;

use super::SettleState::Settled;
use crate::{
    algorithm::Reading,
    limiter::{
        testing::{Rig, request},
        tests::{one_limit, outcome},
    },
    time::Clock,
};

const METERS: [&str; 5] =
    ["fixed_window", "sliding_log", "sliding_counter", "token_bucket", "gcra, burst: 1000"];

/// A reservation's id on each store.
type Ids = [String; 2];

impl Rig {
    async fn reserve(&self, call: &str) -> Option<Ids> {
        let mut answers = Vec::new();
        for limiter in &self.limiters {
            let rules = limiter.shared.rules();
            let decision = limiter.decide(&rules, &request(call)).await.unwrap();
            let readings =
                decision.limits.iter().map(|one| Reading { charge_position: None, ..one.reading });
            let figures = (decision.allowed, decision.retry, readings.collect::<Vec<_>>());
            answers.push((figures, decision.reservation));
        }
        assert_eq!(answers[0].0, answers[1].0, "{call}");
        assert_eq!(answers[0].1.is_some(), answers[1].1.is_some(), "{call}");
        Some([answers[0].1.take()?, answers[1].1.take()?])
    }

    async fn settle(&self, ids: &Ids, cost: Option<u64>) -> bool {
        // How long a store remembers a closed reservation depends on how many records it has.
        let settle = async |store: usize| {
            self.limiters[store].settle_state(ids[store].as_bytes(), cost.into()).await.unwrap()
                == Settled
        };
        let was_open = settle(0).await;
        assert_eq!(settle(1).await, was_open);
        was_open
    }

    async fn renew(&self, ids: &Ids) -> bool {
        let renewed = self.limiters[0].renew(ids[0].as_bytes()).await;
        assert_eq!(self.limiters[1].renew(ids[1].as_bytes()).await, renewed);
        renewed.unwrap()
    }
}

async fn holding(meter: &str) -> Rig {
    one_limit(&format!("algorithm: {meter}, limit: 1000, per: 1h, hold: 10m")).await
}

#[tokio::test]
async fn settling_replaces_the_estimate_once() {
    for meter in METERS {
        let rig = holding(meter).await;
        let [first, second] =
            [rig.reserve("k*500").await.unwrap(), rig.reserve("k*500").await.unwrap()];
        assert_eq!((rig.reserve("k*500").await, rig.reserve("k=read*0").await), (None, None));
        assert!(rig.settle(&first, Some(42)).await);
        assert!(!rig.settle(&first, Some(0)).await && !rig.renew(&first).await);
        assert!(!rig.settle(&["unknown".into(), String::new()], Some(0)).await);
        rig.expect(&[("0s", "k*0", "ok 458")]).await;
        assert!(rig.settle(&second, Some(5_000)).await);
        assert_eq!(rig.admitted("k*0", 1).await, 0, "{meter} must run into debt");
    }
}

#[tokio::test]
async fn what_is_charged_is_the_sum_of_the_actual_costs() {
    for meter in METERS {
        let rig = holding(meter).await;
        for seed in 0..20 {
            let (rng, mut open, mut actual) = (&mut Rng::with_seed(seed), Vec::new(), 0);
            for step in 0..60 {
                // A bucket would refill as time passed.
                let moves = !meter.contains("bucket") && !meter.contains("gcra");
                rig.at(&format!("{}ms", if moves { 100 * seed + step } else { 0 }));
                let estimate = rng.u64(1..200);
                if step < 30 {
                    open.extend(rig.reserve(&format!("k={seed}*{estimate}")).await);
                }
                if !open.is_empty() && (step >= 30 || rng.bool()) {
                    let (ids, cost) = (open.swap_remove(rng.usize(..open.len())), rng.u64(..30));
                    assert!(rig.settle(&ids, Some(cost)).await);
                    actual += cost;
                }
            }
            let left = rig.ask(&request(&format!("k={seed}*0"))).await;
            assert_eq!(left, format!("ok {}", 1000 - actual), "{meter}, seed {seed}");
        }
    }
}

#[tokio::test]
async fn random_reservations_give_the_same_answers_in_rust_and_lua() {
    let rule = |(number, meter)| {
        format!(
            "- {{ key: k{number}, rate_limits: [{{ algorithm: {meter}, limit: 1000, per: 1m, hold: {}s }}, \
             {{ algorithm: concurrency, limit: 4, hold: 40s, shadow_mode: {} }}] }}\n",
            20 + 15 * number,
            number == 4
        )
    };
    let rig = Rig::start(&METERS.into_iter().enumerate().map(rule).collect::<String>()).await;
    let (mut now, mut outcomes) = (0, [0; 2]);
    for seed in 0..40 {
        let (rng, mut issued) = (&mut Rng::with_seed(seed), Vec::new());
        let keys = [rng.usize(..5), rng.usize(..5)];
        for _ in 0..120 {
            now += [0, 1, rng.u64(..3_000), rng.u64(..15_000)][rng.usize(..4)];
            rig.at(&format!("{now}ms"));
            let mut part = || format!("k{}={seed}*{}", keys[rng.usize(..2)], rng.i64(-40..400));
            let calls = [part(), format!("{} {}", part(), part())];
            issued.extend(rig.reserve(&calls[rng.usize(..2)]).await);
            let Some(ids) = issued.iter().rev().nth(rng.usize(..6)) else { continue };
            let was_open = match rng.u8(..4) {
                0 => rig.renew(ids).await,
                1 => rig.settle(ids, None).await,
                _ => rig.settle(ids, Some(rng.u64(..500).saturating_sub(100))).await,
            };
            outcomes[usize::from(was_open)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
}

#[tokio::test]
async fn a_refund_never_lands_in_a_later_window_but_an_extra_charge_does() {
    for (meter, after_refund, after_charge) in
        [("fixed_window", "ok 900", "ok 700"), ("sliding_counter", "ok 605", "ok 405")]
    {
        let rig = holding(meter).await;
        rig.at("59m");
        let [cheaper, dearer] =
            [rig.reserve("k*500").await.unwrap(), rig.reserve("k*300").await.unwrap()];
        rig.at("61m");
        rig.reserve("k*100").await.unwrap();
        rig.settle(&cheaper, Some(0)).await;
        rig.expect(&[("61m", "k*0", after_refund)]).await;
        rig.settle(&dearer, Some(500)).await;
        rig.expect(&[("61m", "k*0", after_charge)]).await;
    }
}

#[tokio::test]
async fn a_log_edits_the_reservations_own_entry() {
    let rig = one_limit("algorithm: sliding_log, limit: 2, per: 1h, hold: 30m").await;
    let success = rig.reserve("k").await.unwrap();
    rig.at("10m");
    rig.reserve("k").await.unwrap();
    rig.settle(&success, Some(0)).await;
    rig.expect(&[("20m", "k", "ok 0"), ("20m", "k", "retry 50m")]).await;
}

#[tokio::test]
async fn slots_come_back_when_settled_or_when_hold_ends_and_estimates_stay() {
    let rig = Rig::start(
        "- key: k\n  rate_limits:\n\
         \x20 - { algorithm: concurrency, limit: 2, hold: 10m }\n\
         \x20 - { algorithm: fixed_window, limit: 1000, per: 1d, hold: 10m }\n\
         \x20 - { algorithm: sliding_log, limit: 5, per: 1d, hold: 10m, cost: 1 }",
    )
    .await;
    let [settled, renewed] =
        [rig.reserve("k*300").await.unwrap(), rig.reserve("k*300").await.unwrap()];
    rig.expect(&[("0s", "k", "retry 1s"), ("0s", "k*0", "retry 1s")]).await;
    rig.settle(&settled, Some(0)).await;
    let crashed = rig.reserve("k*300").await.unwrap();
    rig.at("9m");
    assert!(rig.renew(&renewed).await);
    rig.expect(&[("599s", "k", "retry 1s"), ("10m", "k*0", "ok 1")]).await;
    assert!(!rig.renew(&crashed).await);
    rig.expect(&[("10m", "k*401", "retry 1430m")]).await;
    rig.at("18m");
    assert!(rig.settle(&renewed, None).await);
    rig.expect(&[("18m", "k*0", "ok 2"), ("18m", "k*400", "ok 0")]).await;
    rig.at("20m");
    assert!(!rig.settle(&crashed, Some(0)).await);
}

#[tokio::test]
async fn a_settle_descriptor_with_a_cost_wins_and_is_always_ok() {
    let rig = holding("fixed_window").await;
    let ids = rig.reserve("k*500").await.unwrap();
    for (limiter, id) in rig.limiters.iter().zip(ids) {
        let call =
            request(&format!("penstock.settle={id} penstock.settle={id}*42 penstock.settle=x"));
        assert_eq!(outcome(limiter, &call).await, "ok");
    }
    rig.expect(&[("0s", "k*0", "ok 958")]).await;
    assert_eq!(rig.metric(r#"penstock_unmatched_total{domain="test"}"#), Some(0.0));
}

#[tokio::test]
async fn a_caller_that_gives_up_loses_no_slot_and_no_settle() {
    use futures_util::FutureExt;
    let rig = one_limit("algorithm: concurrency, limit: 1, hold: 1h").await;
    let (limiter, call) = (&rig.limiters[1], request("k"));
    let rules = limiter.shared.rules();
    let mut abandoned = Box::pin(limiter.decide(&rules, &call));
    assert!((&mut abandoned).now_or_never().is_none());
    limiter.chain.stores.flush().await;
    drop(abandoned);
    limiter.finish().await;

    let id = limiter.decide(&rules, &call).await.unwrap().reservation.unwrap();
    drop(limiter.settle_state(id.as_bytes(), None.into()));
    limiter.finish().await;
    assert!(limiter.decide(&rules, &call).await.unwrap().allowed);
}

#[tokio::test]
async fn local_slots_are_settled_while_redis_is_gone() {
    let mut rig =
        one_limit("algorithm: concurrency, limit: 1, hold: 1h, on_store_failure: local").await;
    rig.stop_redis().await;
    let (limiter, call) = (&rig.limiters[1], request("k"));
    let rules = limiter.shared.rules();
    for _ in 0..2 {
        let id = limiter.decide(&rules, &call).await.unwrap().reservation.unwrap();
        assert!(!limiter.decide(&rules, &call).await.unwrap().allowed);
        assert_eq!(limiter.settle_state(id.as_bytes(), None.into()).await, Ok(Settled));
    }
}

#[tokio::test]
async fn a_local_charge_is_settled_with_the_parameters_of_its_share() {
    let limit = "algorithm: token_bucket, limit: 400, per: 10s, hold: 1m, on_store_failure: local";
    let mut rig = one_limit(limit).await;
    rig.stop_redis().await;
    let limiter = &rig.limiters[1];
    limiter.shared.catalog.stores[0].set_replicas(4);
    let rules = limiter.shared.rules();
    let id = limiter.decide(&rules, &request("k*99")).await.unwrap().reservation.unwrap();
    assert_eq!(limiter.settle_state(id.as_bytes(), Some(100).into()).await, Ok(Settled));
    rig.at("2s");
    let mut admitted = 0;
    for _ in 0..100 {
        admitted += u64::from(limiter.decide(&rules, &request("k")).await.unwrap().allowed);
    }
    assert_eq!(admitted, 20);
}

#[tokio::test]
async fn reservations_expire_and_those_in_memory_are_bounded() {
    let rig = one_limit("algorithm: fixed_window, limit: 1000000, per: 1d, hold: 1m").await;
    for _ in 0..3_000 {
        rig.reserve("k").await.unwrap();
    }
    let expiries = rig.server.run::<Vec<String>>("KEYS *").into_iter();
    let expiries = expiries.map(|key| rig.server.run::<u64>(&format!("EXPIRETIME {key}")));
    let two_holds_on = Clock::MANUAL_START / 1_000_000 + 121;
    assert_eq!(expiries.filter(|&second| second == two_holds_on).count(), 3_000);

    let memory = &rig.limiters[0].shared.catalog.memory;
    assert_eq!((memory.keys(), memory.take_evicted_records()), (1_280 + 1, 3_000 - 1_280));
    rig.at("2m");
    memory.remove_expired();
    assert_eq!(memory.keys(), 1);
}
