//! Adds a decided descriptor to the lists of top callers.

use crate::{
    features::fair,
    limiter::Applied,
    policy::PolicySet,
    store::Item,
    telemetry::{Caller, CallerCounts, List, Standing, Tracker},
    time::Clock,
};

/// A descriptor that had limits, and its result.
pub struct Visit<'a> {
    pub caller: Caller<'a>,
    pub limits: &'a [Applied<'a>],
    /// One for each of `limits`.
    pub items: &'a [Item],
    pub is_over: bool,
    /// The call was denied, and one of these limits was a reason.
    pub is_refused: bool,
}

pub fn track(tracker: &Tracker, clock: &Clock, visit: &Visit, is_secret: impl Fn(&[u8]) -> bool) {
    let add = |list, is_denied: bool, standing| {
        let counts = CallerCounts { calls: 1, denied: is_denied.into(), standing };
        tracker.add(list, visit.caller, counts, &is_secret);
    };
    add(List::Busiest, visit.is_refused, None);
    if visit.is_over {
        add(if visit.is_refused { List::Denied } else { List::Waived }, true, None);
    }
    if visit.is_refused {
        let enforced = visit.limits.iter().filter(|applied| applied.enforced);
        if let Some(span @ 1..) = enforced.map(|applied| applied.reading.blocked_for).max() {
            let at = clock.now();
            add(List::Blocked, true, Some(Standing { at, blocked_until: at + span, share: None }));
        }
    }
    let mut pairs = visit.items.iter().zip(visit.limits);
    if let Some((item, tenant, applied)) =
        pairs.find_map(|(item, applied)| Some((item, item.features.tenant()?, applied)))
    {
        let share = fair::share_of(item.params(), applied.reading.price, tenant.weight);
        let standing = Standing { at: clock.now(), blocked_until: 0, share };
        add(List::Tenants, visit.is_refused, applied.is_measured().then_some(standing));
    }
}

pub fn track_unmatched(tracker: &Tracker, caller: Caller, policy: &PolicySet) {
    let counts = CallerCounts { calls: 1, ..CallerCounts::default() };
    tracker.add(List::Unmatched, caller, counts, |key| policy.is_secret(caller.domain, key));
}
