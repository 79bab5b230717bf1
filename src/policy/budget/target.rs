//! Finds the budget that an operator names, by a whole descriptor or by its owner.
//!
//! To name a budget by its owner, the operator gives the limit's name and only the entries in its `by`, in
//! any order.

mod customer;

use bytes::Bytes;

use super::scope::keys_of;
use crate::policy::{
    BudgetKey, Domain, Entry, Limit, Owners, Pattern, PolicySet, Rule,
    matching::{Branch, Level},
};

/// The maximum number of limits that an error message lists.
const MAX_LISTED: usize = 8;

/// One limit's budget for one owner.
pub struct Target<'p> {
    pub rule: &'p Rule,
    pub limit: &'p Limit,
    /// The entries of the whole descriptor or of the owner, normalized by the domain's `keys`.
    pub entries: Vec<Entry>,
    pub is_owner: bool,
    /// Whether other rules apply a different rate to the same budget, as pricing plans do.
    pub has_other_limits: bool,
}

/// How to interpret a target's entries.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    /// As a whole descriptor if its rule has the limit, and otherwise as an owner.
    Either,
    Owner,
}

impl<'p> Target<'p> {
    /// An empty `name` selects the rule's first limit.
    fn in_rule(rule: &'p Rule, entries: Vec<Entry>, name: &str) -> Option<Self> {
        let limit = rule.limits.iter().find(|limit| name.is_empty() || limit.is_named(name))?;
        Some(Self { rule, limit, entries, is_owner: false, has_other_limits: false })
    }

    /// Returns `None` unless the entries have exactly the keys in the limit's `by`.
    fn of_owner(rule: &'p Rule, limit: &'p Limit, entries: &[Entry]) -> Option<Self> {
        let keys = owner_keys(rule, limit);
        let mut unused: Vec<_> = entries.iter().collect();
        let mut take = |key: &str| {
            let position = unused.iter().position(|entry| entry.key == key)?;
            Some(unused.remove(position).clone())
        };
        let entries = keys.into_iter().map(|(_, key)| take(key)).collect::<Option<_>>()?;
        unused.is_empty().then_some(Self {
            rule,
            limit,
            entries,
            is_owner: true,
            has_other_limits: false,
        })
    }

    /// Returns each limit with this name whose descriptor (or owner, if `is_owner`) has the same keys as
    /// `entries`. This is for entries whose values are digests of secrets, which cannot be matched to a rule.
    pub fn all_with_keys(
        policy: &'p PolicySet,
        domain: &str,
        entries: &[Entry],
        name: &str,
        is_owner: bool,
    ) -> impl Iterator<Item = Self> {
        let rules = policy.rules.iter().filter(move |rule| *rule.domain == *domain);
        rules.filter_map(move |rule| {
            if is_owner {
                let mut named =
                    rule.limits.iter().filter(|limit| name.is_empty() || limit.is_named(name));
                return named.find_map(|limit| Self::of_owner(rule, limit, entries));
            }
            let keys = rule.path.iter().map(|step| step.key.as_bytes());
            let has_keys = keys.eq(entries.iter().map(|entry| &entry.key[..]));
            has_keys.then(|| Self::in_rule(rule, entries.to_vec(), name))?
        })
    }

    pub fn has_secrets(&self) -> bool {
        self.entries.iter().any(|entry| self.rule.secrets.covers(&entry.key))
    }

    pub fn budget(&self) -> BudgetKey {
        Owners::new(&self.rule.domain, &self.descriptor(), &self.rule.path).key(self.limit)
    }

    /// Returns a descriptor that is charged to this budget. For an owner, values outside `by` are empty, and
    /// the rule's regex groups are appended as extra entries.
    pub fn descriptor(&self) -> Vec<Entry> {
        if !self.is_owner {
            return self.entries.clone();
        }
        let blank = |key: &str| Entry::new(key.to_owned().into(), Bytes::new());
        let mut all: Vec<_> = keys_of(&self.rule.path).into_iter().map(blank).collect();
        if self.limit.scope.by.is_none() {
            all.truncate(self.rule.path.len());
        }
        let positions = owner_keys(self.rule, self.limit).into_iter();
        for ((position, _), entry) in positions.zip(&self.entries) {
            all[position] = entry.clone();
        }
        all
    }

    /// For a target named by a whole descriptor, whether other descriptors may share its budget. Descriptors
    /// that differ only in their billing date do not count.
    pub fn may_share_budget(&self) -> bool {
        let owning = owner_keys(self.rule, self.limit).into_iter().map(|(position, _)| position);
        let all = (0..self.entries.len())
            .filter(|&at| self.limit.features.anchor_entry != Some(at as u8));
        self.limit.budget_name().is_some() || self.rule.shares_threshold || !owning.eq(all)
    }
}

