//! Applies pauses to a decided call.

use crate::{
    algorithm::{Reading, Shortage, Wait},
    policy::BudgetKey,
    store::{Call, Item},
    time::Micros,
};

/// Says that an item is subject to its budget's pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PauseCheck {
    /// The item first extends the pause to this time. It is 0 unless the item is a settle's.
    pub until: Micros,
}

/// The key of a budget's pause. It is stored, so it must not change.
pub fn key_of(budget: BudgetKey) -> BudgetKey {
    budget.tagged(b"a budget's pause")
}

/// Whether a pause that ends at `end` denies the item.
pub fn is_barred(item: &Item, end: Micros, now: Micros) -> bool {
    now < end && item.features.pause().is_some_and(|check| check.until == 0)
}

/// Shows the pauses in the readings. The slices have an entry for each item.
pub fn conclude(call: &Call, ends: &[Micros], readings: &mut [Reading], times: &[Micros]) {
    for (at, (item, reading)) in call.items.iter().zip(readings).enumerate() {
        let left = ends[at].saturating_sub(times[at]);
        reading.paused_for = left.try_into().unwrap_or(u32::MAX);
        if is_barred(item, ends[at], times[at]) {
            (reading.shortage, reading.remaining) = (Some(Shortage::Paused), 0);
            reading.retry = reading.retry.max(Wait::For(left));
            reading.reset = reading.reset.max(left);
        }
    }
}
