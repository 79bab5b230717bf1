//! Counts what checks and settles charge and give back, and the amounts that nothing prices.

use super::{Applied, Decision, Request, Shared};
use crate::{
    algorithm::MAX_LIMIT,
    policy::Amounts,
    proto::v1::{StoredCharge, StoredSettle},
    telemetry::{Flow, RuleStats, shown},
};

/// Gives what a descriptor was charged: the most that any of its limits was.
pub fn count_check(stats: &RuleStats, limits: &[Applied]) -> u64 {
    let mut most = Flow::default();
    for applied in limits {
        let cost = applied.cost.min(MAX_LIMIT);
        let own = Flow {
            charged: if applied.pays { cost } else { 0 },
            returned: if applied.refund { cost } else { 0 },
        };
        if applied.limit.prices.is_some() {
            stats.count_priced(&applied.limit.public_name, own);
        }
        most = Flow {
            charged: most.charged.max(own.charged),
            returned: most.returned.max(own.returned),
        };
    }
    if most.returned > 0 {
        stats.count_amendment(Flow { charged: 0, ..most });
    }
    most.charged
}

/// `charges` may be only some of a call's, if its stores confirm the settle at different times.
pub fn count_settle(shared: &Shared, charges: &[StoredCharge], actual: &StoredSettle) {
    let (rules, mut charges) = (shared.rules(), estimates(charges).collect::<Vec<_>>());
    charges.sort_by_key(|charge| charge.descriptor);
    for charges in charges.chunk_by(|a, b| a.descriptor == b.descriptor) {
        let Some(rule) = rules.policy.rule_tagged(charges[0].rule) else { continue };
        let (stats, mut estimated, mut settled) = (rules.stats.of(rule), 0, 0);
        for charge in charges {
            let [estimate, cost] =
                [charge.estimate, actual.cost_of(charge)].map(|own| own.min(MAX_LIMIT));
            if let Some(limit) = rule.limits.iter().find(|limit| *limit.public_name == charge.name)
            {
                stats.count_priced(&limit.public_name, Flow::between(estimate, cost));
            }
            (estimated, settled) = (estimate.max(estimated), cost.max(settled));
        }
        if charges.iter().any(|charge| charge.counts_for_rule) {
            stats.count_amendment(Flow::between(estimated, settled));
        }
    }
}

fn estimates(charges: &[StoredCharge]) -> impl Iterator<Item = &StoredCharge> {
    charges.iter().filter(|charge| !charge.is_fixed && !charge.is_permit())
}

/// `priced` are the amounts that the call's limits price.
pub fn count_unpriced_of_settle(
    shared: &Shared,
    actual: &StoredSettle,
    priced: &[String],
    charges: &[StoredCharge],
) {
    let unpriced = actual.amounts.iter().filter(|(name, _)| !priced.contains(name));
    if let Some((name, amount)) = unpriced.clone().min() {
        warn_of_unpriced(shared, unpriced.count(), name, *amount);
    }
    let is_all_priced =
        estimates(charges).next().is_some() && estimates(charges).all(|own| !own.prices.is_empty());
    if let Some(cost) = actual.cost.filter(|_| is_all_priced && actual.amounts.is_empty()) {
        warn_of_unpriced(shared, 1, "cost", cost);
    }
}

/// In a call that also settles, the amounts are the settle's to count.
pub fn count_unpriced_of_check(shared: &Shared, request: &Request, decision: &Decision) {
    if request.descriptors.iter().all(|descriptor| descriptor.settles().is_none()) {
        let lists = decision.limits.iter().filter_map(|applied| applied.limit.prices.as_ref());
        count_unpriced(shared, &request.all_amounts(), &mut lists.flat_map(|list| list.names()));
    }
}

fn count_unpriced(shared: &Shared, amounts: &Amounts, priced: &mut dyn Iterator<Item = &str>) {
    let mut unpriced = amounts.clone();
    while let Some(name) = priced.next().filter(|_| !unpriced.is_empty()) {
        unpriced.remove(name.as_bytes());
    }
    let Some((name, amount)) = unpriced.first_key_value() else { return };
    warn_of_unpriced(shared, unpriced.len(), &shown(name, false), *amount);
}

fn warn_of_unpriced(shared: &Shared, count: usize, name: &str, amount: u64) {
    shared.metrics.unpriced_amounts.increment(count as u64);
    if let Some(suppressed) = shared.unpriced_log_cap.admit(1, shared.clock.now()) {
        tracing::warn!(name, amount, suppressed, "no limit of the call prices this amount");
    }
}
