//! Updates the metrics for a decision, and logs its denials.

mod callers;
mod costs;

use self::callers::Visit;
use super::{Applied, Decision, Limiter, Request, Rules, Shared, queueing::Ticket, watchlist};
use crate::{
    algorithm::{Shortage, Wait},
    features::{calendars, pricing},
    policy::{Domain, Rule},
    store::{Call, Catalog, Item, Verdict},
    telemetry::{Caller, Denial, LimitResult, Outcome, Shed, shown_entries},
};

/// `items` has one item for each of the decision's limits.
pub fn count(
    limiter: &Limiter,
    rules: &Rules,
    request: &Request,
    decision: &Decision,
    items: &[Item],
) {
    let (shared, tracker) = (&limiter.shared, limiter.callers.as_ref());
    if matches!(decision.ticket, Ticket::Refused) && !decision.allowed {
        shared.metrics.shed(Shed::HeldCall);
    }
    let mut has_amounts = !request.amounts.is_empty();
    for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
        let limits = decision.limits_of(matched);
        let who = Caller { domain: &request.domain, entries: &asked.entries };
        if matched.ignored_override {
            rules.stats.ignored_override(decision.domain);
        }
        let Some(domain) = decision.domain.filter(|_| matched.rule.is_some() || !limits.is_empty())
        else {
            has_amounts |= asked.amount_name().is_some();
            if !asked.is_instruction() {
                rules.stats.unmatched(decision.domain);
                tracker.inspect(|tracker| callers::track_unmatched(tracker, who, &rules.policy));
            }
            continue;
        };
        let decided = Decided { shared, rules, decision, domain, who, rule: matched.rule };
        let mut is_refused = false;
        for (rule, limits) in matched.parts() {
            is_refused |= Decided { rule, ..decided }.count(&decision.limits[limits]);
        }
        if asked.refund && !domain.refunds {
            rules.stats.ignored_refund(domain);
        }
        if asked.cost > 1 && rules.policy.has_prices {
            pricing::count_unpriced_cost(shared, request, asked, limits);
        }
        if limits.iter().any(Applied::has_unreadable_anchor) {
            rules.stats.unreadable_anchor(domain);
            calendars::warn_of_anchor(shared, who, |key| decided.is_secret(key));
        }
        if let Some(tracker) = tracker {
            let items = &items[matched.limits.clone()];
            let visit = Visit { caller: who, asked, decision, limits, items, is_refused };
            callers::track(tracker, &shared.clock, &visit, |key| decided.is_secret(key));
            for (item, applied) in items.iter().zip(limits) {
                watchlist::note(shared, &domain.name, asked, item, applied);
            }
        }
    }
    if has_amounts {
        pricing::count_unpriced_of_check(shared, request, decision);
    }
}

/// One descriptor under one rule.
#[derive(Clone, Copy)]
struct Decided<'a> {
    shared: &'a Shared,
    rules: &'a Rules,
    decision: &'a Decision<'a>,
    domain: &'a Domain,
    who: Caller<'a>,
    /// None if the descriptor's only limit is one that the caller sent.
    rule: Option<&'a Rule>,
}

impl Decided<'_> {
    fn is_secret(&self, key: &[u8]) -> bool {
        match self.rule {
            Some(rule) => rule.secrets.covers(key),
            None => self.rules.policy.is_secret(self.who.domain, key),
        }
    }

    /// Counts the outcome. Returns whether the call was denied and one of these `limits` was a reason.
    fn count(&self, limits: &[Applied]) -> bool {
        let Self { shared, rules, decision, domain, who, rule } = *self;
        let over = limits.iter().filter(|applied| !applied.reading.fits);
        let worst = over.max_by_key(|applied| applied.tightness());
        let shadow = shared.settings.shadow || worst.is_some_and(|applied| !applied.enforced);
        let is_refused = worst.is_some() && !shadow && !decision.allowed;
        let outcome = match worst {
            _ if limits.iter().any(|applied| applied.degraded) => Outcome::Degraded,
            Some(_) if shadow => Outcome::ShadowDenied,
            Some(_) => Outcome::Denied,
            None => Outcome::Allowed,
        };
        let near_limit = outcome == Outcome::Allowed && limits.iter().any(is_near_limit);
        let (stats, label) = rules.stats.of_rule(domain, rule);
        let cost = costs::count_check(stats, limits);
        rules.stats.count(stats, rule.map(|rule| (rule, who.entries)), outcome, cost, near_limit);
        stats.count_answer(outcome, is_refused);
        for applied in limits {
            let result = match applied.reading.fits {
                true => LimitResult::Allowed,
                false if applied.enforced && is_refused => LimitResult::Denied,
                false => LimitResult::Waived,
            };
            rules.stats.limits.count((domain, rule), &applied.limit, result, applied.degraded);
        }
        if limits.iter().any(|applied| applied.reading.blocked_for > 0) {
            stats.count_block(limits.iter().any(|applied| applied.reading.started_block));
        }

        let admit = || stats.log_cap.admit(shared.settings.denial_log_rate, shared.clock.now());
        if let Some(applied) = worst
            && let Some(suppressed) = admit()
        {
            let denial = Denial {
                domain: &domain.name,
                rule: label,
                descriptor: &shown_entries(who.entries, |key| self.is_secret(key)),
                limit: &applied.limit,
                cost: applied.cost,
                reading: &applied.reading,
                reason: reason(decision, applied),
                shadow,
                suppressed,
            };
            denial.log();
        }
        is_refused
    }
}

/// Counts a call once for each store that gave it no verdict.
pub fn count_failures(catalog: &Catalog, call: &Call, verdict: &Verdict) {
    let mut counted = Vec::new();
    for (item, outcome) in verdict.with_items(call) {
        if let Some(degraded) = outcome.degraded().filter(|_| !counted.contains(&item.place.store))
        {
            catalog.get(item.place.store).metrics.failed(degraded.failure.cause.label());
            counted.push(item.place.store);
        }
    }
}

fn is_near_limit(applied: &Applied) -> bool {
    applied.reading.charged
        && applied.cost > 0
        && 5 * applied.reading.remaining < applied.limit.rate.quota()
}

fn reason(decision: &Decision, applied: &Applied) -> &'static str {
    match applied.limit.rate.algorithm.max_delay() {
        _ if applied.has_no_price => "no_price",
        _ if applied.reading.blocked_for > 0 && !applied.reading.started_block => "blocked",
        _ if applied.reading.shortage == Some(Shortage::Share) => "over_share",
        _ if applied.reading.shortage == Some(Shortage::Paused) => "paused",
        _ if applied.degraded => "store_failure",
        _ if applied.reading.retry == Wait::Never => "never_fits",
        Some(longest) if applied.reading.delay > longest => "max_delay",
        Some(_) if matches!(decision.ticket, Ticket::Refused) => "max_held",
        Some(_) => "deadline",
        None => "over_limit",
    }
}
