//! One limit of a rule.

pub mod rate;
pub mod spec;
pub mod stores;
mod words;

use std::sync::Arc;

use super::budget::scope::BudgetScope;
use crate::{
    algorithm::{Action, Rate},
    features::{LimitFeatures, StoreKinds},
    time::{HOUR, Micros},
};

/// How a limit decides a call when its store does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureAnswer {
    Open,
    Closed,
    /// Decide in memory, on this replica's share of the limit.
    Local,
    Error,
}

impl FailureAnswer {
    pub const NAMES: [(&str, Self); 4] = [
        ("open", Self::Open),
        ("closed", Self::Closed),
        ("local", Self::Local),
        ("error", Self::Error),
    ];
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub name: Option<Arc<str>>,
    /// The name, or one made from the rule's keys, in characters that any header can carry.
    pub public_name: Arc<str>,
    pub rate: Rate,

    /// The most units that a replica may take from the budget in advance.
    pub lease: Option<u64>,
    /// 0 if it has none.
    pub overdraft: u32,
    pub features: LimitFeatures,
    /// The kinds of store that support this limit.
    pub supported_stores: StoreKinds,
    /// Combined with a descriptor's digest, this identifies an operator's override of the limit.
    pub override_tag: u128,
    /// Either `ChargeAdmitted` or `ChargeAlways`.
    pub charge: Action,
    /// A fixed cost that replaces the cost given in the call.
    pub cost: Option<u64>,

    pub shadow: bool,
    pub on_store_failure: Option<FailureAnswer>,
    /// An index into the policy's `stores`, or `None` for the default store.
    pub store: Option<usize>,
    pub scope: BudgetScope,
}

impl Limit {
    /// The name of a limit that a caller has sent.
    pub const CALLERS_NAME: &str = "override";

    pub fn is_classic(&self) -> bool {
        self.rate.algorithm.is_classic()
    }

    /// Whether the limit charges nothing, whatever cost a call gives.
    pub fn is_free(&self) -> bool {
        self.cost == Some(0)
            || self.features.prices.as_ref().is_some_and(|prices| prices.are_all_zero())
    }

    /// Whether its budgets last long enough that someone can act before one is spent.
    pub fn is_quota(&self) -> bool {
        self.rate.period >= HOUR && !self.rate.algorithm.has_permits()
    }

    pub fn is_named(&self, name: &str) -> bool {
        *self.public_name == *name || self.name.as_deref() == Some(name)
    }

    pub fn has_burst(&self) -> bool {
        self.rate.algorithm.has_burst()
    }

    pub fn budget_name(&self) -> Option<&str> {
        self.scope.name.as_deref()
    }

    /// Whether its budget is neither named nor shared `by` some entries.
    pub fn has_plain_budget(&self) -> bool {
        self.scope.name.is_none() && self.scope.by.is_none()
    }

    /// Returns this limit with the rate from a caller's override. A calendar is kept only if the period is
    /// unchanged.
    pub fn with_rate(&self, limit: u64, period: Micros) -> Self {
        if self.rate.algorithm.has_permits() || period == self.rate.period {
            return Self { rate: Rate { limit, ..self.rate }, ..self.clone() };
        }
        let rate = Rate { limit, period, ..self.rate };
        let features = LimitFeatures { calendar: None, ..self.features.clone() };
        Self { rate, features, scope: self.scope.at_rate(&rate, self.shadow), ..self.clone() }
    }

    /// Builds a standalone limit for a caller's override, when no rule matched or the rule's limit is
    /// classic.
    pub fn bare(rate: Rate) -> Self {
        Self {
            name: None,
            public_name: Self::CALLERS_NAME.into(),
            rate,

            lease: None,
            overdraft: 0,
            features: LimitFeatures::default(),
            supported_stores: StoreKinds::ALL,
            override_tag: 0,
            charge: Action::ChargeAlways,
            cost: None,

            shadow: false,
            on_store_failure: None,
            store: None,
            scope: BudgetScope::bare(&rate),
        }
    }
}
