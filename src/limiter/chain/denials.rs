//! The denial cache: denies a call that the store has just denied, without asking the store again.
//!
//! It keeps copies of the budgets as the denial left them and runs the real algorithms on those, so its
//! figures are the ones that the store would give.

#[cfg(test)]
mod tests;

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use metrics::Counter;
use smallvec::SmallVec;

use super::{commit::Commit, pending_writes::PendingWrites, stores::RefundStamp};
use crate::{
    algorithm::{self, Action, ChargePosition, Check, Meter, Params, Readings},
    background::Maintenance,
    features::{self, FeatureState},
    sharded::{SHARDS, Shard, Sharded},
    store::{Basis, Call, Item, Verdict},
    time::{Clock, Instant, Micros, SECOND},
};

const MAX_ITEMS: usize = 16;
/// The longest that a denial is cached, and so the longest that another replica's refund goes unnoticed.
const FRESH: Micros = SECOND;

pub struct Table {
    denials: Sharded<SameCall, Denial>,
    shard_size: usize,
    clock: Clock,
}

impl Table {
    pub fn new(size: usize, clock: Clock) -> Self {
        Self { denials: Sharded::default(), shard_size: size.div_ceil(SHARDS), clock }
    }

    fn shard(&self, call: &Call) -> &Shard<SameCall, Denial> {
        self.denials.shard(call.items.iter().map(|item| item.key.shard(SHARDS)).sum())
    }
}

/// The cache key: a call, compared without its random permit ids.
struct SameCall(Arc<Call>);

impl Eq for SameCall {}

impl PartialEq for SameCall {
    fn eq(&self, other: &Self) -> bool {
        let identity = |item: &Item| {
            (
                item.budget(),
                Check { params: Params { charge_position: None, ..*item.params() }, ..item.check },
            )
        };
        let (ours, theirs) = (&self.0.items, &other.0.items);
        ours.iter().map(identity).eq(theirs.iter().map(identity))
            && ours.iter().zip(theirs).all(|(a, b)| a.features == b.features)
    }
}

impl Hash for SameCall {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for item in &self.0.items {
            (item.key, item.params().need, item.params().capacity).hash(hasher);
        }
    }
}

struct Denial {
    /// In the order of the call's items.
    budgets: Vec<BudgetCopy>,
    /// The time up to which the copies have been advanced.
    at: Micros,
    features: FeatureState,
    fresh_until: Micros,
    stamp: RefundStamp,
}

struct BudgetCopy {
    meter: Meter,
    /// Where the store put the item's charge.
    charge_position: Option<ChargePosition>,
}

impl Denial {
    fn decide(&self, call: &Call, meters: &mut [Meter]) -> (bool, Readings) {
        if !call.has_features() {
            return algorithm::decide(
                call.items.iter().map(|item| &item.check).zip(0..),
                meters,
                false,
            );
        }
        let budgets: SmallVec<[_; 2]> = (0..meters.len()).collect();
        features::decide(call, &budgets, meters, &mut self.features.clone())
    }
}

pub struct KnownDenials {
    table: Arc<Table>,
    next: Commit,
    pending_writes: Arc<PendingWrites>,
    hits: Counter,
}

impl KnownDenials {
    pub fn new(
        table: Arc<Table>,
        next: Commit,
        pending_writes: Arc<PendingWrites>,
        hits: Counter,
    ) -> Self {
        Self { table, next, pending_writes, hits }
    }

    pub async fn decide(&self, call: &Arc<Call>, deadline: Option<Instant>) -> Verdict {
        // Taken before the store is asked, so that a refund made meanwhile invalidates the cached denial.
        let stamp = self.pending_writes.stores.refund_stamp(call);
        // A repeat of an admitted call must reach its record in the store, even if the budget is spent.
        let may_repeat = |item: &Item| item.record.as_ref().is_some_and(|record| record.may_exist);
        if call.items.iter().any(may_repeat) {
            return self.next.decide(call, deadline).await;
        }
        if let Some(verdict) = self.recall(call, stamp) {
            self.hits.increment(1);
            return verdict;
        }
        let verdict = self.next.decide(call, deadline).await;
        if !verdict.allowed && self.can_cache(call) {
            self.remember(call, &verdict, stamp);
        }
        verdict
    }

