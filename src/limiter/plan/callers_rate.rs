//! What a `limit` that a caller sends with a descriptor does to its rule's first limit.

use crate::{
    algorithm::{Algorithm, MAX_PERIOD, Rate},
    limiter::Descriptor,
    policy::Limit,
};

#[derive(Clone, Copy)]
pub enum CallersRate {
    /// The caller's limit is a separate classic limit that replaces the first, as in envoyproxy/ratelimit.
    Bare(Rate),
    /// The first limit takes the caller's number and period.
    Instead(Rate),
    /// The first limit is unchanged, and the caller's applies as well.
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

/// Makes the limit for [`CallersRate::Beside`], which has the same owners and costs as `first`.
pub fn beside(first: &Limit, rate: Rate) -> Limit {
    let mut limit = first.with_rate(rate.limit, rate.period);
    (limit.name, limit.public_name) = (None, "override".into());
    limit
}
