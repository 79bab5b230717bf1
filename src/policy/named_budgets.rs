//! What the limits of a domain that name the same `budget` must agree on.

use foldhash::HashMap;

use super::{Origin, PoolRules, Problem, node::Record};
use crate::{algorithm::Rate, time::Micros};

/// For each name, what its first limit says and where that stands.
#[derive(Default)]
pub struct NamedBudgets<'r> {
    stores: HashMap<&'r str, (Option<usize>, &'r Origin)>,
    /// Of the limits on concurrency.
    latencies: HashMap<&'r str, (Option<Micros>, &'r Origin)>,
}

impl<'r> NamedBudgets<'r> {
    pub fn check(
        &mut self,
        limit: &'r Record<'r>,
        rate: &Rate,
        store: Option<usize>,
        pool: Option<&PoolRules>,
    ) -> Result<(), Problem> {
        let Some(budget) = limit.text("budget") else { return Ok(()) };
        // One budget in two stores would be two budgets, with nothing to show it.
        let (first, at) = *self.stores.entry(budget).or_insert((store, &limit.origin));
        if first != store {
            return Err(limit.origin.problem(format!(
                "the budget {budget:?} is in another store at {at}: give both the same `store`"
            )));
        }
        if !rate.algorithm.kind().has_permits() {
            return Ok(());
        }
        // A fixed limit beside one that falls would end up with the higher priority.
        let latency = pool.and_then(|pool| pool.adaptive).map(|adaptive| adaptive.latency);
        let (first, at) = *self.latencies.entry(budget).or_insert((latency, &limit.origin));
        if first != latency {
            return Err(limit.origin.problem(format!(
                "the budget {budget:?} adapts otherwise at {at}: give both `adaptive` with the same `latency`"
            )));
        }
        Ok(())
    }
}
