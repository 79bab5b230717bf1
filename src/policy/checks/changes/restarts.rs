//! Finds the budgets whose usage would restart from zero after a change of policy.

use foldhash::{HashMap, HashSet};

use super::Change;
use crate::{
    algorithm::Kind,
    policy::{
        Entry, Limit, PolicySet, Rule, budget::scope::groups, keys::KeyType,
        matching::samples::sample_values,
    },
    time::Micros,
};

/// Everything that determines which budget a limit charges.
#[derive(PartialEq)]
struct Identity<'p> {
    domain: &'p str,
    budget: Option<&'p str>,
    pool_tag: u128,
    kind: Kind,
    window: Option<String>,
    shadow: bool,
    store: Option<&'p str>,
    /// Each key or regex group that identifies an owner, with its pattern if it has `share_threshold`.
    owners: Vec<(&'p str, Option<&'p str>)>,
    types: Vec<Option<KeyType>>,
}

impl<'p> Identity<'p> {
    fn of(policy: &'p PolicySet, rule: &'p Rule, limit: &'p Limit) -> Self {
        let steps = rule.path.iter().map(|step| (&*step.key, step.shared_pattern()));
        let owners: Vec<_> = match &limit.scope.by {
            None => steps.collect(),
            Some(by) => {
                let all: Vec<_> =
                    steps.chain(groups(&rule.path).map(|(_, name)| (name, None))).collect();
                by.iter().map(|&position| all[usize::from(position)]).collect()
            }
        };
        let keys = policy.keys_of(rule.domain.as_bytes());
        let kind = limit.rate.algorithm.kind();
        let window = || {
            limit
                .features
                .calendar
                .as_ref()
                .map_or(limit.rate.period.to_string(), ToString::to_string)
        };
        Self {
            domain: &rule.domain,
            budget: limit.scope.name.as_deref(),
            pool_tag: limit.scope.pool_tag,
            kind,
            window: (!kind.has_permits()).then(window),
            shadow: limit.shadow,
            store: limit.store.map(|position| &*policy.stores[position].name),
            types: owners.iter().map(|(key, _)| keys?.type_of(key.as_bytes())).collect(),
            owners,
        }
    }

    fn changes_from(&self, old: &Self) -> Vec<&'static str> {
        let changes = [
            (self.domain != old.domain, "`domain`"),
            (self.budget != old.budget, "`budget`"),
            (self.budget == old.budget && self.pool_tag != old.pool_tag, "`fair`"),
            (self.kind != old.kind, "kind of algorithm"),
            (self.window != old.window, "period"),
            (self.shadow != old.shadow, "`shadow_mode`"),
            (self.store != old.store, "`store`"),
            (self.owners != old.owners, "`key`, `by` or `share_threshold`"),
            (self.owners == old.owners && self.types != old.types, "`keys`"),
        ];
        changes.into_iter().filter_map(|(differs, name)| differs.then_some(name)).collect()
    }
}

/// Returns a warning for each limit that replaces an old one but has a different budget identity. Limits that
/// are only added or only removed are left out.
pub fn find(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let by_label: HashMap<_, _> =
        old.rules.iter().map(|rule| ((&rule.domain, &rule.label), rule)).collect();
    let labels: HashSet<_> = new.rules.iter().map(|rule| (&rule.domain, &rule.label)).collect();
    let is_gone = |rule: &&Rule| {
        !labels.contains(&(&rule.domain, &rule.label)) && rule_for_callers_of(rule, new).is_none()
    };
    let gone: HashMap<_, _> =
        old.rules.iter().filter(is_gone).map(|rule| (fingerprint(rule), rule)).collect();
    let mut found = Vec::new();
    for rule in &new.rules {
        let same = by_label.get(&(&rule.domain, &rule.label)).copied();
        // A new shadow rule applies beside the live one, and so replaces no budgets.
        if same.is_none()
            && rule.limits.iter().all(Limit::is_added_shadow)
            && rule_for_callers_of(rule, new).is_some_and(|live| live.id != rule.id)
        {
            continue;
        }
        let renamed = || gone.get(&fingerprint(rule)).copied();
        let Some((before, step)) =
            same.or_else(|| rule_for_callers_of(rule, old)).or_else(renamed).zip(rule.path.last())
        else {
            continue;
        };
        let was: Vec<_> =
            before.limits.iter().map(|limit| Identity::of(old, before, limit)).collect();
        let is: Vec<_> = rule.limits.iter().map(|limit| Identity::of(new, rule, limit)).collect();
        for (limit, identity) in
            rule.limits.iter().zip(&is).filter(|(_, identity)| !was.contains(identity))
        {
            let lost = was.iter().filter(|earlier| !is.contains(earlier));
            if let Some(changes) =
                lost.map(|earlier| identity.changes_from(earlier)).min_by_key(Vec::len)
            {
                // A policy does not say which stores are PostgreSQL, but it is seldom the default one.
                let may_have_credit =
                    identity.kind.has_window_totals() && was.iter().any(|old| old.store.is_some());
                let credit =
                    if may_have_credit { ", and without any credit that they have" } else { "" };
                let warning = step.origin.problem(format!(
                    "the budgets of {:?} under `{}` start afresh, because of a change of {}{credit}",
                    limit.public_name,
                    rule.label,
                    changes.join(" and ")
                ));
                let name = format!("restart:{}/{}", rule.domain, limit.public_name);
                found.push(Change { name, warning });
            }
        }
    }
    found
}

