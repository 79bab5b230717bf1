//! A bounded table of one feature's states in a shard of the memory store.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{policy::BudgetKey, time::Micros};

const EVICTION_SAMPLE: usize = 16;

/// A state that means the same as its default once it has expired.
pub trait Expiring: Default + PartialEq {
    fn expires_at(&self) -> Micros;
}

pub struct Table<T> {
    by_budget: IndexMap<BudgetKey, T, RandomState>,
    capacity: usize,
}

impl<T: Expiring> Table<T> {
    pub fn new(capacity: usize) -> Self {
        Self { by_budget: IndexMap::default(), capacity }
    }

    /// Edits a budget's state. A new one is kept only if the edit changes it. In a full table, it then
    /// displaces one that is soon to expire.
    pub fn edit<R>(&mut self, budget: BudgetKey, edit: impl FnOnce(&mut T) -> R) -> R {
        let all = &mut self.by_budget;
        if let Some(state) = all.get_mut(&budget) {
            return edit(state);
        }
        let mut state = T::default();
        let result = edit(&mut state);
        if state != T::default() {
            if all.len() >= self.capacity.max(1) {
                let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..all.len()));
                let soonest = sample.min_by_key(|&index| all[index].expires_at());
                all.swap_remove_index(soonest.unwrap_or(0));
            }
            all.insert(budget, state);
        }
        result
    }

    pub fn remove(&mut self, budget: BudgetKey) {
        self.by_budget.swap_remove(&budget);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.by_budget.retain(|_, state| state.expires_at() > now);
        self.by_budget.shrink_to(4 * self.by_budget.len());
    }

    pub fn len(&self) -> usize {
        self.by_budget.len()
    }
}