impl PolicySet {
    /// Finds the budget that `entries` and a limit's `name` refer to. The error says what to give instead.
    pub fn target(
        &self,
        domain: &str,
        mut entries: Vec<Entry>,
        name: &str,
        naming: Naming,
    ) -> Result<Target<'_>, String> {
        let domain = self.domain(domain.as_bytes()).ok_or("`domain` is not in the policy")?;
        domain.keys.normalize(&mut entries);
        let [rule, shadow] = <[_; 2]>::from(self.find_with_shadow(domain, &entries))
            .map(|rule| rule.filter(|rule| !rule.limits.is_empty() && naming == Naming::Either));
        let in_rule = |rule| Target::in_rule(rule, entries.clone(), name);
        if let Some(target) = rule.and_then(in_rule).or_else(|| shadow.and_then(in_rule)) {
            return Ok(target);
        }
        if name.is_empty() {
            return Err(match naming {
                Naming::Owner => "an owner needs the `name` of its limit".into(),
                Naming::Either => {
                    "`entries`: no rule with a limit matches. For an owner, give its limit's `name`"
                        .into()
                }
            });
        }
        self.owner(domain, &entries, name)?.ok_or_else(|| self.why_no_owner(domain, rule, name))
    }

    fn owner(
        &self,
        domain: &Domain,
        entries: &[Entry],
        name: &str,
    ) -> Result<Option<Target<'_>>, String> {
        let mut rules = Vec::new();
        for root in domain.live_root.iter().chain([&domain.root]) {
            reachable_rules(root, entries, &mut rules);
        }
        let mut found = Vec::new();
        for rule in rules.into_iter().map(|id| &self.rules[id]) {
            let named = rule.limits.iter().filter(|limit| limit.is_named(name));
            found.extend(named.filter_map(|limit| Target::of_owner(rule, limit, entries)));
        }
        if found.iter().any(|target| !target.limit.shadow) {
            found.retain(|target| !target.limit.shadow);
        }
        let Some(first) = found.first() else { return Ok(None) };
        let place = |target: &Target| (target.budget(), target.limit.store);
        let first_place = place(first);
        if let Some(other) = found.iter().find(|other| place(other) != first_place) {
            return Err(format!(
                "{name} is one budget under the rule `{}` and another under `{}`: give a whole descriptor",
                first.rule.label, other.rule.label
            ));
        }
        let has_other_limits = found.iter().any(|other| other.limit.rate != first.limit.rate);
        Ok(Some(Target { has_other_limits, ..found.swap_remove(0) }))
    }

    /// Builds the error for a target that was not found. `matched` is the rule that the entries match as a
    /// whole descriptor, if any.
    fn why_no_owner(&self, domain: &Domain, matched: Option<&Rule>, name: &str) -> String {
        let rules = || self.rules.iter().filter(|rule| rule.domain == domain.name);
        let named = rules()
            .find_map(|rule| Some((rule, rule.limits.iter().find(|limit| limit.is_named(name))?)));
        if let Some((rule, limit)) = named {
            let keys: Vec<_> = owner_keys(rule, limit).into_iter().map(|(_, key)| key).collect();
            let owner = match keys.is_empty() {
                true => "which has no entries".to_owned(),
                false => format!("which has the keys {}", keys.join(", ")),
            };
            return format!(
                "`entries`: give a descriptor that {name} limits, or one of its owners, {owner}"
            );
        }
        let limits: Vec<_> = match matched {
            Some(rule) => rule.limits.iter().collect(),
            None => rules().flat_map(|rule| &*rule.limits).collect(),
        };
        let names: indexmap::IndexSet<_> = limits.iter().map(|limit| &*limit.public_name).collect();
        let more = if names.len() > MAX_LISTED { " and others" } else { "" };
        let listed: Vec<_> = names.into_iter().take(MAX_LISTED).collect();
        format!("`name` must be one of {}{more}", listed.join(", "))
    }

    /// Returns an error message if the entry is a network in which each address has its own budget, so that
    /// no caller would use the target's budget.
    pub fn why_no_caller(&self, target: &Target, entry: &Entry) -> Option<String> {
        let step = target.rule.path.iter().find(|step| entry.key == *step.key)?;
        let is_shared = target.is_owner && step.share_threshold;
        if is_shared || matches!(step.pattern, Pattern::Exact(_)) {
            return None;
        }
        let keys = &self.domain(target.rule.domain.as_bytes())?.keys;
        keys.is_wider_than_a_caller(entry, matches!(step.pattern, Pattern::Cidr(..))).then(|| {
            format!(
                "the value of `{}` is a network, but each address in it has its own budget: \
                 name one, or give the network a rule with `cidr`",
                step.key
            )
        })
    }
}

/// Returns the keys that identify a limit's owner, each with its position among the rule's keys and groups.
pub fn owner_keys<'p>(rule: &'p Rule, limit: &Limit) -> Vec<(usize, &'p str)> {
    let keys = keys_of(&rule.path);
    match &limit.scope.by {
        Some(by) => by.iter().map(|&at| (usize::from(at), keys[usize::from(at)])).collect(),
        None => keys.into_iter().enumerate().take(rule.path.len()).collect(),
    }
}

/// Collects the rules that a descriptor could match if it has these entries and any values for its other
/// keys.
fn reachable_rules(level: &Level, entries: &[Entry], rules: &mut Vec<usize>) {
    let can_match = |branch: &&Branch| {
        let mut given = entries.iter().filter(|entry| entry.key == *branch.step.key).peekable();
        given.peek().is_none()
            || given.any(|entry| {
                branch.step.shared_pattern().is_some_and(|pattern| entry.value == pattern)
                    || level.choose(entry).is_some_and(|chosen| std::ptr::eq(chosen, *branch))
            })
    };
    for branch in level.branches().iter().filter(can_match) {
        rules.extend(branch.rule);
        if let Some(below) = &branch.below {
            reachable_rules(below, entries, rules);
        }
    }
}
