//! Finds the callers who lose a limit after a change of policy.
//!
//! It makes up a descriptor for each way through both policies, and compares the limits that each policy gives it.

use std::ptr;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::Change;
use crate::policy::{
    Domain, Entry, PolicySet, Rule, Step, digest,
    matching::{Branch, Level, representatives::representatives},
    requests,
};

pub fn find(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let enforcing = old.rules.iter().filter(|rule| enforced(rule).next().is_some());
    let limited: HashSet<_> = enforcing.map(|rule| &rule.domain).collect();
    let mut found = Vec::new();
    for before in old.domains().iter().filter(|domain| limited.contains(&domain.name)) {
        match new.domain(before.name.as_bytes()) {
            Some(after) => {
                let both = [(old, before), (new, after)];
                let mut walk =
                    Walk { both, entries: Vec::new(), steps: Vec::new(), found: &mut found };
                walk.visit(live_root(before), Some(live_root(after)));
                found.extend(out_of_the_gates_reach(both));
            }
            None => found.extend(before.origins.first().map(|origin| Change {
                name: format!("remove:{}", before.name),
                warning: origin.problem(format!(
                    "the domain {:?} is gone, so nothing limits its calls",
                    before.name
                )),
            })),
        }
    }
    found.extend(newly_replaced(old, new).into_iter().chain(newly_optional(old, new)));
    let mut seen = HashSet::default();
    found.retain(|change| seen.insert((change.name.clone(), change.warning.origin.to_string())));
    found
}

fn enforced(rule: &Rule) -> impl Iterator<Item = &str> {
    let limits = rule.limits.iter().filter(|limit| !limit.shadow && !limit.is_free());
    limits.map(|limit| &*limit.public_name)
}

fn live_root(domain: &Domain) -> &Level {
    domain.live_root.as_ref().unwrap_or(&domain.root)
}

/// The old and the new form of one domain.
type Both<'p> = [(&'p PolicySet, &'p Domain); 2];

struct Walk<'p, 'f> {
    both: Both<'p>,
    /// The descriptor so far.
    entries: Vec<Entry>,
    /// The step that takes each of those entries: the new policy's if it has one, and else the old one's.
    steps: Vec<&'p Step>,
    found: &'f mut Vec<Change>,
}

impl<'p> Walk<'p, '_> {
    fn visit(&mut self, old: &'p Level, new: Option<&'p Level>) {
        let mut by_key = IndexMap::<&str, [Vec<&Step>; 2]>::new();
        for (side, level) in [new, Some(old)].into_iter().enumerate() {
            for step in level.into_iter().flat_map(Level::steps) {
                by_key.entry(&step.key).or_default()[side].push(step);
            }
        }
        let ([(_, old_domain), (_, new_domain)], mut visited) = (self.both, HashSet::default());
        for (key, steps) in &by_key {
            let all = representatives(steps);
            for value in all.values {
                let entry = Entry::new(key.to_string().into(), value.into());
                let Some(before) = choose(old_domain, old, &entry) else { continue };
                let after = new.and_then(|level| choose(new_domain, level, &entry));
                self.entries.push(entry);
                self.steps.push(&after.unwrap_or(before).step);
                self.compare();
                if let Some(below) = &before.below
                    && visited.insert((ptr::from_ref(before), after.map(ptr::from_ref)))
                {
                    self.visit(below, after.and_then(|branch| branch.below.as_deref()));
                }
                self.entries.pop();
                self.steps.pop();
            }
            let first = steps.iter().flatten().next().filter(|_| !all.is_complete);
            self.found.extend(first.map(|step| Change {
                name: format!("unchecked:{}/{key}", old_domain.name),
                warning: step.origin.problem(format!(
                    "the patterns of {key:?} have changed, and are too complex to check that no caller loses a limit"
                )),
            }));
        }
    }

    /// A limit that another takes the place of is not lost.
    fn compare(&mut self) {
        let [before, after] = self.both.map(|(policy, domain)| {
            let mut entries = self.entries.clone();
            domain.keys.normalize(&mut entries);
            Vec::from_iter(policy.find(domain, &entries).into_iter().flat_map(enforced))
        });
        let Some(step) = self.steps.last().filter(|_| after.len() < before.len()) else { return };
        let (domain, example) = (&self.both[0].1.name, self.shown_entries());
        self.found.extend(before.iter().filter(|name| !after.contains(name)).map(|name| Change {
            name: format!("remove:{domain}/{name}"),
            warning:
                step.origin.problem(format!("{name:?} no longer limits calls such as `{example}`")),
        }));
    }

    /// A value is made from the policies' patterns, so it is hidden if either policy makes its key secret.
    fn shown_entries(&self) -> String {
        let show = |Entry { key, value, .. }: &Entry| {
            let is_secret = self.both.iter().any(|(_, domain)| domain.secrets.covers(key));
            let value = if is_secret { digest(value) } else { value.escape_ascii().to_string() };
            format!("{}={value}", String::from_utf8_lossy(key))
        };
        Vec::from_iter(self.entries.iter().map(show)).join(",")
    }
}

