//! What must hold of a round's calls, and of what Redis has afterwards.

use std::collections::HashMap;

use super::{
    alerts::{self, Claim},
    stage::{Fault, Stage},
    traffic::{BUDGET, Call, ESTIMATE, Purpose, TALLY},
};
use crate::support::{
    load::pass_seconds,
    process::{PATIENCE, eventually, now},
};

const READS_AT_ONCE: usize = 100;
const DEGRADED_ALERTS: [&str; 4] = [
    "PenstockStoreDown",
    "PenstockStoreFull",
    "PenstockDegradedAnswers",
    "PenstockStoreMissedCalls",
];

#[derive(Debug, Default)]
pub struct Totals {
    pub rounds: usize,
    pub calls: usize,
    pub decided_by_redis: usize,
    /// `closed` budgets that admitted exactly their limit.
    pub spent_to_the_last: usize,
    /// Calls denied without Redis, on an `open` budget that their replica knew to be spent.
    pub denied_from_memory: usize,
    pub denied_by_pools: usize,
    /// Reservations whose budget ended up charged exactly what they were settled at.
    pub settled: usize,
    /// Those that Redis may have forgotten in a restore.
    settled_and_restored: usize,
    alert_conditions_checked: usize,
}

pub struct History<'a> {
    pub faults: &'a [Fault],
    pub calls: Vec<Call>,
    pub stage: &'a Stage,
}

