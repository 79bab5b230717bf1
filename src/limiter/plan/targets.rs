//! Plans the budgets that an operator has named.

use super::{Found, Planner, Shown};
use crate::{
    limiter::{Decision, Descriptor, Limiter, Matched, Request, Rules},
    policy::{Owners, Target},
    store::Call,
};

/// Like [`super::plan`], but plans only one limit for each descriptor: the one in `targets`.
pub fn plan_targets<'r>(
    limiter: &Limiter,
    rules: &'r Rules,
    request: &Request,
    targets: &[Target<'r>],
) -> (Decision<'r>, Call) {
    let domain = rules.policy.domain(&request.domain);
    let mut planner = Planner::new(limiter, rules, request, domain);
    let mut descriptors = Vec::new();
    for (index, (asked, target)) in request.descriptors.iter().zip(targets).enumerate() {
        planner.add_target(target, asked);
        let (rule, limits) = (Some(target.rule), index..index + 1);
        descriptors.push(Matched {
            rule,
            unlimited: false,
            ignored_override: false,
            limits,
            shadow: None,
        });
    }
    planner.finish(domain, descriptors)
}

impl<'r> Planner<'r, '_> {
    fn add_target(&mut self, target: &Target<'r>, asked: &Descriptor) {
        let (Target { rule, limit, .. }, keys) = (target, target.override_keys());
        let (overrides, store) = (&self.limiter.overrides, self.rules.store_of(limit));
        let numbers = match target.is_owner {
            true => overrides.of_owner(store, keys),
            false => overrides.find(store, keys),
        };
        // An owner need not say which row of a price table applies, so its budget is only read.
        let lacks_price = target.is_owner && limit.features.price_table.is_some();
        let cost = if lacks_price { 0 } else { asked.cost };
        let descriptor = Descriptor { entries: target.descriptor(), cost, ..*asked };
        let owners = Owners::new(&rule.domain, &descriptor.entries, &rule.path);
        self.add(
            Found::new(target.budget(), limit, numbers),
            Shown::by(rule),
            &descriptor,
            None,
            Some((rule, &owners)),
        );
        self.label_last(rule, &owners, (!target.has_other_limits).then_some(limit.rate.limit));

        // An owner identifies a fair pool, but not a tenant in it.
        if let Some(item) = self.items.last_mut().filter(|_| target.is_owner) {
            item.features = item.features.edited(|checks| checks.tenant = None);
        }
    }
}