    pub fn start_maintenance(&self, maintenance: &mut Maintenance) {
        maintenance.every_second(&self.table, |table| {
            let now = table.clock.now();
            table.denials.retain(|denial| now < denial.fresh_until);
        });
    }

    fn recall(&self, call: &Arc<Call>, stamp: RefundStamp) -> Option<Verdict> {
        self.table.shard(call).edit_if_any(|denials| {
            let (denial, now) = (denials.get_mut(&SameCall(call.clone()))?, self.table.clock.now());
            if denial.stamp != stamp || !(denial.at..denial.fresh_until).contains(&now) {
                return None;
            }
            let later = denial.budgets.iter().map(|copy| copy.meter.later(now - denial.at));
            let mut meters: SmallVec<[_; 2]> = later.collect();
            let used_before: SmallVec<[_; 2]> = meters.iter().map(Meter::used).collect();
            let (allowed, readings) = denial.decide(call, &mut meters);
            // Only the store can begin a block.
            if allowed || readings.iter().any(|reading| reading.started_block) {
                return None;
            }
            for (index, meter) in meters.into_iter().enumerate() {
                let (item, copy) = (&call.items[index], &mut denial.budgets[index]);
                let charged = meter.used() - used_before[index];
                if charged > 0 {
                    let params =
                        item.params().at_position(copy.charge_position).as_extra_charge(charged);
                    self.pending_writes.defer(item.with_params(params));
                }
                copy.meter = meter;
            }
            denial.at = now;
            Some(Verdict::of(allowed, readings, Basis::Cached))
        })
    }

    fn remember(&self, call: &Arc<Call>, verdict: &Verdict, stamp: RefundStamp) {
        let (mut budgets, mut fresh) = (Vec::with_capacity(call.items.len()), FRESH);
        for (item, outcome) in verdict.with_items(call) {
            let Some(meter) = outcome.meter() else { return };
            // A caller who has just settled, on any replica, expects the freed room at once.
            if !outcome.reading.fits
                && (item.handling.estimated || item.params().kind.has_permits())
            {
                return;
            }
            fresh = fresh.min(meter.valid_for(item.params()));
            // A classic key already names one window, and its window end is only this replica's estimate.
            let charge_position =
                outcome.reading.charge_position.filter(|_| item.place.classic_key.is_none());

            // A large budget's report shows that the check did not fit, but not that a block was the reason.
            // So the entry must expire with the block.
            if outcome.reading.blocked_for > 0 {
                fresh = fresh.min(outcome.reading.blocked_for);
            }
            budgets.push(BudgetCopy { meter: meter.clone(), charge_position });
        }
        let now = self.table.clock.now();
        self.table.shard(call).edit(|denials| {
            let features = FeatureState::of_outcomes(&verdict.outcomes);
            let denial = Denial { budgets, features, at: now, fresh_until: now + fresh, stamp };
            denials.insert(SameCall(call.clone()), denial);
            if denials.len() > self.table.shard_size {
                denials.swap_remove_index(fastrand::usize(..self.table.shard_size));
            }
        });
    }

    /// Whether the call can be cached. Each item gets a separate copy of its budget, so a call that is
    /// charged even when denied must not name a budget twice.
    fn can_cache(&self, call: &Call) -> bool {
        let items = &call.items;
        let repeats =
            |index: usize| items[..index].iter().any(|other| other.key == items[index].key);
        self.table.shard_size > 0
            && items.len() <= MAX_ITEMS
            && items.iter().all(|item| item.params().action != Action::Refund)
            && items.iter().all(|item| item.features.is_cacheable())
            && !(call.is_unconditional() && (1..items.len()).any(repeats))
    }
}
