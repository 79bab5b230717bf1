//! Units that this replica has taken from shared budgets ahead of need, to spend with no round trip.
//!
//! A unit is charged in Redis before it is spent here, so the mesh never spends more than it took.
//! A check that its lease cannot cover goes to Redis like any other.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Applied, Limiter};
use crate::{
    algorithm::{Action, Check, Kind, Mark, Reading, Terms},
    policy::BudgetKey,
    store::{Call, Failure, Verdict},
    time::{Instant, Micros, SECOND},
};

const SHARDS: usize = 16;
const LEASES_PER_SHARD: usize = 1024;
/// A lease that goes unused for this long is given back.
const IDLE: Micros = SECOND;

#[derive(Default)]
pub struct Leases([Mutex<HashMap<BudgetKey, Lease>>; SHARDS]);

struct Lease {
    /// What it was taken under. A call on other numbers does not use it.
    terms: Terms,
    units: u64,
    mark: Option<Mark>,
    /// A window's lease ends with the window.
    ends: Micros,
    /// The shared budget, as last seen.
    left_in_store: u64,
    full_at: Micros,
    used_at: Micros,
    topping_up: bool,
}

impl Lease {
    fn is_for(&self, terms: &Terms) -> bool {
        (self.terms.rate, self.terms.capacity) == (terms.rate, terms.capacity)
    }

    /// The next block, if it is time for one. Blocks shrink so that others find some left.
    fn next_block(&mut self, size: u64, replicas: u64, now: Micros) -> Option<u64> {
        if now >= self.ends {
            self.units = 0;
        }
        let block = size.saturating_sub(self.units).min(self.left_in_store / (2 * replicas));
        let due = !self.topping_up && block > 0 && self.units <= block;
        self.topping_up |= due;
        due.then_some(block)
    }
}

impl Leases {
    fn shard(&self, key: &BudgetKey) -> &Mutex<HashMap<BudgetKey, Lease>> {
        &self.0[usize::from(key.digest[3]) % SHARDS]
    }

    pub fn forget(&self, key: &BudgetKey) {
        self.shard(key).lock().remove(key);
    }

    pub fn units(&self) -> u64 {
        self.0.iter().map(|shard| shard.lock().values().map(|lease| lease.units).sum::<u64>()).sum()
    }
}

/// The size of the lease that a check may draw on.
fn lease_size(applied: &Applied, check: &Check) -> Option<u64> {
    let Terms { action, shadow, cost, need, .. } = check.terms;
    let is_plain =
        action == Action::ChargeAdmitted && !shadow && check.quota.is_none() && need == cost;
    applied.limit.lease.filter(|_| is_plain)
}

