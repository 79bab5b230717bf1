//! Injects a fault into each step of a check, a reservation and a settle in turn, on scripted stores.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    limiter::{
        Limiter, Request, plan,
        testing::{SETTINGS, replica, request, total},
    },
    store::{
        Call,
        testing::scripted::{Fault, Script, ScriptedStore, TIMEOUT},
    },
    time::{self, Clock},
};

const TICK: Duration = Duration::from_millis(1);

/// Two replicas on the scripted stores `default` and `other`.
struct Stage {
    replicas: [Arc<Limiter>; 2],
    script: Arc<Mutex<Script>>,
    stores: [Arc<ScriptedStore>; 2],
}

impl Stage {
    async fn start(rules: &str) -> Self {
        let (script, clock) = (Arc::default(), Clock::manual());
        let stores = [(); 2].map(|()| ScriptedStore::new(&script, &clock));
        let start = || {
            replica(rules, SETTINGS, &clock, &["default", "other"], |name, _, _| {
                stores[usize::from(name == "other")].clone()
            })
        };
        Self { replicas: [start().await, start().await], script, stores }
    }

    /// Decides a one-limit call directly in its store, and returns the usage afterwards.
    fn in_store(&self, call: &str) -> u64 {
        let limiter = &self.replicas[0];
        let (_, call) = plan::plan(limiter, &limiter.shared.rules(), &request(call));
        let store = &self.stores[call.items[0].place.store.position()];
        store.memory.decide_now(&Call::of(call.items)).outcomes[0].reading.used
    }

    fn used(&self, key: &str) -> u64 {
        self.in_store(&format!("{key}*0"))
    }

    async fn check(&self, request: &Request) -> Option<String> {
        self.check_on(&self.replicas[0], request).await
    }

    /// Returns the reservation id of an allowed call, or "" if it has none. None if it is not allowed.
    async fn check_on(&self, limiter: &Arc<Limiter>, request: &Request) -> Option<String> {
        let rules = limiter.shared.rules();
        let decision = limiter.decide(&rules, request).await.ok()?;
        decision.allowed.then(|| decision.reservation.unwrap_or_default())
    }

    async fn retry(&self) {
        for limiter in &self.replicas {
            limiter.retry_writes().await;
        }
    }

    /// Clears the faults and lets background work finish. Returns the number of lost charges.
    async fn recover(&self) -> u64 {
        self.script.lock().usual_fault = None;
        for _ in 0..8 {
            for limiter in &self.replicas {
                limiter.finish().await;
                limiter.chain.pending_writes.flush().await;
            }
            self.retry().await;
        }
        let sum = |metric| self.replicas.iter().map(|limiter| total(limiter, metric)).sum::<u64>();
        assert_eq!(sum("penstock_waiting_writes"), 0);
        sum("penstock_lost_charges_total")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Store(Fault),
    /// The caller disconnects during the step.
    Cancel,
}

const TROUBLES: [Trouble; 5] = [
    Trouble::Store(Fault::Fail),
    Trouble::Store(Fault::LoseRequest),
    Trouble::Store(Fault::LoseReply),
    Trouble::Store(Fault::Delay(TIMEOUT.saturating_mul(2))),
    Trouble::Cancel,
];

/// Runs one check and its settle, with faults at some steps. Returns how many steps they took.
///
/// A caller with a request id retries on the other replica, until it gets an answer from a store.
async fn run_with_trouble(seed: u64, second_store: &str, troubles: &[(usize, Trouble)]) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let answer = ["open", "local", "closed", "error"][seed as usize % 4];
    let request_id = (seed % 8 >= 4).then(|| "retried".to_owned());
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
    let mut longest_wait = 100 * TIMEOUT;
    for &(step, trouble) in troubles {
        let fault = match trouble {
            Trouble::Store(fault) => fault,
            Trouble::Cancel => {
                longest_wait = TICK;
                Fault::Delay(2 * TICK)
            }
        };
        stage.script.lock().faults.insert(step, fault);
    }

