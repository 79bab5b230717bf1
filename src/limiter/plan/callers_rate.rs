//! What a `limit` that a caller sends with a descriptor does to its rule's first limit.

use crate::{
    algorithm::{Algorithm, MAX_PERIOD, Rate},
    limiter::Descriptor,
    policy::Limit,
};

#[derive(Clone, Copy)]
pub enum CallersRate {
    /// A classic limit of its own takes that limit's place, as in envoyproxy/ratelimit.
    Bare(Rate),
    /// It gives that limit new numbers.
    Instead(Rate),
    /// That limit keeps its windows and its number, and the caller's applies as well.
    Beside(Rate),
}

impl CallersRate {
    /// `is_reported` says that the usage report lists the limit's budgets.
    pub fn on(first: &Limit, rate: Rate, is_reported: bool) -> Self {
        let keeps_windows = is_reported || first.features.calendar.is_some();
        match keeps_windows {
            true if rate.period != first.rate.period => Self::Beside(rate),
            false if first.is_classic() => Self::Bare(rate),
            _ => Self::Instead(rate),
        }
    }
}

pub fn valid(descriptor: &Descriptor) -> Option<Rate> {
    let rate = descriptor.rate.filter(|rate| (1..=MAX_PERIOD).contains(&rate.period))?;
    let rate = Rate { algorithm: Algorithm::Classic, limit: rate.limit, period: rate.period };
    (!descriptor.is_instruction()).then_some(rate)
}

/// The caller's own limit, which counts the same owners and costs as the one that it stands beside.
pub fn beside(first: &Limit, rate: Rate) -> Limit {
    let mut own = first.with_rate(rate.limit, rate.period);
    (own.name, own.public_name) = (None, "override".into());
    own
}
