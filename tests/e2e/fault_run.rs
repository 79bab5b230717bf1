//! Two replicas under load while things break at random. `FAULT_SECONDS` and `FAULT_SEED` set the run.
//!
//! A run is a series of rounds. Each has budgets of its own, suffers a few faults, and is then checked
//! and forgotten, so a long run takes no more memory than a short one. The replicas live on.
//!
//! The runs here are on Redis alone. [`billing`] has the one on PostgreSQL, and on both.

mod alerts;
mod billing;
mod history;
mod stage;
mod traffic;

use std::collections::BTreeMap;

use fastrand::Rng;

use self::{
    history::{History, Totals},
    stage::{Fault, Stage},
    traffic::{Call, Purpose, STANDING_BUDGETS},
};
use crate::support::{
    load::{Load, pass_seconds},
    process::{is_strict, now},
};

/// Without waiting for recovery in between, so that faults also fall on a replica that is recovering.
const FAULTS_IN_A_ROUND: usize = 4;

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

#[test]
fn faults_on_a_single_server() {
    run("a single server", Stage::on_single_server());
}

#[test]
fn faults_on_a_cluster() {
    run("a cluster", Stage::on_cluster());
}

fn run(name: &str, mut stage: Stage) {
    let (seconds, seed) = (setting("FAULT_SECONDS", 15), setting("FAULT_SEED", 1));
    let (rng, started) = (&mut Rng::with_seed(seed), now());
    let (mut totals, mut suffered) = (Totals::default(), BTreeMap::<_, u32>::new());
    // Every fault once, in a new order each time.
    while totals.rounds == 0 || started.elapsed().as_secs() < seconds {
        let mut deck = stage.faults();
        rng.shuffle(&mut deck);
        for faults in deck.chunks(FAULTS_IN_A_ROUND) {
            play_round(&mut stage, faults, rng, &mut totals);
            faults.iter().for_each(|&fault| *suffered.entry(fault).or_default() += 1);
        }
    }
    let megabytes = stage.resident_megabytes();
    eprintln!("{name}, seed {seed}, {:.0?}: {suffered:?}", started.elapsed());
    eprintln!("{totals:?}; the larger replica holds {megabytes:.0} MB");
    assert!(totals.denied_from_memory > 0 && totals.settled > 0 && totals.spent_to_the_last > 0);
    assert!(totals.denied_by_pools > 0);
    assert!(!is_strict() || 2 * totals.decided_by_redis > totals.calls, "Redis must decide most");
}

fn play_round(stage: &mut Stage, faults: &[Fault], rng: &mut Rng, totals: &mut Totals) {
    stage.begin_round();
    let load = traffic::start(totals.rounds, stage.addresses());
    await_standing_denials(&load);
    for &fault in faults {
        pass_seconds(rng.f64() * 0.6);
        stage.inflict(fault, &load, rng);
    }
    load.await_answers("Redis decides for both replicas", |calls| {
        let decides = |side| calls.iter().any(|call| call.side == side && !call.degraded);
        decides(0) && decides(1)
    });
    let history = History { faults, calls: load.finish(), stage };
    history.check(totals);
    stage.delete_budgets();
    totals.rounds += 1;
}

/// So that every fault meets budgets which are known to be spent, whatever the seed.
fn await_standing_denials(load: &Load<Call>) {
    load.await_answers("both replicas deny the standing budgets", |calls| {
        let denials = calls.iter().filter(|call| call.is_denied_by_redis());
        let standing = denials.filter(|call| call.purpose == Purpose::Standing);
        let known: BTreeMap<_, _> = standing.map(|call| ((call.side, &call.budget), ())).collect();
        known.len() == 2 * STANDING_BUDGETS.len()
    });
}
