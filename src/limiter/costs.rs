//! Counts what checks and settles charge and give back, and the amounts that nothing prices.

use super::{Applied, Decision, Descriptor, Request, Shared};
use crate::{
    algorithm::MAX_LIMIT,
    policy::{Amounts, Limit, PolicySet},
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
        stats.count_correction(Flow { charged: 0, ..most });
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
            stats.count_correction(Flow::between(estimated, settled));
        }
    }
}

fn estimates(charges: &[StoredCharge]) -> impl Iterator<Item = &StoredCharge> {
    charges.iter().filter(|charge| !charge.is_fixed && !charge.is_permit())
}

/// Names the figures of a settle that nothing took: `cost`, or amounts. `priced` are the amounts that the
/// call's limits price, and `charges` are all of the call's, if those are known.
pub fn count_unpriced_of_settle(
    shared: &Shared,
    actual: &StoredSettle,
    priced: &[String],
    charges: Option<&[StoredCharge]>,
) -> Vec<String> {
    let amounts = actual.amounts.iter().map(|(name, amount)| (&**name, *amount));
    let mut unpriced: Vec<_> =
        amounts.filter(|(name, _)| priced.iter().all(|own| own != name)).collect();
    unpriced.sort_unstable();
    let takes_a_figure =
        |charge: &StoredCharge| charge.prices.is_empty() || !actual.amounts.is_empty();
    let is_dropped = charges.is_some_and(|all| !estimates(all).any(takes_a_figure));
    if let Some(cost) = actual.cost.filter(|&cost| cost > 0 && is_dropped) {
        unpriced.insert(0, ("cost", cost));
    }
    if let Some(&(name, amount)) = unpriced.first() {
        warn_of_unpriced(shared, unpriced.len(), name, amount);
    }
    unpriced.iter().map(|(name, _)| (*name).to_owned()).collect()
}

/// The amounts that these limits would charge for, if none of them takes a descriptor's own cost.
fn amounts_in_place_of_cost<'l>(limits: impl Iterator<Item = &'l Limit>) -> Option<Vec<&'l str>> {
    let mut names = Vec::new();
    for limit in limits.filter(|limit| !limit.shadow && !limit.is_free() && limit.cost.is_none()) {
        names.extend(limit.prices.as_ref()?.names());
    }
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then_some(names)
}

/// Why a call must be refused, if it gives a cost and no amounts to limits that charge only for amounts.
/// It would be admitted for nothing.
pub fn why_cost_is_unpriced(policy: &PolicySet, request: &Request) -> Option<String> {
    if !policy.has_prices
        || request.descriptors.iter().all(|own| own.cost <= 1)
        || request.has_amounts()
    {
        return None;
    }
    let (domain, request) = (policy.domain(&request.domain)?, request.normalized(policy));
    let costly = request.descriptors.iter().filter(|own| own.cost > 1 && !own.is_instruction());
    let rules = costly.filter_map(|own| policy.find(domain, &own.entries));
    let names = amounts_in_place_of_cost(rules.flat_map(|rule| &*rule.limits))?.join(", ");
    Some(format!(
        "this call's limits charge for amounts, so a `cost` would charge nothing: give `amounts` of {names}"
    ))
}

/// For one such descriptor of a call that is not refused. Envoy would take a refusal for a failure, and
/// let the request pass.
pub fn count_unpriced_cost(
    shared: &Shared,
    request: &Request,
    asked: &Descriptor,
    limits: &[Applied],
) {
    if !request.has_amounts()
        && amounts_in_place_of_cost(limits.iter().map(|own| &*own.limit)).is_some()
    {
        warn_of_unpriced(shared, 1, "cost", asked.cost);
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
