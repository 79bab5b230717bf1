//! Checks that the limits in a domain that name the same `budget` have compatible settings.

use foldhash::HashMap;

use crate::{
    algorithm::Rate,
    features::{LimitFeatures, adaptive::SharedLatencies},
    policy::{Origin, Problem, Record},
};

#[derive(Default)]
pub struct NamedBudgets<'r> {
    /// For each name, the store of its first limit and where that limit is written.
    stores: HashMap<&'r str, (Option<usize>, &'r Origin)>,
    latencies: SharedLatencies<'r>,
}

impl<'r> NamedBudgets<'r> {
    pub fn check(
        &mut self,
        limit: &'r Record<'r>,
        rate: &Rate,
        store: Option<usize>,
        features: &LimitFeatures,
    ) -> Result<(), Problem> {
        let Some(budget) = limit.text("budget") else { return Ok(()) };
        // The same name in two stores would silently be two separate budgets.
        let (first, at) = *self.stores.entry(budget).or_insert((store, &limit.origin));
        if first != store {
            return Err(limit.origin.problem(format!(
                "the budget {budget:?} is in another store at {at}: give both the same `store`"
            )));
        }
        self.latencies.check(budget, &limit.origin, rate, features.adaptive)
    }
}
