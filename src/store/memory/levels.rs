//! Where the adaptive limits of one shard's budgets stand, up to a fixed number of them.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{
    algorithm::{Level, Meter},
    policy::BudgetKey,
    store::Item,
    time::Micros,
};

const EVICTION_SAMPLE: usize = 16;

#[derive(Default)]
pub struct Levels(IndexMap<BudgetKey, Level, RandomState>);

impl Levels {
    /// None unless the item is adaptive. `lapsed` permits have run out since its budget was last seen.
    pub fn adapt(&mut self, item: &Item, meter: &Meter, lapsed: u64, room: usize) -> Option<u64> {
        let (adaptive, sample) = (item.adaptive()?, item.pool.as_ref()?.sample);
        let mut level = self.0.get(&item.key).copied().unwrap_or_default();
        let limit = level.adapt(&adaptive, item.terms().capacity, lapsed, sample, meter.moment());
        if level != Level::default() {
            if self.0.len() >= room && !self.0.contains_key(&item.key) {
                let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..self.0.len()));
                let stalest = sample.min_by_key(|&index| self.0[index].lapses_at())?;
                self.0.swap_remove_index(stalest);
            }
            self.0.insert(item.key, level);
        }
        Some(limit)
    }

    pub fn forget(&mut self, budget: &BudgetKey) {
        self.0.swap_remove(budget);
    }

    pub fn sweep(&mut self, now: Micros) {
        self.0.retain(|_, level| level.lapses_at() > now);
        self.0.shrink_to(4 * self.0.len());
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
