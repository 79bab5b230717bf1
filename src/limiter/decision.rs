//! The limiter's decision on a request, independent of any wire format.

pub mod in_force;

use std::{cmp::Reverse, ops::Range};

use self::in_force::InForce;
use super::queueing::Ticket;
use crate::{
    algorithm::{Meter, Reading, Wait},
    features::{calendars::Calendar, overrides::limiter::Numbers, pricing::Amounts},
    policy::{Domain, HeaderFamilies, Rule, Target},
    store::{Call, Failure, Verdict},
    time::Micros,
};

pub struct Decision<'r> {
    pub allowed: bool,
    /// For a denial, how long until the same call would pass.
    pub retry: Wait,
    /// How long an admitted call must wait its turn.
    pub delay: Micros,
    /// The call is allowed only because of `--shadow`.
    pub waived: bool,
    pub reservation: Option<String>,
    pub domain: Option<&'r Domain>,
    /// One for each descriptor.
    pub descriptors: Vec<Matched<'r>>,
    pub limits: Vec<Applied<'r>>,
    /// The call's amounts. Empty unless a limit has a price list.
    pub amounts: Amounts,
    /// The call's permission to wait in a queue, if one of its limits is a leaky bucket.
    pub(super) ticket: Ticket,
}

/// What one descriptor matched.
pub struct Matched<'r> {
    pub rule: Option<&'r Rule>,
    pub unlimited: bool,
    pub ignored_override: bool,
    /// The descriptor's range in [`Decision::limits`].
    pub limits: Range<usize>,
    /// A shadow rule that matches more closely than `rule`, and the index at which its limits start.
    pub shadow: Option<(&'r Rule, usize)>,
}

impl<'r> Matched<'r> {
    /// Returns `rule` and then any shadow rule, each with its range in [`Decision::limits`].
    pub fn parts(&self) -> impl Iterator<Item = (Option<&'r Rule>, Range<usize>)> {
        let Range { start, end } = self.limits;
        let live = (self.rule, start..self.shadow.map_or(end, |(_, from)| from));
        [live].into_iter().chain(self.shadow.map(|(rule, from)| (Some(rule), from..end)))
    }

    /// The rule that has the limit at `index`.
    pub fn rule_of(&self, index: usize) -> Option<&'r Rule> {
        self.parts().find(|(_, limits)| limits.contains(&index))?.0
    }
}

/// One limit as it was applied to one descriptor.
pub struct Applied<'r> {
    pub limit: InForce<'r>,
    /// The operator's override that is part of `limit`.
    pub(super) overridden: Option<Numbers>,
    /// The part of the limit that grants have added.
    pub(super) granted: u64,
    /// The limit's calendar, anchored at the billing date that the caller gave.
    pub anchored: Option<Box<Calendar>>,
    pub headers: HeaderFamilies,
    /// The limit's figures are money, so headers must not show them.
    pub is_private: bool,
    pub cost: u64,
    pub refund: bool,
    /// Whether the charge joins the call's reservation, provided that the limit has `hold`.
    pub reserves: bool,
    /// The limit's price table has no row for the descriptor, so the call does not fit and the budget is not read.
    pub has_no_price: bool,
    /// The cost has been charged, or will be sent to a store that gave no verdict.
    pub(super) pays: bool,
    pub reading: Reading,
    /// The time of the reading. Set only if a header must show absolute times.
    pub read_at: Option<Micros>,
    /// False for a shadow.
    pub enforced: bool,
    /// The store gave no verdict, so the reading has no figures.
    pub degraded: bool,
}

impl Applied<'_> {
    /// Whether every call on the target's budget has this same limit, ignoring per-descriptor overrides.
    pub(super) fn holds_for_all(&self, target: &Target) -> bool {
        !target.has_other_limits || self.overridden.is_some_and(|numbers| numbers.limit.is_some())
    }

    pub fn denies(&self) -> bool {
        self.enforced && !self.reading.fits
    }

    /// Whether the reading's figures come from a budget, rather than from a failure answer or a missing price.
    pub fn is_measured(&self) -> bool {
        !self.degraded && !self.has_no_price
    }

    /// A sort key that is greatest for the limit that denies longest, or else for the one with least left.
    pub fn tightness(&self) -> impl Ord + use<> {
        let Reading { fits, retry, remaining, reset, .. } = self.reading;
        (self.enforced, (!fits).then_some(retry), Reverse(remaining), reset)
    }
}

impl<'r> Decision<'r> {
    pub fn limits_of(&self, descriptor: &Matched) -> &[Applied<'r>] {
        &self.limits[descriptor.limits.clone()]
    }

    /// The position of the descriptor that has the limit at `index`.
    pub fn descriptor_of(&self, index: usize) -> usize {
        self.descriptors.partition_point(|matched| matched.limits.end <= index)
    }

    /// The limit whose figures are reported for a descriptor.
    pub fn tightest_of(&self, descriptor: &Matched) -> Option<&Applied<'r>> {
        let rank = |limit: &&Applied| {
            (limit.enforced, limit.denies(), !limit.is_private, limit.tightness())
        };
        self.limits_of(descriptor).iter().rev().max_by_key(rank)
    }

    /// The denying limit with the longest retry time.
    pub fn denying_limit(&self) -> Option<&Applied<'r>> {
        let denying = self.limits.iter().filter(|applied| applied.denies() && !self.allowed);
        denying.rev().max_by_key(|applied| applied.tightness())
    }

    pub fn is_degraded(&self) -> bool {
        self.limits.iter().any(|applied| applied.degraded)
    }

    pub(super) fn conclude(&mut self, call: &Call, verdict: &Verdict) {
        self.allowed = verdict.allowed;
        if !verdict.allowed {
            self.retry = verdict.retry_time(call);
        }
        for (applied, outcome) in self.limits.iter_mut().zip(&verdict.outcomes) {
            let reading = outcome.reading;
            applied.reading = reading;
            if let Some(limit) = reading.adapted_limit {
                applied.limit.set_number(limit.get().into());
            }
            if let Some(limit) = reading.prorated_limit {
                applied.limit.set_number(limit.get());
            }
            applied.read_at = applied.read_at.map(|at| outcome.meter().map_or(at, Meter::time));
            applied.pays = reading.charged
                || outcome.degraded().is_some_and(|degraded| degraded.store_charge.is_some());
            applied.degraded = outcome.degraded().is_some();
            if verdict.allowed && applied.enforced && reading.charged && applied.cost > 0 {
                self.delay = self.delay.max(reading.delay);
            }
        }
    }

    /// The store failure to return to the caller, if an enforced limit has `on_store_failure: error`.
    pub(super) fn error(&self, verdict: &Verdict) -> Option<Failure> {
        let enforced =
            self.limits.iter().zip(&verdict.outcomes).filter(|(limit, _)| limit.enforced);
        let mut degraded = enforced.filter_map(|(_, outcome)| outcome.degraded());
        degraded.find(|degraded| degraded.is_error).map(|degraded| degraded.failure)
    }
}
