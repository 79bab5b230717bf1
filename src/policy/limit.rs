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
    time::Micros,
};

/// What a limit answers when the store cannot.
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

    /// The most that a replica takes ahead of need.
    pub lease: Option<u64>,
    pub features: LimitFeatures,
    /// The kinds of store that can keep it.
    pub supported_stores: StoreKinds,
    /// With a descriptor's digest, names an operator's override of this limit.
    pub override_tag: u128,
    /// One of the two ways to charge.
    pub charge: Action,
    /// What every call pays, whatever it says.
    pub cost: Option<u64>,

    pub shadow: bool,
    pub on_store_failure: Option<FailureAnswer>,
    /// A position in the policy's `stores`. None for the default.
    pub store: Option<usize>,
    pub scope: BudgetScope,
}

impl Limit {
    pub fn is_classic(&self) -> bool {
        self.rate.algorithm.is_classic()
    }

    /// Whether it charges nothing, whatever a call says.
    pub fn is_free(&self) -> bool {
        self.cost == Some(0)
            || self.features.prices.as_ref().is_some_and(|prices| prices.are_all_zero())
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

    /// This limit with a caller's numbers. A calendar stays if the period is its usual one.
    pub fn with_rate(&self, limit: u64, period: Micros) -> Self {
        if self.rate.algorithm.has_permits() || period == self.rate.period {
            return Self { rate: Rate { limit, ..self.rate }, ..self.clone() };
        }
        let rate = Rate { limit, period, ..self.rate };
        let features = LimitFeatures { calendar: None, ..self.features.clone() };
        Self { rate, features, scope: self.scope.at_rate(&rate, self.shadow), ..self.clone() }
    }

    /// What a caller's override becomes when there is no algorithm to give it to.
    pub fn bare(rate: Rate) -> Self {
        Self {
            name: None,
            public_name: "override".into(),
            rate,

            lease: None,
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
