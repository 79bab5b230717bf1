//! The result of a call: an outcome for each item, which says who decided it and what was charged where.

use super::{Call, Item, failure::Failure, records::Conflict};
use crate::algorithm::{self, Meter, Reading, Wait};

#[derive(Clone, Debug)]
pub struct Verdict {
    pub allowed: bool,
    /// If there is a conflict, the call is not allowed and its outcomes are meaningless.
    pub conflict: Option<Box<Conflict>>,
    /// In the order of the call's items. This is a `Vec` even for a single item, to keep the verdict small:
    /// every step of the limiter's chain moves it.
    pub outcomes: Vec<Outcome>,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub reading: Reading,
    pub basis: Basis,
}

/// Who decided an outcome, and from what.
#[derive(Clone, Debug)]
pub enum Basis {
    /// The item's store decided it. A remote store also returns the budget's state after the call.
    Store(Option<Meter>),
    /// This replica decided it from something that the store gave it earlier: a lease, or a recent denial.
    Cached,
    /// The store gave no verdict.
    Degraded(Box<Degraded>),
}

#[derive(Clone, Debug)]
pub struct Degraded {
    pub failure: Failure,
    /// The limit's `on_store_failure` says to report the failure to the caller.
    pub is_error: bool,
    /// The charge made in this replica's memory, against its share of the limit.
    pub local_charge: Option<Item>,
    /// The charge for the item's store, which is in flight or is a pending write.
    pub store_charge: Option<Item>,
}

impl Verdict {
    /// Makes a verdict whose outcomes all have the same basis.
    pub fn of(allowed: bool, readings: impl IntoIterator<Item = Reading>, basis: Basis) -> Self {
        let outcome = |reading| Outcome { reading, basis: basis.clone() };
        Self { allowed, conflict: None, outcomes: readings.into_iter().map(outcome).collect() }
    }

    pub fn of_conflict(call: &Call, conflict: Conflict) -> Self {
        let outcomes = vec![Outcome::PENDING; call.items.len()];
        Self { allowed: false, conflict: Some(conflict.into()), outcomes }
    }

    pub fn with_items<'a>(
        &'a self,
        call: &'a Call,
    ) -> impl Iterator<Item = (&'a Item, &'a Outcome)> + Clone {
        call.items.iter().zip(&self.outcomes)
    }

    /// Whether enough items fit for the call to pass, ignoring [`Call::vetoed`].
    pub fn admits(&self, call: &Call) -> bool {
        algorithm::admits(
            self.with_items(call).map(|(item, outcome)| (&item.check, &outcome.reading)),
        )
    }

    /// How long until the same call would pass.
    pub fn retry_time(&self, call: &Call) -> Wait {
        algorithm::retry_time(
            self.with_items(call).map(|(item, outcome)| (&item.check, &outcome.reading)),
        )
    }
}

impl Outcome {
    /// A placeholder for the outcome of an item that has not been decided yet.
    pub const PENDING: Self = Self { reading: Reading::FITS, basis: Basis::Cached };

    pub fn meter(&self) -> Option<&Meter> {
        match &self.basis {
            Basis::Store(meter) => meter.as_ref(),
            Basis::Cached | Basis::Degraded(_) => None,
        }
    }

    pub fn degraded(&self) -> Option<&Degraded> {
        match &self.basis {
            Basis::Degraded(degraded) => Some(degraded),
            Basis::Store(_) | Basis::Cached => None,
        }
    }

    /// Returns each charge made for `item`, as an item with the store and position needed to correct it.
    pub fn charges(&self, item: &Item) -> impl Iterator<Item = Item> + use<> {
        let charges = match self.degraded() {
            Some(degraded) => [degraded.store_charge.clone(), degraded.local_charge.clone()],
            None if self.reading.charged && item.params().cost > 0 => [
                Some(item.with_params(item.params().at_position(self.reading.charge_position))),
                None,
            ],
            None => [None, None],
        };
        charges.into_iter().flatten()
    }
}
