//! Counts what a settle charges and refunds, and any of its figures that no limit uses.

use crate::{
    algorithm::MAX_LIMIT,
    features::pricing,
    limiter::Shared,
    proto::v1::{StoredCharge, StoredSettle},
    telemetry::Flow,
};

/// `charges` may be only some of a call's, if its stores confirm the settle at different times.
pub fn count_settle(shared: &Shared, charges: &[StoredCharge], actual: &StoredSettle) {
    let (rules, mut charges) = (shared.rules(), estimates(charges).collect::<Vec<_>>());
    charges.sort_by_key(|charge| charge.descriptor_index);
    for charges in charges.chunk_by(|a, b| a.descriptor_index == b.descriptor_index) {
        let Some(rule) = rules.policy.rule_tagged(charges[0].rule) else { continue };
        let (stats, mut estimated, mut settled) = (rules.stats.of(rule), 0, 0);
        for charge in charges {
            let [estimate, cost] =
                [charge.estimate, actual.cost_of(charge)].map(|cost| cost.min(MAX_LIMIT));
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

/// Counts and returns the names of a settle's figures that no limit used: `cost`, or amounts. `priced` names
/// the amounts that the call's limits price, and `charges` is all of the call's charges, if known.
pub fn count_unpriced_of_settle(
    shared: &Shared,
    actual: &StoredSettle,
    priced: &[String],
    charges: Option<&[StoredCharge]>,
) -> Vec<String> {
    let amounts = actual.amounts.iter().map(|(name, amount)| (&**name, *amount));
    let mut unpriced: Vec<_> =
        amounts.filter(|(name, _)| priced.iter().all(|known| known != name)).collect();
    unpriced.sort_unstable();
    let takes_a_figure =
        |charge: &StoredCharge| charge.prices.is_empty() || !actual.amounts.is_empty();
    let is_dropped = charges.is_some_and(|all| !estimates(all).any(takes_a_figure));
    if let Some(cost) = actual.cost.filter(|&cost| cost > 0 && is_dropped) {
        unpriced.insert(0, ("cost", cost));
    }
    if let Some(&(name, amount)) = unpriced.first() {
        pricing::warn_of_unpriced(shared, unpriced.len(), name, amount);
    }
    unpriced.iter().map(|(name, _)| (*name).to_owned()).collect()
}
