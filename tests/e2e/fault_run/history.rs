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
    /// Settles that said true.
    pub settled: usize,
    /// Those among them that Redis may have forgotten in a restore.
    settled_and_restored: usize,
    /// Those of a degraded call, whose debt a replica gave up and counted.
    settled_and_given_up: usize,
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
        let given_up = self.check_settles(totals);
        self.check_alerts(given_up, totals);
        totals.calls += self.calls.len();
        totals.decided_by_redis += self.calls.iter().filter(|call| !call.degraded).count();
    }

    /// Whether Redis may have forgotten what a call did. A degraded call's charge and a lease's can
    /// land at any time after the answer.
    fn may_be_forgotten(&self, call: &Call) -> bool {
        let lands_later = call.degraded || call.purpose == Purpose::Leased;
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
        // Redis may have charged a call that was denied without it. Giving that back makes room.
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

    /// Gives how many settles said true and were not charged, with no restore to blame.
    fn check_settles(&self, totals: &mut Totals) -> usize {
        let is_metered = |call: &&Call| call.purpose == Purpose::Metered && call.settle.is_some();
        let calls: Vec<_> = self.calls.iter().filter(is_metered).collect();
        let budgets: Vec<_> = calls.iter().map(|call| &*call.budget).collect();
        let started = now();
        // A debt may still be on its way.
        let given_up = loop {
            let used = calls.iter().zip(self.read_used(&budgets));
            let short: Vec<_> = used.filter(|&(call, used)| self.is_short(call, used)).collect();
            let scrapes = self.stage.scrapes();
            let counted = scrapes.iter().map(|one| one.increase("penstock_lost_charges_total"));
            if short.len() as u64 <= counted.sum::<u64>() + self.stage.lost_in_stopping {
                break short.len();
            }
            assert!(started.elapsed() < PATIENCE, "{:?}: not charged: {short:#?}", self.faults);
            pass_seconds(0.1);
        };
        for call in calls.iter().filter(|call| call.settle.as_ref().unwrap().said_true) {
            totals.settled += 1;
            totals.settled_and_restored += usize::from(self.may_be_forgotten(call));
        }
        totals.settled_and_given_up += given_up;
        given_up
    }

    /// Fails unless what is charged is right, or could be made so by a debt.
    fn is_short(&self, call: &Call, used: u64) -> bool {
        let settle = call.settle.as_ref().unwrap();
        let fault = || format!("{:?}: {used} is charged for {call:#?}", self.faults);
        // An estimate whose reply was lost is charged anew, and a refund may have overtaken it.
        let most = settle.cost.max(ESTIMATE) + if call.degraded { ESTIMATE } else { 0 };
        assert!(used <= most, "{}", fault());
        if !settle.said_true || self.may_be_forgotten(call) {
            return false;
        }
        assert!(call.degraded || used == settle.cost, "{}", fault());
        used < settle.cost
    }

    /// Through both replicas, since a read first pays what its replica owes.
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

    fn check_alerts(&self, given_up: usize, totals: &mut Totals) {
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
        if given_up as u64 > self.stage.lost_in_stopping {
            claims.push(Claim { replicas: &scrapes, alerts: &["PenstockLosingCharges"] });
        }
        alerts::assert_held(&claims);
        totals.alert_conditions_checked += claims.len();
    }
}
