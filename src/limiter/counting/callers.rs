//! Adds a decided descriptor to the lists of top callers.

use crate::{
    algorithm::Wait,
    features::fair,
    limiter::{Applied, Decision, Descriptor},
    policy::PolicySet,
    store::Item,
    telemetry::{Caller, CallerCounts, LastDenial, List, Standing, Tracker},
    time::Clock,
};

/// JavaScript reads larger numbers inexactly. This one is already more than any limit.
const LARGEST_SHOWN: u64 = (1 << 53) - 1;

/// A descriptor that had limits, and its result.
pub struct Visit<'a> {
    pub caller: Caller<'a>,
    pub asked: &'a Descriptor,
    pub decision: &'a Decision<'a>,
    pub limits: &'a [Applied<'a>],
    /// One for each of `limits`.
    pub items: &'a [Item],
    /// The call was denied, and one of these limits was a reason.
    pub is_refused: bool,
}

pub fn track(tracker: &Tracker, clock: &Clock, visit: &Visit, is_secret: impl Fn(&[u8]) -> bool) {
    let add = |list, counts| tracker.add(list, visit.caller, counts, &is_secret);
    let one_call = |denied| CallerCounts { calls: 1, denied, ..CallerCounts::default() };
    add(List::Busiest, one_call(visit.is_refused.into()));
    if visit.is_refused {
        add(List::Denied, CallerCounts { last_denial: last_denial(visit, clock), ..one_call(1) });
    } else if visit.limits.iter().any(|applied| !applied.reading.fits) {
        add(List::Waived, one_call(1));
    }
    let mut pairs = visit.items.iter().zip(visit.limits);
    if let Some((item, tenant, applied)) =
        pairs.find_map(|(item, applied)| Some((item, item.features.tenant()?, applied)))
    {
        let share = fair::share_of(item.params(), applied.reading.price, tenant.weight);
        let standing = Standing { at: clock.now(), blocked_until: 0, share };
        let standing = applied.is_measured().then_some(standing);
        add(List::Tenants, CallerCounts { standing, ..one_call(visit.is_refused.into()) });
    }
}

fn last_denial(Visit { asked, decision, limits, .. }: &Visit, clock: &Clock) -> Option<LastDenial> {
    let denying = limits.iter().filter(|applied| applied.denies());
    let applied = denying.rev().max_by_key(|applied| applied.tightness())?;
    let lists = limits.iter().filter_map(|applied| applied.limit.features.prices.as_ref());
    let amounts = lists.flat_map(|list| list.names()).filter_map(|name| {
        Some((name.to_owned(), LARGEST_SHOWN.min(*decision.amounts.get(name.as_bytes())?)))
    });
    Some(LastDenial {
        at: clock.now(),
        name: applied.limit.public_name.to_string(),
        reason: super::reason(decision, applied).into(),
        cost: asked.cost.min(LARGEST_SHOWN),
        amounts: amounts.collect(),
        charge: applied.cost.min(LARGEST_SHOWN),
        remaining: applied.is_measured().then_some(applied.reading.remaining),
        retry_after: match decision.retry {
            Wait::For(span) => Some(span),
            Wait::Never => None,
        },
        has_own_limit: asked.rate.is_some(),
    })
}

pub fn track_unmatched(tracker: &Tracker, caller: Caller, policy: &PolicySet) {
    let counts = CallerCounts { calls: 1, ..CallerCounts::default() };
    tracker.add(List::Unmatched, caller, counts, |key| policy.is_secret(caller.domain, key));
}
