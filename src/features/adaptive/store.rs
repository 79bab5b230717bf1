//! Applies the adaptive limits that a store has worked out to the checks of a call.

use std::num::NonZeroU32;

use super::algorithm::{Adaptive, Sample};
use crate::{
    algorithm::{Check, Reading},
    policy::BudgetKey,
    store::Item,
};

/// What an item asks of an adaptive limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveCheck {
    pub settings: Adaptive,
    /// How a call went, if the item is the settle that frees its permit.
    pub sample: Option<Sample>,
    /// The last limit that the store reported to this replica, for deciding without the store.
    pub last_limit: Option<u64>,
}

/// The keys of a budget's adaptive limit and of its count of errors. They are stored, so they must not change.
pub fn keys_of(budget: BudgetKey) -> [BudgetKey; 2] {
    [budget.tagged(b"a budget's level"), budget.tagged(b"a level's errors")]
}

/// Attaches a sample to the item, if it is adaptive.
pub fn with_sample(item: Item, sample: Option<Sample>) -> Item {
    let features = item
        .features
        .edited(|checks| checks.adaptive.iter_mut().for_each(|check| check.sample = sample));
    Item { features, ..item }
}

pub fn apply_limits(limits: &[Option<u64>], checks: &mut [Check]) {
    for (limit, check) in limits.iter().zip(checks) {
        check.params.capacity = limit.unwrap_or(check.params.capacity);
    }
}

pub fn show_limits(limits: &[Option<u64>], readings: &mut [Reading]) {
    for (limit, reading) in limits.iter().zip(readings) {
        reading.adapted_limit =
            limit.and_then(|limit| NonZeroU32::new(limit.try_into().unwrap_or(u32::MAX)));
    }
}