impl Limiter {
    pub(super) async fn consult_with_leases(
        self: &Arc<Self>,
        call: &Call,
        limits: &mut [Applied<'_>],
        deadline: Option<Instant>,
    ) -> (Verdict, Result<(), Failure>) {
        let sizes: SmallVec<[_; 2]> =
            limits.iter().zip(&call.checks).map(|(one, check)| lease_size(one, check)).collect();
        let spend =
            |index: usize| self.spend(call.keys[index], &call.checks[index].terms, sizes[index]?);
        let covered: SmallVec<[_; 2]> = (0..sizes.len()).map(spend).collect();
        if let Some(readings) = covered.iter().copied().collect() {
            return (Verdict { allowed: true, readings, meters: Vec::new() }, Ok(()));
        }

        let others: Vec<_> = (0..sizes.len()).filter(|&index| covered[index].is_none()).collect();
        for &index in others.iter().filter(|&&index| limits[index].limit.lease.is_some()) {
            self.surrender(&call.keys[index], &call.checks[index].terms);
        }
        let mut rest = call.part(others.iter().map(|&index| (index, call.checks[index].terms)));
        rest.checks = others.iter().map(|&index| call.checks[index]).collect();
        let their_limits = limits.iter_mut().zip(&covered).filter(|(_, own)| own.is_none());
        let their_limits = their_limits.map(|(one, _)| one).collect::<Vec<_>>().into_iter();
        let (mut verdict, result) =
            Box::pin(self.consult(&Arc::new(rest), their_limits, deadline)).await;

        let mut answers = std::mem::take(&mut verdict.readings).into_iter();
        for (index, own) in covered.into_iter().enumerate() {
            let (key, terms) = (call.keys[index], &call.checks[index].terms);
            let reading = match own {
                Some(reading) if verdict.allowed => reading,
                Some(reading) => self.unspend(&key, terms.cost, reading),
                None => answers.next().unwrap_or(Reading::FITS),
            };
            if let Some(size) =
                sizes[index].filter(|_| own.is_none() && reading.charged && !limits[index].degraded)
            {
                self.begin_lease(key, terms, size, &reading);
            }
            verdict.readings.push(reading);
        }
        (verdict, result)
    }

    fn spend(self: &Arc<Self>, key: BudgetKey, terms: &Terms, size: u64) -> Option<Reading> {
        let (mut leases, now) = (self.shared.leases.shard(&key).lock(), self.shared.clock.now());
        let lease = leases.get_mut(&key).filter(|lease| lease.is_for(terms) && now < lease.ends)?;
        (lease.units, lease.used_at) = (lease.units.checked_sub(terms.cost)?, now);
        let (remaining, reset) =
            (lease.left_in_store + lease.units, lease.full_at.saturating_sub(now));
        let used = terms.capacity.saturating_sub(remaining);
        let reading =
            Reading { charged: true, used, remaining, reset, mark: lease.mark, ..Reading::FITS };
        self.top_up(key, lease, terms, size, now);
        Some(reading)
    }

    /// Gives back what is too little for a check, ahead of it in the queue, so that Redis judges it
    /// by all that this replica has not spent.
    fn surrender(&self, key: &BudgetKey, terms: &Terms) {
        let mut leases = self.shared.leases.shard(key).lock();
        let Some(lease) = leases.get_mut(key) else { return };
        if lease.units > 0 {
            let unspent =
                lease.terms.marked(lease.mark).giving_back(std::mem::take(&mut lease.units));
            drop(self.store.decide(&Call::single(*key, unspent), None));
            self.shared.denials.void(key);
        }
        if !lease.is_for(terms) && !lease.topping_up {
            leases.remove(key);
        }
    }

    /// Another limit has denied the call.
    fn unspend(&self, key: &BudgetKey, cost: u64, reading: Reading) -> Reading {
        let mut leases = self.shared.leases.shard(key).lock();
        if let Some(lease) = leases.get_mut(key).filter(|lease| lease.mark == reading.mark) {
            lease.units += cost;
        }
        Reading { charged: false, remaining: reading.remaining + cost, ..reading }
    }

    /// After Redis has admitted a check, which shows what the budget has left.
    fn begin_lease(self: &Arc<Self>, key: BudgetKey, terms: &Terms, size: u64, seen: &Reading) {
        let (mut leases, now) = (self.shared.leases.shard(&key).lock(), self.shared.clock.now());
        if leases.len() >= LEASES_PER_SHARD && !leases.contains_key(&key) {
            return;
        }
        let empty = Lease {
            terms: *terms,
            units: 0,
            mark: None,
            ends: 0,
            left_in_store: 0,
            full_at: 0,
            used_at: now,
            topping_up: false,
        };
        let lease = leases.entry(key).or_insert(empty);
        if lease.is_for(terms) {
            (lease.left_in_store, lease.used_at) = (seen.remaining, now);
            self.top_up(key, lease, terms, size, now);
        }
    }

    fn top_up(
        self: &Arc<Self>,
        key: BudgetKey,
        lease: &mut Lease,
        terms: &Terms,
        size: u64,
        asked_at: Micros,
    ) {
        let Some(block) = lease.next_block(size, self.shared.replicas.load(Relaxed), asked_at)
        else {
            return;
        };
        let answer = self
            .store
            .decide(&Call::single(key, Terms { need: block, cost: block, ..*terms }), None);
        let (shared, is_window) = (self.shared.clone(), terms.kind == Kind::FixedWindow);
        self.background.spawn(async move {
            let reading = answer.await.map(|verdict| verdict.readings[0]);
            let mut leases = shared.leases.shard(&key).lock();
            let Some(lease) = leases.get_mut(&key) else { return };
            (lease.topping_up, lease.left_in_store) =
                (false, reading.map_or(0, |reading| reading.remaining));
            if let Ok(Reading { charged: true, mark, reset, .. }) = reading {
                lease.units = block + if mark == lease.mark { lease.units } else { 0 };
                // Counted from the asking, so that it ends no later than the window does.
                (lease.mark, lease.full_at) = (mark, asked_at + reset);
                lease.ends = if is_window { lease.full_at } else { Micros::MAX };
            }
        });
    }

    /// Gives back what is unspent of the idle leases, or of all.
    pub async fn return_leases(&self, all: bool) {
        let now = self.shared.clock.now();
        for shard in &self.shared.leases.0 {
            let is_due = |_: &_, lease: &mut Lease| {
                all || (!lease.topping_up && lease.used_at + IDLE <= now)
            };
            let unspent: Vec<_> =
                shard.lock().extract_if(is_due).filter(|(_, lease)| lease.units > 0).collect();
            let give_back = |(key, lease): &(BudgetKey, Lease)| {
                self.store.decide(
                    &Call::single(*key, lease.terms.marked(lease.mark).giving_back(lease.units)),
                    None,
                )
            };
            join_all(unspent.iter().map(give_back)).await;
            unspent.iter().for_each(|(key, _)| self.shared.denials.void(key));
        }
    }
}
