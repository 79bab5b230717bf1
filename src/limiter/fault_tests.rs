//! Each step of a check, a reservation and a settle goes wrong in turn, on scripted stores.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    Limiter, Request, plan,
    testing::{SETTINGS, replica, request, total},
};
use crate::{
    store::{
        Call,
        scripted::{Fault, Script, ScriptedStore, TIMEOUT},
    },
    time::{self, Clock},
};

const MOMENT: Duration = Duration::from_millis(1);

/// A replica on the scripted stores `default` and `other`.
struct Stage {
    limiter: Arc<Limiter>,
    script: Arc<Mutex<Script>>,
    stores: [Arc<ScriptedStore>; 2],
}

impl Stage {
    async fn start(rules: &str) -> Self {
        let (script, clock) = (Arc::default(), Clock::manual());
        let stores = [(); 2].map(|()| ScriptedStore::new(&script, &clock));
        let limiter = replica(rules, SETTINGS, &clock, &["default", "other"], |name, _, _| {
            stores[usize::from(name == "other")].clone()
        });
        Self { limiter: limiter.await, script, stores }
    }

    /// Decides a call of one limit in its store itself, and gives what is then used there.
    fn in_store(&self, call: &str) -> u64 {
        let (_, call) = plan::plan(&self.limiter, &self.limiter.shared.rules(), &request(call));
        let store = &self.stores[call.items[0].place.store.position()];
        store.memory.decide_now(&Call::of(call.items)).outcomes[0].reading.used
    }

    fn used(&self, key: &str) -> u64 {
        self.in_store(&format!("{key}*0"))
    }

    /// The reservation of an allowed call, or "" if it has none.
    async fn check(&self, request: &Request) -> Option<String> {
        let rules = self.limiter.shared.rules();
        let decision = self.limiter.decide(&rules, request).await.ok()?;
        decision.allowed.then(|| decision.reservation.unwrap_or_default())
    }

    /// Lets the stores work again and the background end, and gives the losses counted.
    async fn recover(&self) -> u64 {
        self.script.lock().usual_fault = None;
        self.limiter.finish().await;
        self.limiter.chain.arrears.pay_all().await;
        self.limiter.chain.arrears.pay_all().await;
        total(&self.limiter, "penstock_lost_charges_total")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Store(Fault),
    /// The caller goes away while the step is under way.
    Cancel,
}

const TROUBLES: [Trouble; 5] = [
    Trouble::Store(Fault::Fail),
    Trouble::Store(Fault::LoseRequest),
    Trouble::Store(Fault::LoseReply),
    Trouble::Store(Fault::Delay(TIMEOUT.saturating_mul(2))),
    Trouble::Cancel,
];

/// One check and its settle. False if they have no such step.
async fn run_with_trouble(seed: u64, second_store: &str, step: usize, trouble: Trouble) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let answer = ["open", "local", "closed", "error"][seed as usize % 4];
    let mut rule = |key: &str, store: &str| {
        let algorithm =
            ["fixed_window", "sliding_counter", "sliding_log", "token_bucket"][rng.usize(..4)];
        let rate = match key {
            "permit" => "algorithm: concurrency".to_owned(),
            _ => format!("algorithm: {algorithm}, per: 1h"),
        };
        let rest = format!("limit: 10000, hold: 1m, store: {store}, on_store_failure: {answer}");
        format!("- {{ key: {key}, rate_limit: {{ {rate}, {rest} }} }}\n")
    };
    let rules = [rule("a", "default"), rule("b", second_store), rule("permit", second_store)];
    let stage = Stage::start(&rules.concat()).await;
    let (estimate, actual) = (rng.u64(1..1_000), rng.u64(..1_000));
    let (fault, patience) = match trouble {
        Trouble::Store(fault) => (fault, 100 * TIMEOUT),
        Trouble::Cancel => (Fault::Delay(2 * MOMENT), MOMENT),
    };
    stage.script.lock().faults.insert(step, fault);

    let call = request(&format!("a*{estimate} b*{estimate} permit"));
    let checked = timeout(patience, stage.check(&call)).await;
    let mut settled = false;
    if let Ok(Some(id)) = &checked {
        let settle = || stage.limiter.settle(id.as_bytes(), Some(actual).into());
        settled = match timeout(patience, settle()).await {
            // As a caller would, after an error.
            Ok(Err(_)) => settle().await == Ok(true),
            answer => answer == Ok(Ok(true)),
        };
    }
    let reached = stage.script.lock().steps > step;
    let lost = stage.recover().await;

