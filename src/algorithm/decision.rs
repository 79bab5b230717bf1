//! Decides one call against all its limits: all or nothing.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use smallvec::SmallVec;

use super::{
    meter::{Meter, Wait},
    params::{Action, ChargePosition, Params},
};
use crate::time::Micros;

/// One limit's part in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub params: Params,
    /// Numbers the checks of one `quota_mode` descriptor, which stand together in the call. Such
    /// descriptors deny a call only if all of them do.
    pub quota: Option<NonZeroU16>,
}

impl From<Params> for Check {
    fn from(params: Params) -> Self {
        Self { params, quota: None }
    }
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
    /// Until the call's turn in a queue comes up.
    pub delay: Micros,
    /// Where the charge went, for amending it.
    pub charge_position: Option<ChargePosition>,
    /// Until the budget's block ends.
    pub blocked_for: Micros,
    /// This check began that block.
    pub offends: bool,
    /// Under `fair`, the tenant has had its share, whatever is left of the pool.
    pub is_over_share: bool,
    /// Where an `adaptive` limit stands.
    pub adapted_limit: Option<NonZeroU32>,
    /// The limit of a window that a change of billing date has cut short.
    pub prorated_limit: Option<NonZeroU64>,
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
        charge_position: None,
        blocked_for: 0,
        offends: false,
        is_over_share: false,
        adapted_limit: None,
        prorated_limit: None,
    };
}

pub type Readings = SmallVec<[Reading; 2]>;

/// Decides a call, and charges for it. Each check comes with its budget's position in `meters`.
///
/// A `vetoed` call is one that something outside these checks denies, or may yet deny.
pub fn decide<'c>(
    checks: impl Iterator<Item = (&'c Check, usize)> + Clone,
    meters: &mut [Meter],
    vetoed: bool,
) -> (bool, Readings) {
    decide_with(checks, meters, vetoed, |_| false)
}

/// As [`decide`]. A check for whose position `is_barred` is true does not fit and is not charged,
/// whatever its budget holds.
pub fn decide_with<'c>(
    checks: impl Iterator<Item = (&'c Check, usize)> + Clone,
    meters: &mut [Meter],
    vetoed: bool,
    is_barred: impl Fn(usize) -> bool,
) -> (bool, Readings) {
    let parts = || checks.clone().map(|(check, budget)| (&check.params, budget));
    for (params, budget) in parts().filter(|(params, _)| params.action == Action::Refund) {
        meters[budget].refund(params);
    }

    let mut readings: Readings = parts()
        .enumerate()
        .map(|(position, (params, budget))| match params.action {
            Action::Refund => Reading::FITS,
            _ => {
                let meter = &mut meters[budget];
                let fits = meter.judge(params) && !is_barred(position);
                Reading { fits, delay: meter.delay(params), ..Reading::FITS }
            }
        })
        .collect();
    let allowed = !vetoed && admits(checks.clone().map(|(check, _)| check).zip(&readings));

    for (position, ((params, budget), reading)) in parts().zip(&mut readings).enumerate() {
        reading.charged = params.action.charges(allowed, reading.fits) && !is_barred(position);
        if reading.charged {
            meters[budget].charge(params);
        }
    }

    for ((params, budget), reading) in parts().zip(&mut readings) {
        let meter = &meters[budget];
        reading.used = meter.used();
        reading.remaining = meter.remaining(params);
        reading.prorated_limit = meter.prorated_limit(params).and_then(NonZeroU64::new);
        reading.reset = meter.reset(params);
        reading.charge_position =
            if reading.charged { meter.charge_position(params) } else { None };
        if params.action != Action::Refund && !(allowed && reading.fits) {
            reading.retry = meter.retry(params);
        }
    }
    (allowed, readings)
}

/// Whether a call passes, given which of its checks fit.
pub fn admits<'c, 'r>(judged: impl Iterator<Item = (&'c Check, &'r Reading)>) -> bool {
    !worst(judged, false, |reading| !reading.fits)
}

/// The earliest that the same call would pass.
pub fn retry_time<'c, 'r>(judged: impl Iterator<Item = (&'c Check, &'r Reading)>) -> Wait {
    worst(judged, Wait::NONE, |reading| reading.retry)
}

/// The worst of the enforced checks, where the quota descriptors count as the best of them.
fn worst<'c, 'r, T: Ord + Copy>(
    judged: impl Iterator<Item = (&'c Check, &'r Reading)>,
    clear: T,
    measure: impl Fn(&Reading) -> T,
) -> T {
    let mut required = clear;
    let mut quotas = SmallVec::<[(NonZeroU16, T); 4]>::new();
    for (check, reading) in judged {
        let own = if check.params.shadow { clear } else { measure(reading) };
        match (check.quota, quotas.last_mut()) {
            (None, _) => required = required.max(own),
            (Some(quota), Some((latest, worst))) if quota == *latest => *worst = own.max(*worst),
            (Some(quota), _) => quotas.push((quota, own)),
        }
    }
    required.max(quotas.iter().map(|(_, worst)| *worst).min().unwrap_or(clear))
}
