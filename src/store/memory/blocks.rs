//! The blocks of one shard's budgets, up to a fixed number of them.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{algorithm::Block, policy::BudgetKey, time::Micros};

const EVICTION_SAMPLE: usize = 16;

#[derive(Default)]
pub struct Blocks(IndexMap<BudgetKey, Block, RandomState>);

impl Blocks {
    pub fn get(&self, budget: &BudgetKey) -> Block {
        self.0.get(budget).copied().unwrap_or_default()
    }

    /// True if another that had not lapsed was forgotten to make room.
    pub fn keep(&mut self, budget: BudgetKey, block: Block, room: usize, now: Micros) -> bool {
        let count = self.0.len();
        let mut evicted = None;
        if count >= room && !self.0.contains_key(&budget) {
            let start = fastrand::usize(..count);
            let sample = (start..start + EVICTION_SAMPLE).map(|index| index % count);
            let worth =
                |&index: &usize| (self.0[index].is_in_force(now), self.0[index].expires_at());
            evicted = self.0.swap_remove_index(sample.min_by_key(worth).unwrap_or(start));
        }
        self.0.insert(budget, block);
        evicted.is_some_and(|(_, block)| block.expires_at() > now)
    }

    pub fn lift(&mut self, budget: &BudgetKey) {
        self.0.swap_remove(budget);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.0.retain(|_, block| block.expires_at() > now);
        self.0.shrink_to(4 * self.0.len());
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