    let used = [stage.used("a"), stage.used("b")];
    let case = format!("seed {seed}, {second_store}, {trouble:?} at {step}: {used:?}, {lost} lost");
    let is_in_doubt = matches!(fault, Fault::LoseRequest | Fault::LoseReply);
    assert!(lost == 0 || is_in_doubt, "{case}");
    // An estimate whose reply was lost is charged again, since it may not have been.
    let is_charged =
        |used| used == actual || (fault == Fault::LoseReply && used == actual + estimate);
    if settled {
        assert!(used.into_iter().all(is_charged), "{case}: settled at {actual}");
    }
    let is_right = match checked {
        Ok(Some(_)) => used.into_iter().all(is_charged),
        Ok(None) if answer == "closed" && fault != Fault::LoseReply => used == [0, 0],
        // After an error, or a lost reply, a call that did not pass may stay charged.
        Ok(None) => used.iter().all(|used| [0, estimate].contains(used)),
        Err(_) => used == [0, 0] || used == [estimate, estimate],
    };
    assert!((is_right && stage.used("permit") == 0) || lost > 0, "{case}: a loss is not counted");
    reached
}

#[tokio::test(start_paused = true)]
async fn settled_means_charged_and_every_other_loss_is_counted() {
    for seed in 0..24 {
        // A decision, a reservation, its claim and three amendments; across stores, two looks too.
        for (second_store, steps) in [("default", 6), ("other", 9)] {
            for trouble in TROUBLES {
                for step in 0..=steps {
                    let reached = run_with_trouble(seed, second_store, step, trouble).await;
                    assert_eq!(reached, step < steps, "seed {seed}, {trouble:?} at {step}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reservation_that_the_store_never_got_is_settled_in_the_budgets_store() {
    let stage = Stage::start(
        "- { key: k, rate_limit: { algorithm: fixed_window, limit: 1000000, per: 1d, hold: 1m } }",
    )
    .await;
    for round in 0..150 {
        let write = stage.script.lock().steps + 1;
        stage.script.lock().faults.extend((round % 3 == 0).then_some((write, Fault::Fail)));
        let id = stage.check(&request("k*10")).await.unwrap();
        assert_eq!(stage.limiter.settle(id.as_bytes(), Some(1_000).into()).await, Ok(true));
    }
    assert_eq!((stage.used("k"), stage.recover().await), (150_000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_lost_race_is_given_back_though_its_caller_has_gone() {
    let stage = Stage::start(
        "- { key: tight, rate_limit: { algorithm: sliding_log, limit: 1, per: 1h } }\n\
         - { key: shared, rate_limit: { algorithm: sliding_log, limit: 5, per: 1h, store: other } }",
    )
    .await;
    // After the two looks.
    stage.script.lock().faults.insert(2, Fault::Delay(2 * MOMENT));
    assert!(timeout(MOMENT, stage.check(&request("tight shared"))).await.is_err());
    assert_eq!((stage.used("tight"), stage.in_store("shared*5")), (1, 5));
    assert_eq!((stage.recover().await, stage.used("tight"), stage.used("shared")), (0, 0, 5));
}

#[tokio::test(start_paused = true)]
async fn a_distant_store_is_spent_to_the_last_unit_through_a_lease() {
    let limit = "algorithm: fixed_window, limit: 100, per: 1d, lease: 20, on_store_failure: closed";
    let stage = Stage::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}")).await;
    stage.script.lock().usual_fault = Some(Fault::Delay(40 * MOMENT));
    let mut answers = Vec::new();
    for _ in 0..200 {
        let hurried = Request { deadline: Some(time::now() + 15 * MOMENT), ..request("k") };
        answers.push(stage.check(&hurried).await.is_some());
        tokio::time::sleep(10 * MOMENT).await;
    }
    let warm = answers.iter().position(|&allowed| allowed).unwrap();
    assert!(warm < 6 && answers[warm..warm + 80].iter().all(|&allowed| allowed), "{answers:?}");
    assert_eq!(answers.iter().filter(|&&allowed| allowed).count(), 100);
    assert_eq!((stage.recover().await, stage.used("k")), (0, 100));
}
