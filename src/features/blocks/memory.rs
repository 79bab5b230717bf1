//! The blocks in one shard of the memory store.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::algorithm::Block;
use crate::{policy::BudgetKey, store::Item, time::Micros};

const EVICTION_SAMPLE: usize = 16;

pub struct Blocks {
    by_budget: IndexMap<BudgetKey, Block, RandomState>,
    capacity: usize,
}

impl Blocks {
    pub fn new(capacity: usize) -> Self {
        Self { by_budget: IndexMap::default(), capacity }
    }

    /// Returns the item's block, or an empty one if it has none.
    pub fn get(&self, item: &Item) -> Block {
        item.features
            .block()
            .and_then(|_| self.by_budget.get(&item.key).copied())
            .unwrap_or_default()
    }

    /// Returns true if an unexpired block was evicted to make room.
    pub fn insert(&mut self, budget: BudgetKey, block: Block, now: Micros) -> bool {
        let (all, mut evicted) = (&mut self.by_budget, None);
        if all.len() >= self.capacity && !all.contains_key(&budget) {
            let start = fastrand::usize(..all.len());
            let sample = (start..start + EVICTION_SAMPLE).map(|index| index % all.len());
            let worth = |&index: &usize| (all[index].is_in_force(now), all[index].expires_at());
            evicted = all.swap_remove_index(sample.min_by_key(worth).unwrap_or(start));
        }
        all.insert(budget, block);
        evicted.is_some_and(|(_, block)| block.expires_at() > now)
    }

    pub fn reset(&mut self, item: &Item) {
        if item.features.block().is_some() {
            self.by_budget.swap_remove(&item.key);
        }
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.by_budget.retain(|_, block| block.expires_at() > now);
        self.by_budget.shrink_to(4 * self.by_budget.len());
    }

    pub fn len(&self) -> usize {
        self.by_budget.len()
    }
}