fn choose<'p>(domain: &Domain, level: &'p Level, entry: &Entry) -> Option<&'p Branch> {
    level.choose(domain.keys.normalized(entry).as_ref().unwrap_or(entry))
}

/// Finds the limits that are still in the policy, but that an item of `requests` no longer reaches in the same way.
fn out_of_the_gates_reach(both: Both) -> Vec<Change> {
    let [before, after] = both.map(|(policy, domain)| {
        let mut items = HashMap::<&str, Vec<_>>::default();
        for item in &domain.requests {
            let names = requests::reachable(item, domain)
                .into_iter()
                .flat_map(|id| enforced(&policy.rules[id]));
            names.for_each(|name| items.entry(name).or_default().push(item));
        }
        items
    });
    let is_lost = |name: &&str| {
        let [before, after] =
            [&before, &after].map(|items| items.get(name).map_or(&[][..], Vec::as_slice));
        before.iter().any(|old| !after.iter().any(|new| new.covers(old)))
    };
    let (new, domain) = both[1];
    let rules = new.rules.iter().filter(|rule| rule.domain == domain.name);
    let lost = rules.flat_map(|rule| enforced(rule).filter(is_lost).map(move |name| (rule, name)));
    let cause =
        "may no longer limit the gate's calls, because an item of `requests` has changed or gone";
    lost.filter_map(|(rule, name)| removal(rule, name, cause)).collect()
}

/// Finds the enforced limits that another descriptor's quota can now stand in for.
fn newly_optional(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let required = old.rules.iter().filter(|rule| !rule.quota_mode);
    let required: HashSet<_> = required.map(|rule| (&rule.domain, &rule.label)).collect();
    let changed = new
        .rules
        .iter()
        .filter(|rule| rule.quota_mode && required.contains(&(&rule.domain, &rule.label)));
    let cause = "is now in `quota_mode`, so it no longer limits a call that has another quota left";
    changed
        .flat_map(|rule| enforced(rule).filter_map(move |name| removal(rule, name, cause)))
        .collect()
}

fn removal(rule: &Rule, name: &str, cause: &str) -> Option<Change> {
    let warning = rule.path.last()?.origin.problem(format!("{name:?} {cause}"));
    Some(Change { name: format!("remove:{}/{name}", rule.domain), warning })
}

/// Finds the enforced limits that a `replaces` now switches off, because it is new or the limit has been renamed.
fn newly_replaced(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let earlier: HashMap<_, _> =
        old.rules.iter().map(|rule| ((&rule.domain, &rule.label), rule)).collect();
    // The names that the enforced limits had, by their domain and their new name.
    let mut old_names = HashMap::<_, HashSet<&str>>::default();
    for rule in &new.rules {
        let Some(before) = earlier.get(&(&rule.domain, &rule.label)) else { continue };
        let only_in =
            |one, other| enforced(one).filter(move |name| enforced(other).all(|own| own != *name));
        let renamed = only_in(rule, before).zip(only_in(before, rule));
        for (name, old_name) in renamed {
            old_names.entry((&rule.domain, name)).or_default().insert(old_name);
        }
    }
    for rule in &old.rules {
        for name in enforced(rule) {
            old_names.entry((&rule.domain, name)).or_default().insert(name);
        }
    }
    let mut found = Vec::new();
    for rule in &new.rules {
        let known =
            earlier.get(&(&rule.domain, &rule.label)).map_or(&[][..], |rule| &rule.replaces);
        let is_known =
            |name: &str| known.iter().any(|own| *own.name == *name && !own.only_if_shadow);
        let added = rule.replaces.iter().filter(|replaced| {
            let mut names = old_names.get(&(&rule.domain, &*replaced.name)).into_iter().flatten();
            !replaced.only_if_shadow && names.any(|name| !is_known(name))
        });
        let cause = || {
            format!("no longer limits the calls that match `{}`, which `replaces` it", rule.label)
        };
        found.extend(added.filter_map(|replaced| removal(rule, &replaced.name, &cause())));
    }
    found
}

#[cfg(test)]
mod tests;
