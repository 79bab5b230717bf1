//! How a call went: an outcome for each item, which says who judged it and what was charged where.

use super::{Call, Item, failure::Failure, records::Conflict};
use crate::algorithm::{self, Meter, Reading, Wait};

#[derive(Clone, Debug)]
pub struct Verdict {
    pub allowed: bool,
    /// If there is one, the call is not allowed and its outcomes say nothing.
    pub conflict: Option<Box<Conflict>>,
    /// In the order of the call's items. On the heap even if there is one, since every step of the
    /// chain moves a verdict.
    pub outcomes: Vec<Outcome>,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub reading: Reading,
    pub basis: Basis,
}

/// What an outcome rests on.
#[derive(Clone, Debug)]
pub enum Basis {
    /// The item's store judged it. One outside this process adds the budget as the call left it.
    Store(Option<Meter>),
    /// This replica judged it by what the store had given it: a lease, or a recent denial.
    Copy,
    /// The store gave no verdict.
    Degraded(Box<Degraded>),
}

#[derive(Clone, Debug)]
pub struct Degraded {
    pub failure: Failure,
    /// The limit wants the caller told of the failure.
    pub is_error: bool,
    /// Made in this replica's memory, on its share of the limit.
    pub local_charge: Option<Item>,
    /// On its way to the item's store, or owed to it.
    pub store_charge: Option<Item>,
}

impl Verdict {
    /// A verdict whose outcomes all have one basis.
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

    /// Whether the items that fit are enough for the call to pass, a veto aside.
    pub fn admits(&self, call: &Call) -> bool {
        algorithm::admits(self.with_items(call).map(|(item, own)| (&item.check, &own.reading)))
    }

    /// The earliest that the same call would pass.
    pub fn retry_time(&self, call: &Call) -> Wait {
        algorithm::retry_time(self.with_items(call).map(|(item, own)| (&item.check, &own.reading)))
    }
}

impl Outcome {
    /// Stands in for an item that has not been judged yet.
    pub const PENDING: Self = Self { reading: Reading::FITS, basis: Basis::Copy };

    pub fn meter(&self) -> Option<&Meter> {
        match &self.basis {
            Basis::Store(meter) => meter.as_ref(),
            Basis::Copy | Basis::Degraded(_) => None,
        }
    }

    pub fn degraded(&self) -> Option<&Degraded> {
        match &self.basis {
            Basis::Degraded(degraded) => Some(degraded),
            Basis::Store(_) | Basis::Copy => None,
        }
    }

    /// Each charge made for `item`, with the store that has it and the marked parameters that amend it.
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
