//! Decides one call against all its limits: all or nothing.

use std::num::NonZeroU16;

use smallvec::SmallVec;

use super::{Action, Meter, Terms};
use crate::time::Micros;

/// One limit's part in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub terms: Terms,
    /// Marks the checks of one `quota_mode` descriptor, which stand together in the call. Such
    /// descriptors deny a call only if all of them do.
    pub quota: Option<NonZeroU16>,
    /// Its budget's charges are estimates, which any replica may lower at any moment.
    pub estimated: bool,
}

impl From<Terms> for Check {
    fn from(terms: Terms) -> Self {
        Self { terms, quota: None, estimated: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    For(Micros),
    /// The cost is more than the whole budget.
    Never,
}

impl Wait {
    pub const NONE: Self = Self::For(0);
}

/// How a check went, and what it left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    pub fits: bool,
    pub charged: bool,
    pub used: u64,
    pub remaining: u64,
    /// Until this check would fit, after the call's own charges. None if it fitted in an allowed call.
    pub retry: Wait,
    /// Until the budget is full again.
    pub reset: Micros,
    /// Until the call's place in a queue comes up.
    pub delay: Micros,
    /// Where the charge went, for amending it.
    pub mark: u64,
}

impl Reading {
    pub const FITS: Self = Self {
        fits: true,
        charged: false,
        used: 0,
        remaining: 0,
        retry: Wait::NONE,
        reset: 0,
        delay: 0,
        mark: 0,
    };
}

pub type Readings = SmallVec<[Reading; 2]>;

/// Decides a call, and charges for it. `slots` gives each check's place in `meters`.
///
/// A `vetoed` call is one that something outside these checks denies, or may yet deny.
pub fn decide(
    checks: &[Check],
    slots: &[usize],
    meters: &mut [Meter],
    vetoed: bool,
) -> (bool, Readings) {
    let parts = || checks.iter().map(|check| &check.terms).zip(slots);
    for (terms, &slot) in parts().filter(|(terms, _)| terms.action == Action::Refund) {
        meters[slot].refund(terms);
    }

    let mut readings: Readings = parts()
        .map(|(terms, &slot)| match terms.action {
            Action::Refund => Reading::FITS,
            _ => {
                let meter = &mut meters[slot];
                Reading { fits: meter.judge(terms), delay: meter.delay(terms), ..Reading::FITS }
            }
        })
        .collect();
    let allowed = !vetoed && admits(checks, &readings);

    for ((terms, &slot), reading) in parts().zip(&mut readings) {
        reading.charged = match terms.action {
            Action::ChargeAdmitted => allowed && reading.fits,
            Action::ChargeAlways => true,
            Action::ChargeOverrun => allowed || !reading.fits,
            Action::Refund => false,
        };
        if reading.charged {
            meters[slot].charge(terms);
        }
    }

    for ((terms, &slot), reading) in parts().zip(&mut readings) {
        let meter = &meters[slot];
        reading.used = meter.used();
        reading.remaining = meter.remaining(terms);
        reading.reset = meter.reset(terms);
        reading.mark = if reading.charged { meter.mark(terms) } else { 0 };
        if terms.action != Action::Refund && !(allowed && reading.fits) {
            reading.retry = meter.retry(terms);
        }
    }
    (allowed, readings)
}

/// Whether a call passes, given which of its checks fit.
pub fn admits(checks: &[Check], readings: &[Reading]) -> bool {
    !worst(checks, readings, false, |reading| !reading.fits)
}

/// The earliest that the same call would pass.
pub fn retry_time(checks: &[Check], readings: &[Reading]) -> Wait {
    worst(checks, readings, Wait::NONE, |reading| reading.retry)
}

/// The worst of the enforced checks, where the quota descriptors count as the best of them.
fn worst<T: Ord + Copy>(
    checks: &[Check],
    readings: &[Reading],
    clear: T,
    measure: impl Fn(&Reading) -> T,
) -> T {
    let mut readings = readings.iter();
    let (mut required, mut best_quota) = (clear, None::<T>);
    for group in checks.chunk_by(|a, b| a.quota == b.quota) {
        let enforced = group.iter().zip(&mut readings).filter(|(check, _)| !check.terms.shadow);
        let worst = enforced.fold(clear, |worst, (_, reading)| worst.max(measure(reading)));
        match group[0].quota {
            Some(_) => best_quota = Some(best_quota.map_or(worst, |best| best.min(worst))),
            None => required = required.max(worst),
        }
    }
    required.max(best_quota.unwrap_or(clear))
}
