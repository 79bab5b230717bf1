//! Finds all the budgets of one customer, who is named by some entries.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{Target, owner_keys, reachable_rules};
use crate::policy::{Domain, Entry, PolicySet, Rule};

pub struct CustomerBudgets<'p> {
    pub targets: Vec<Target<'p>>,
    /// The limits that have several budgets for this customer, each with the keys that would pick one.
    pub incomplete: Vec<(Arc<str>, Vec<&'p str>)>,
    /// Whether there are more limits than these.
    pub is_cut: bool,
}

impl PolicySet {
    /// Returns the limits of the rule that `entries` match, and each other limit whose owner has some of their
    /// keys, up to `most` in all. The entries must be normalized.
    pub fn budgets_of(
        &self,
        domain: &Domain,
        entries: &[Entry],
        most: usize,
    ) -> CustomerBudgets<'_> {
        let mut found = IndexMap::new();
        for rule in <[_; 2]>::from(self.find_with_shadow(domain, entries)).into_iter().flatten() {
            for name in rule.limits.iter().map(|limit| &limit.public_name) {
                let target = Target::in_rule(rule, entries.to_vec(), name);
                found.entry(name).or_insert(target.ok_or_else(Vec::new));
            }
        }
        let mut reachable = Vec::new();
        for root in domain.live_root.iter().chain([&domain.root]) {
            reachable_rules(root, entries, &mut reachable);
        }
        let rules = reachable.into_iter().map(|id| &self.rules[id]);
        for (rule, limit) in rules.flat_map(|rule| rule.limits.iter().map(move |own| (rule, own))) {
            let keys = owner_keys(rule, limit);
            let is_owners = |entry: &&Entry| keys.iter().any(|(_, key)| entry.key == *key);
            let own = Vec::from_iter(entries.iter().filter(is_owners).cloned());
            if !own.is_empty() && found.len() <= most {
                found.entry(&limit.public_name).or_insert_with(|| {
                    let target = self.owner(domain, &own, &limit.public_name).ok().flatten();
                    target.ok_or_else(|| missing_keys(rule, entries))
                });
            }
        }
        let (mut targets, mut incomplete, is_cut) = (Vec::new(), Vec::new(), found.len() > most);
        for (name, outcome) in found.into_iter().take(most) {
            match outcome {
                Ok(target) => targets.push(target),
                Err(keys) => incomplete.push((name.clone(), keys)),
            }
        }
        CustomerBudgets { targets, incomplete, is_cut }
    }
}

fn missing_keys<'p>(rule: &'p Rule, entries: &[Entry]) -> Vec<&'p str> {
    let keys = rule.path.iter().map(|step| &*step.key);
    keys.filter(|&key| entries.iter().all(|entry| entry.key != key)).collect()
}
