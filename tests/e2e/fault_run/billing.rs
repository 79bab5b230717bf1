//! The run on `closed` limits in PostgreSQL, alone and together with limits in Redis.
//!
//! The callers note what they were told and what they settled at. Whatever has failed meanwhile, the
//! bill must equal their ledger to the unit, and the credit must equal the operator's.

mod audit;
mod callers;
mod credit;
mod plan;
mod stage;
mod wire;

use std::collections::BTreeMap;

use fastrand::Rng;

use self::{
    audit::Ledger,
    callers::{Call, EVENTS, Event},
    credit::{Granted, Operator},
    stage::{FAULTS, Fault, Stage},
};
use super::setting;
use crate::support::{
    load::pass_seconds,
    process::{PATIENCE, now},
};

/// Without waiting for recovery in between.
const FAULTS_IN_A_ROUND: usize = 3;

#[derive(Default)]
struct Run {
    rounds: usize,
    calls: usize,
    faults: BTreeMap<Fault, usize>,
    events: BTreeMap<Event, usize>,
    /// Rounds in which Redis too had to be exact.
    rounds_without_loss: usize,
    ledger: Ledger,
    granted: Granted,
}

#[test]
fn the_bill_equals_the_callers_ledger() {
    let (seconds, seed) = (setting("FAULT_SECONDS", 0), setting("FAULT_SEED", 1));
    let (mut stage, mut run) = (Stage::start(), Run::default());
    let (rng, started) = (&mut Rng::with_seed(seed), now());
    let (mut deck, mut overtime) = (Vec::new(), None);
    while started.elapsed().as_secs() < seconds || run.faults.len() < FAULTS.len() {
        run.play_round(&mut stage, &deal(&mut deck, rng), rng);
    }
    // What the callers meet depends on timing, so the run goes on until they have met everything.
    while let Some(missing) = run.missing() {
        let since = overtime.get_or_insert_with(now);
        assert!(since.elapsed() < 2 * PATIENCE, "the run has had no {missing}");
        run.play_round(&mut stage, &deal(&mut deck, rng), rng);
    }
    let [spent, expired, left] = credit::audit(&run.granted, &stage.replicas[0], &stage.postgres);
    assert!(
        spent > 0 && expired > 0,
        "the run has spent {spent} of credit, and let {expired} expire"
    );
    // With the replicas gone, nothing can arrive late and spoil a round that was right.
    stage.stop_replicas();
    let errors = run.ledger.errors_in(&stage.postgres, None);
    assert!(errors.is_empty(), "after the last round:\n{}", audit::listed(&errors));

    let Run { rounds, calls, faults, events, rounds_without_loss, ledger, .. } = run;
    eprintln!("credit: {spent} spent, {expired} expired and {left} left");
    eprintln!("billing, seed {seed}, {:.0?}: {faults:?}\n{events:?}", started.elapsed());
    eprintln!(
        "{calls} calls, {} units in the bill and in the ledger, {rounds} rounds, \
         {rounds_without_loss} of them exact in Redis too",
        ledger.total()
    );
}

/// Every fault once, in a new order each time.
fn deal(deck: &mut Vec<Fault>, rng: &mut Rng) -> Vec<Fault> {
    if deck.is_empty() {
        deck.extend(FAULTS);
        rng.shuffle(deck);
    }
    deck.split_off(deck.len().saturating_sub(FAULTS_IN_A_ROUND))
}

impl Run {
    fn missing(&self) -> Option<String> {
        let event = EVENTS.iter().find(|event| !self.events.contains_key(event));
        let round = (self.rounds_without_loss == 0).then(|| "round without loss".to_owned());
        event.map(|event| format!("{event:?}")).or(round)
    }

    fn play_round(&mut self, stage: &mut Stage, faults: &[Fault], rng: &mut Rng) {
        let (round, victim) = (self.rounds, rng.usize(..2));
        let operator = Operator::start(round, rng.fork(), stage.admin_addresses());
        let load = callers::start(round, rng.u64(..), stage.addresses(), 1 - victim);
        let await_admissions = || {
            load.await_answers("calls are admitted", |calls| {
                calls.iter().filter(|call| call.cost.is_some()).count() >= 10
            })
        };
        await_admissions();
        for &fault in faults {
            pass_seconds(rng.f64() * 0.6);
            stage.inflict(fault, victim, rng);
            *self.faults.entry(fault).or_default() += 1;
        }
        await_admissions();
        let calls: Vec<Call> = load.finish();
        self.granted.extend(operator.finish());

        let is_redis_exact = !faults.iter().any(|fault| fault.can_lose_redis_charges());
        self.ledger.enter(round, &calls);
        let started = now();
        // The replicas may still be refunding what they charged to calls that were not admitted.
        loop {
            let mut errors = self.ledger.errors_in(&stage.postgres, Some(round));
            errors.extend(audit::errors_in_replicas(
                &stage.replicas,
                round,
                &calls,
                is_redis_exact,
            ));
            if errors.is_empty() {
                break;
            }
            let errors = audit::listed(&errors);
            assert!(started.elapsed() < PATIENCE, "round {round}, {faults:?}:\n{errors}");
            pass_seconds(0.25);
        }

        for event in calls.iter().flat_map(|call| &call.events) {
            *self.events.entry(*event).or_default() += 1;
        }
        self.rounds += 1;
        self.calls += calls.len();
        self.rounds_without_loss += usize::from(is_redis_exact);
    }
}