    let call = Request { request_id, ..request(&format!("a*{estimate} b*{estimate} permit")) };
    let mut id = None;
    for attempt in 0..if call.request_id.is_some() { 1 + troubles.len() } else { 1 } {
        let checking = stage.check_on(&stage.replicas[attempt % 2], &call);
        // Sometimes the answer is lost on its way to the caller.
        let is_lost = attempt < troubles.len() && call.request_id.is_some() && rng.bool();
        let answered = timeout(longest_wait, checking).await.ok().flatten();
        let was_admitted = id.is_some();
        id = answered.or(id);
        if id.is_some() && !is_lost || was_admitted {
            break;
        }
    }
    if rng.bool() {
        stage.retry().await;
    }
    if let Some(id) = &id {
        let settle =
            |replica: usize| stage.replicas[replica].settle(id.as_bytes(), Some(actual).into());
        let first = timeout(longest_wait, settle(rng.usize(..2))).await;
        // Envoy would not retry a settle, but other callers may.
        if !matches!(first, Ok(Ok(_))) && rng.bool() {
            settle(rng.usize(..2)).await.ok();
        }
    }
    let lost = stage.recover().await;

    let due = if id.is_some() { actual } else { 0 };
    let used = [stage.used("a"), stage.used("b"), stage.used("permit"), lost];
    assert_eq!(
        used,
        [due, due, 0, 0],
        "seed {seed}, {second_store}, {troubles:?}, {estimate} reserved"
    );
    stage.script.lock().steps
}

#[tokio::test(start_paused = true)]
async fn an_admitted_call_costs_what_it_is_settled_at_and_any_other_nothing() {
    for (seed, second_store) in (0..24).flat_map(|seed| [(seed, "default"), (seed, "other")]) {
        let steps = run_with_trouble(seed, second_store, &[]).await;
        // One store takes a charge, a read and a correction. Two stores take each twice, plus two looks.
        assert_eq!(steps, if second_store == "default" { 3 } else { 8 });
        for (step, trouble) in (0..steps).flat_map(|step| TROUBLES.map(|trouble| (step, trouble))) {
            run_with_trouble(seed, second_store, &[(step, trouble)]).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_holds_when_the_repeats_go_wrong_too() {
    for seed in 0..1_500 {
        let rng = &mut Rng::with_seed(!seed);
        let troubles: Vec<_> =
            (0..rng.usize(2..6)).map(|_| (rng.usize(..14), TROUBLES[rng.usize(..5)])).collect();
        run_with_trouble(seed, ["default", "other"][rng.usize(..2)], &troubles).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_race_is_refunded_though_its_caller_has_gone() {
    let stage = Stage::start(
        "- { key: tight, rate_limit: { algorithm: sliding_log, limit: 1, per: 1h } }\n\
         - { key: shared, rate_limit: { algorithm: sliding_log, limit: 5, per: 1h, store: other } }",
    )
    .await;
    // Steps 0 and 1 are the two looks, so this delays the first charge.
    stage.script.lock().faults.insert(2, Fault::Delay(2 * TICK));
    assert!(timeout(TICK, stage.check(&request("tight shared"))).await.is_err());
    assert_eq!((stage.used("tight"), stage.in_store("shared*5")), (1, 5));
    assert_eq!((stage.recover().await, stage.used("tight"), stage.used("shared")), (0, 0, 5));
}

#[tokio::test(start_paused = true)]
async fn a_distant_store_is_spent_to_the_last_unit_through_a_lease() {
    let limit = "algorithm: fixed_window, limit: 100, per: 1d, lease: 20, on_store_failure: closed";
    let stage = Stage::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}")).await;
    stage.script.lock().usual_fault = Some(Fault::Delay(40 * TICK));
    let mut answers = Vec::new();
    for _ in 0..200 {
        let hurried = Request { deadline: Some(time::now() + 15 * TICK), ..request("k") };
        answers.push(stage.check(&hurried).await.is_some());
        tokio::time::sleep(10 * TICK).await;
    }
    let warm = answers.iter().position(|&allowed| allowed).unwrap();
    assert!(warm < 6 && answers[warm..warm + 80].iter().all(|&allowed| allowed), "{answers:?}");
    assert_eq!(answers.iter().filter(|&&allowed| allowed).count(), 100);
    assert_eq!((stage.recover().await, stage.used("k")), (0, 100));
}
