//! Gathers a call's amounts and chooses their prices, and refuses or counts those that no limit prices.

use super::list::Amounts;
use crate::{
    algorithm::{Check, Params},
    limiter::{Applied, Decision, Descriptor, Request, Shared},
    policy::{BudgetKey, FailureAnswer, Limit, PolicySet},
    store::Item,
    telemetry::shown,
    time::{HOUR, Micros},
};

impl Request {
    pub fn has_amounts(&self) -> bool {
        !self.amounts.is_empty()
            || self.descriptors.iter().any(|descriptor| descriptor.amount_name().is_some())
    }

    /// The request's amounts, plus those that its `penstock.amount` descriptors give.
    pub fn all_amounts(&self) -> Amounts {
        let mut amounts = self.amounts.clone();
        for descriptor in &self.descriptors {
            if let Some(name) = descriptor.amount_name() {
                let amount = amounts.entry(name.clone()).or_default();
                *amount = amount.saturating_add(descriptor.cost);
            }
        }
        amounts
    }
}

/// Returns the limit with the prices that its table gives this descriptor. None if it has no table, or no such row.
pub fn choose_prices(
    limit: &Limit,
    descriptor: &Descriptor,
    now: impl FnOnce() -> Micros,
) -> Option<Limit> {
    let used = limit.features.price_table.as_ref()?;
    let prices = used.table.find(&descriptor.entries[usize::from(used.entry)].value, now())?;
    let mut priced = limit.clone();
    (priced.features.prices, priced.features.price_table) = (Some(prices.clone()), None);
    Some(priced)
}

/// Returns an item that never fits, with or without its store, and that leaves the real budget alone.
pub fn deny_for_no_price(item: &Item) -> Item {
    let params = Params { period: HOUR, ..*item.params() }.with_fixed_result(false);
    let unused = BudgetKey::new([0; 16], item.key.partition);
    let mut denial = Item {
        check: Check { params, ..item.check },
        ..Item::new(item.place.store, unused, params)
    };
    denial.handling.on_failure = FailureAnswer::Closed;
    denial
}

/// The amounts that these limits would charge for, if none of them takes a descriptor's own cost.
fn amounts_in_place_of_cost<'l>(limits: impl Iterator<Item = &'l Limit>) -> Option<Vec<&'l str>> {
    let mut names = Vec::new();
    for limit in limits.filter(|limit| !limit.shadow && !limit.is_free() && limit.cost.is_none()) {
        names.extend(limit.features.prices.as_ref()?.names());
    }
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then_some(names)
}

/// Returns an error message if a call gives a cost and no amounts to limits that charge only for amounts.
/// Such a call must be refused, or it would be admitted for free.
pub fn why_cost_is_unpriced(policy: &PolicySet, request: &Request) -> Option<String> {
    if !policy.has_prices
        || request.descriptors.iter().all(|descriptor| descriptor.cost <= 1)
        || request.has_amounts()
    {
        return None;
    }
    let (domain, request) = (policy.domain(&request.domain)?, request.normalized(policy));
    let costly = request
        .descriptors
        .iter()
        .filter(|descriptor| descriptor.cost > 1 && !descriptor.is_instruction());
    let rules = costly.filter_map(|descriptor| policy.find(domain, &descriptor.entries));
    let names = amounts_in_place_of_cost(rules.flat_map(|rule| &*rule.limits))?.join(", ");
    Some(format!(
        "this call's limits charge for amounts, so a `cost` would charge nothing: give `amounts` of {names}"
    ))
}

/// Counts a descriptor that gives a cost to limits that charge only for amounts. Envoy's calls are counted
/// rather than refused, because Envoy would treat the error as a failure and let the request pass.
pub fn count_unpriced_cost(
    shared: &Shared,
    request: &Request,
    asked: &Descriptor,
    limits: &[Applied],
) {
    if !request.has_amounts()
        && amounts_in_place_of_cost(limits.iter().map(|applied| &*applied.limit)).is_some()
    {
        warn_of_unpriced(shared, 1, "cost", asked.cost);
    }
}

/// Counts the amounts that no limit prices. If the call also settles, the settle counts them instead.
pub fn count_unpriced_of_check(shared: &Shared, request: &Request, decision: &Decision) {
    if request.descriptors.iter().all(|descriptor| descriptor.settles().is_none()) {
        let lists =
            decision.limits.iter().filter_map(|applied| applied.limit.features.prices.as_ref());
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

pub fn warn_of_unpriced(shared: &Shared, count: usize, name: &str, amount: u64) {
    shared.metrics.unpriced_amounts.increment(count as u64);
    if let Some(suppressed) = shared.unpriced_log_cap.admit(1, shared.clock.now()) {
        tracing::warn!(name, amount, suppressed, "no limit of the call prices this amount");
    }
}
