//! Decides one call against all its limits. The call is allowed or denied as a whole.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use smallvec::SmallVec;

use super::{
    meter::{Meter, Wait},
    params::{Action, ChargePosition, Params},
};
use crate::time::Micros;

/// The test of one call against one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub params: Params,
    /// Identifies the `quota_mode` descriptor that this check belongs to. The checks of one descriptor are
    /// adjacent in the call. Such descriptors deny a call only if all of them do.
    pub quota: Option<NonZeroU16>,
}

impl From<Params> for Check {
    fn from(params: Params) -> Self {
        Self { params, quota: None }
    }
}

/// The result of a check, and the state of its budget after the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    pub fits: bool,
    pub charged: bool,
    pub used: u64,
    /// Includes the credit that may be spent.
    pub remaining: u64,
    pub credit: u64,
    /// The wait until this check would fit, counting the call's own charges. `Wait::NONE` if the check fitted
    /// and the call was allowed.
    pub retry: Wait,
    /// The time until the budget is full again.
    pub reset: Micros,
    /// How long the call must wait in a leaky bucket's queue.
    pub delay: Micros,
    /// Where the charge was recorded, so that it can be corrected later.
    pub charge_position: Option<ChargePosition>,
    /// The time until the budget's block ends.
    pub blocked_for: Micros,
    /// Whether this check started the block.
    pub started_block: bool,
    /// Set if the check does not fit, regardless of what is left in its budget.
    pub shortage: Option<Shortage>,
    /// What is left of the budget's pause, in microseconds. `retry` may be longer.
    pub paused_for: u32,
    /// The price of the next call on a `fair` bucket. It is 0 while calls are free.
    pub price: u32,
    /// The current value of an `adaptive` limit.
    pub adapted_limit: Option<NonZeroU32>,
    /// The limit of a window that a change of billing date has cut short.
    pub prorated_limit: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The tenant of a `fair` pool has had its share.
    Share,
    /// A settle has paused the budget.
    Paused,
}

impl Reading {
    pub const FITS: Self = Self {
        fits: true,
        charged: false,
        used: 0,
        remaining: 0,
        credit: 0,
        retry: Wait::NONE,
        reset: 0,
        delay: 0,
        charge_position: None,
        blocked_for: 0,
        started_block: false,
        shortage: None,
        paused_for: 0,
        price: 0,
        adapted_limit: None,
        prorated_limit: None,
    };
}

pub type Readings = SmallVec<[Reading; 2]>;

/// Decides a call and charges for it. Each check is paired with the index of its budget in `meters`. Returns
/// whether the call is allowed, and a reading for each check.
///
/// `vetoed` denies the call even if every check fits. It is set when something outside these checks has
/// denied the call or may still do so.
pub fn decide<'c>(
    checks: impl Iterator<Item = (&'c Check, usize)> + Clone,
    meters: &mut [Meter],
    vetoed: bool,
) -> (bool, Readings) {
    decide_with(checks, meters, vetoed, |_| false)
}

/// Like [`decide`], but if `is_barred` is true for a check's index, that check fails and is not charged,
/// whatever the state of its budget.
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
            Action::Refund => Reading { fits: !is_barred(position), ..Reading::FITS },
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
        reading.credit = meter.credit_left();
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

/// Returns the shortest wait after which the same call would be allowed.
pub fn retry_time<'c, 'r>(judged: impl Iterator<Item = (&'c Check, &'r Reading)>) -> Wait {
    worst(judged, Wait::NONE, |reading| reading.retry)
}

/// Returns the largest `measure` among the checks. Shadow checks count as `clear`, the best value. Of the
/// `quota_mode` descriptors, only the one with the best result counts.
fn worst<'c, 'r, T: Ord + Copy>(
    judged: impl Iterator<Item = (&'c Check, &'r Reading)>,
    clear: T,
    measure: impl Fn(&Reading) -> T,
) -> T {
    let mut required = clear;
    let mut quotas = SmallVec::<[(NonZeroU16, T); 4]>::new();
    for (check, reading) in judged {
        let value = if check.params.shadow { clear } else { measure(reading) };
        match (check.quota, quotas.last_mut()) {
            (None, _) => required = required.max(value),
            (Some(quota), Some((latest, worst))) if quota == *latest => *worst = value.max(*worst),
            (Some(quota), _) => quotas.push((quota, value)),
        }
    }
    required.max(quotas.iter().map(|(_, worst)| *worst).min().unwrap_or(clear))
}