/// Summarizes a rule's limits, to recognize the rule after its domain or keys are renamed.
fn fingerprint(rule: &Rule) -> Vec<(Option<&str>, Kind, u64, Micros)> {
    let limits = rule.limits.iter();
    limits
        .map(|limit| {
            (
                limit.name.as_deref(),
                limit.rate.algorithm.kind(),
                limit.rate.limit,
                limit.rate.period,
            )
        })
        .collect()
}

/// Returns the rule in `other` that this rule's callers would match, judging by one sample descriptor.
fn rule_for_callers_of<'p>(rule: &Rule, other: &'p PolicySet) -> Option<&'p Rule> {
    let entries = rule.path.iter().map(|step| {
        let value = sample_values(step).into_iter().next().unwrap_or_default();
        Entry::new(step.key.to_string().into(), value.into())
    });
    other.find(other.domain(rule.domain.as_bytes())?, &entries.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::rules;

    const OLD: &str = "- { key: k, rate_limits: [{ algorithm: gcra, limit: 5, per: 1d, budget: b, shadow_mode: true }] }";

    #[test]
    fn only_a_change_of_identity_is_warned_of() {
        for (from, to, cause) in [
            ("limit: 5", "limit: 9", None),
            ("gcra", "token_bucket", None),
            ("[{", "[{ unit: day, requests_per_unit: 1 }, {", None),
            ("key: k", "key: k, value: v", None),
            ("budget: b", "budget: c", Some("`budget`")),
            ("key: k", "key: j", Some("`key`, `by` or `share_threshold`")),
            ("- {", "- key: x\n---\ndomain: Test\ndescriptors:\n- {", Some("`domain`")),
            ("gcra", "sliding_log", Some("kind of algorithm")),
            ("1d", "1h", Some("period")),
            ("true", "false", Some("`shadow_mode`")),
            ("budget: b", "budget: b, store: far", Some("`store`")),
            (
                "key: k",
                "key: k, value: v*, share_threshold: true",
                Some("`key`, `by` or `share_threshold`"),
            ),
            ("}] }", "}] }\nkeys: { k: { type: caseless } }", Some("`keys`")),
        ] {
            let found = find(&rules(OLD), &rules(&OLD.replace(from, to)));
            let causes =
                found.iter().map(|one| one.warning.cause.rsplit("change of ").next().unwrap());
            assert_eq!(causes.collect::<Vec<_>>(), Vec::from_iter(cause), "{to}");
        }
    }

    #[test]
    fn a_shadow_rule_beside_a_live_one_restarts_nothing() {
        let live = "- { key: k, rate_limit: { algorithm: gcra, limit: 5, per: 1d } }";
        for pattern in ["value: 'bot-*'", "regex: 'bot-.+'", "cidr: 10.0.0.0/8"] {
            let shadow = "rate_limit: { algorithm: gcra, limit: 1, per: 1d, shadow_mode: true }";
            let new = rules(&format!("{live}\n- {{ key: k, {pattern}, {shadow} }}"));
            assert!(find(&rules(live), &new).is_empty(), "{pattern}");
        }
    }
}
