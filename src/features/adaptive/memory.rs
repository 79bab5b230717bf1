//! The adaptive limits in one shard of the memory store.

use std::mem;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::algorithm::AdaptiveState;
use crate::{algorithm::Meter, policy::BudgetKey, store::Item, time::Micros};

const EVICTION_SAMPLE: usize = 16;

pub struct AdaptiveStates {
    by_budget: IndexMap<BudgetKey, AdaptiveState, RandomState>,
    capacity: usize,
}

impl AdaptiveStates {
    pub fn new(capacity: usize) -> Self {
        Self { by_budget: IndexMap::default(), capacity }
    }

    /// Updates and returns the item's limit, or None if it is not adaptive. `has_adapted` says whether an
    /// earlier item of the call has already counted the budget's expired permits.
    pub fn adapt(&mut self, item: &Item, meter: &Meter, has_adapted: &mut bool) -> Option<u64> {
        let (check, all) = (item.features.adaptive()?, &mut self.by_budget);
        let expired = if mem::replace(has_adapted, true) { 0 } else { meter.expired_permits() };
        let mut state = all.get(&item.key).copied().unwrap_or_default();
        let ceiling = item.params().capacity;
        let limit = state.adapt(&check.settings, ceiling, expired, check.sample, meter.time());
        if state != AdaptiveState::default() {
            if all.len() >= self.capacity && !all.contains_key(&item.key) {
                let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..all.len()));
                let stalest = sample.min_by_key(|&index| all[index].expires_at())?;
                all.swap_remove_index(stalest);
            }
            all.insert(item.key, state);
        }
        Some(limit)
    }

    pub fn reset(&mut self, item: &Item) {
        self.by_budget.swap_remove(&item.key);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.by_budget.retain(|_, state| state.expires_at() > now);
        self.by_budget.shrink_to(4 * self.by_budget.len());
    }

    pub fn len(&self) -> usize {
        self.by_budget.len()
    }
}