impl History<'_> {
    pub fn check(&self, totals: &mut Totals) {
        let mut by_budget = HashMap::<_, Vec<_>>::new();
        self.calls.iter().for_each(|call| by_budget.entry(&call.budget).or_default().push(call));
        for calls in by_budget.values() {
            match calls[0].purpose {
                Purpose::Closed | Purpose::Leased | Purpose::Pooled => {
                    self.check_closed(calls, totals)
                }
                Purpose::Standing | Purpose::Open => self.check_spent_stays_spent(calls, totals),
                Purpose::Metered => {}
            }
        }
        self.check_tallies();
        self.check_settles(totals);
        self.check_alerts(totals);
        totals.calls += self.calls.len();
        totals.decided_by_redis += self.calls.iter().filter(|call| !call.degraded).count();
    }

    /// Whether Redis may have forgotten what a call did. A degraded call's charge, a lease's and a
    /// settle that failed can land at any time after the answer.
    fn may_be_forgotten(&self, call: &Call) -> bool {
        let lands_later = call.degraded
            || call.purpose == Purpose::Leased
            || call.settle.as_ref().is_some_and(|settle| settle.has_failed);
        self.stage
            .loss
            .is_some_and(|loss| call.began < loss.until && (lands_later || call.ended > loss.from))
    }

    fn check_closed(&self, calls: &[&Call], totals: &mut Totals) {
        // A settle frees its permit.
        let admitted = calls.iter().filter(|call| call.allowed && call.settle.is_none()).count();
        let forgotten = calls.iter().filter(|call| self.may_be_forgotten(call)).count();
        // One call can bring about a lease of several units.
        let excused = forgotten * if calls[0].purpose == Purpose::Leased { BUDGET } else { 1 };
        assert!(admitted <= BUDGET + excused, "{:?}: admitted {admitted}: {calls:#?}", self.faults);
        totals.spent_to_the_last += usize::from(admitted == BUDGET);
        let is_pooled = calls[0].purpose == Purpose::Pooled;
        totals.denied_by_pools +=
            calls.iter().filter(|call| is_pooled && call.is_denied_by_redis()).count();
    }

    fn check_spent_stays_spent(&self, calls: &[&Call], totals: &mut Totals) {
        let denials = || calls.iter().filter(|call| call.is_denied_by_redis());
        let Some(spent_at) = denials().map(|call| call.ended).min() else { return };
        // Redis may have charged a call that was denied without it. Refunding that makes room.
        if calls.iter().any(|call| call.degraded && !call.allowed && call.began < spent_at) {
            return;
        }
        let first_used = calls.iter().map(|call| call.began).min().unwrap();
        for call in calls {
            let still_binds = |denial: &&&Call| {
                let is_undone = self.stage.loss.is_some_and(|loss| {
                    first_used < loss.until && denial.ended > loss.from && call.ended > loss.until
                });
                denial.replica == call.replica
                    && denial.ended < call.began
                    && call.ended < denial.began + denial.retry_after
                    && !is_undone
            };
            if let Some(denial) = denials().find(still_binds) {
                assert!(!call.allowed, "{:?}: admitted {call:#?} after {denial:#?}", self.faults);
                totals.denied_from_memory += usize::from(call.degraded);
            }
        }
    }

    fn check_tallies(&self) {
        let calls: Vec<_> = self.calls.iter().filter(|call| call.tally.is_some()).collect();
        let tallies: Vec<_> = calls.iter().filter_map(|call| call.tally.as_deref()).collect();
        for (call, charges) in calls.iter().zip(self.read_used(&tallies)) {
            let least = u64::from(!call.degraded && !self.may_be_forgotten(call));
            assert!((least..=1).contains(&charges), "{:?}: {charges} for {call:#?}", self.faults);
        }
    }

    /// A settle that failed counts too, since its replica repeats it.
    fn check_settles(&self, totals: &mut Totals) {
        let is_metered = |call: &&Call| call.purpose == Purpose::Metered && call.settle.is_some();
        let calls: Vec<_> = self.calls.iter().filter(is_metered).collect();
        let budgets: Vec<_> = calls.iter().map(|call| &*call.budget).collect();
        let started = now();
        loop {
            let used = calls.iter().zip(self.read_used(&budgets));
            let wrong: Vec<_> = used.filter(|&(call, used)| !self.is_right(call, used)).collect();
            if wrong.is_empty() {
                break;
            }
            assert!(started.elapsed() < PATIENCE, "{:?}: wrongly charged: {wrong:#?}", self.faults);
            pass_seconds(0.1);
        }
        let restored = calls.iter().filter(|call| self.may_be_forgotten(call)).count();
        totals.settled += calls.len() - restored;
        totals.settled_and_restored += restored;
    }

    /// A restore takes a budget and its record back together: to before the check, or before the settle.
    fn is_right(&self, call: &Call, used: u64) -> bool {
        used == call.settle.as_ref().unwrap().cost
            || self.may_be_forgotten(call) && [0, ESTIMATE].contains(&used)
    }

    /// Reads through both replicas, since a read first sends its replica's pending writes.
    fn read_used(&self, budgets: &[&str]) -> Vec<u64> {
        let read = |budgets: &[&str]| {
            let reads = budgets.join("*0 ") + "*0";
            let [_, left] = self.stage.replicas.each_ref().map(|replica| {
                let answer = || Some(replica.check(&reads)).filter(|answer| !answer.degraded);
                eventually("Redis answers a read", answer).remaining
            });
            left.into_iter().map(|left| TALLY - left)
        };
        budgets.chunks(READS_AT_ONCE).flat_map(read).collect()
    }

    fn check_alerts(&self, totals: &mut Totals) {
        let (scrapes, mut claims) = (self.stage.scrapes(), Vec::new());
        for own in &scrapes {
            if self.calls.iter().any(|call| call.degraded && call.replica == own.replica) {
                claims
                    .push(Claim { replicas: std::slice::from_ref(own), alerts: &DEGRADED_ALERTS });
            }
        }
        if self.stage.loss.is_some() {
            claims.push(Claim { replicas: &scrapes, alerts: &["PenstockStoreLostData"] });
        } else if !self.stage.faults().contains(&Fault::Restore) {
            let losses = scrapes.iter().map(|one| one.increase("penstock_store_losses_total"));
            assert_eq!(losses.sum::<u64>(), 0, "{:?}: a false alarm", self.faults);
        }
        alerts::assert_held(&claims);
        totals.alert_conditions_checked += claims.len();
    }
}
