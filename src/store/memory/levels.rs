//! Where the adaptive limits of one shard's budgets stand, up to a fixed number of them.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{
    algorithm::{AdaptiveState, Meter},
    policy::BudgetKey,
    store::Item,
    time::Micros,
};

const EVICTION_SAMPLE: usize = 16;

#[derive(Default)]
pub struct AdaptiveStates(IndexMap<BudgetKey, AdaptiveState, RandomState>);

impl AdaptiveStates {
    /// None unless the item is adaptive. `expired` permits have run out since its budget was last seen.
    pub fn adapt(&mut self, item: &Item, meter: &Meter, expired: u64, room: usize) -> Option<u64> {
        let (adaptive, sample) = (item.adaptive()?, item.pool.as_ref()?.sample);
        let mut state = self.0.get(&item.key).copied().unwrap_or_default();
        let limit = state.adapt(&adaptive, item.params().capacity, expired, sample, meter.moment());
        if state != AdaptiveState::default() {
            if self.0.len() >= room && !self.0.contains_key(&item.key) {
                let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..self.0.len()));
                let stalest = sample.min_by_key(|&index| self.0[index].expires_at())?;
                self.0.swap_remove_index(stalest);
            }
            self.0.insert(item.key, state);
        }
        Some(limit)
    }

    pub fn reset(&mut self, budget: &BudgetKey) {
        self.0.swap_remove(budget);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.0.retain(|_, state| state.expires_at() > now);
        self.0.shrink_to(4 * self.0.len());
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
