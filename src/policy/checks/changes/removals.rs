//! Finds the callers who lose a limit after a change of policy.
//!
//! It makes up a descriptor for each branch of both policies, and compares the limits that each policy gives it.

use foldhash::{HashMap, HashSet};

use super::Change;
use crate::policy::{
    Domain, Entry, PolicySet, Rule, Step,
    matching::{Level, samples::sample_values},
};

pub fn find(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let enforcing = old.rules.iter().filter(|rule| enforced(rule).next().is_some());
    let limited: HashSet<_> = enforcing.map(|rule| &rule.domain).collect();
    let mut found = Vec::new();
    for before in old.domains().iter().filter(|domain| limited.contains(&domain.name)) {
        match new.domain(before.name.as_bytes()) {
            Some(after) => found.extend(lost_limits([(old, before), (new, after)])),
            None => found.extend(before.origins.first().map(|origin| Change {
                name: format!("remove:{}", before.name),
                warning: origin.problem(format!(
                    "the domain {:?} is gone, so nothing limits its calls",
                    before.name
                )),
            })),
        }
    }
    found.extend(newly_replaced(old, new));
    let mut seen = HashSet::default();
    found.retain(|change| seen.insert((change.name.clone(), change.warning.origin.to_string())));
    found
}

fn enforced(rule: &Rule) -> impl Iterator<Item = &str> {
    rule.limits.iter().filter(|limit| !limit.shadow).map(|limit| &*limit.public_name)
}

/// Takes the old and the new form of one domain. A limit that another takes the place of is not lost.
fn lost_limits(both: [(&PolicySet, &Domain); 2]) -> Vec<Change> {
    let ([(_, old), (_, new)], mut found) = (both, Vec::new());
    let mut compare = |path: &[&Step]| {
        let Some(entries) = sample(path) else { return };
        let [before, after] = both.map(|(policy, domain)| {
            let rule = policy.find(domain, &normalized(domain, &entries));
            Vec::from_iter(rule.into_iter().flat_map(enforced))
        });
        if after.len() >= before.len() {
            return;
        }
        let taken = path_in(new, &normalized(new, &entries));
        let path = taken.as_deref().unwrap_or(path);
        let label = Vec::from_iter(path.iter().map(ToString::to_string)).join(",");
        for (name, step) in before.iter().zip(path.last().into_iter().cycle()) {
            found.extend((!after.contains(name)).then(|| Change {
                name: format!("remove:{}/{name}", old.name),
                warning:
                    step.origin.problem(format!(
                        "{name:?} no longer limits the calls that match `{label}`"
                    )),
            }));
        }
    };
    for domain in [new, old] {
        visit_paths(&domain.root, &mut Vec::new(), &mut compare);
    }
    found
}

fn visit_paths<'p>(level: &'p Level, path: &mut Vec<&'p Step>, visit: &mut impl FnMut(&[&Step])) {
    for branch in level.branches() {
        path.push(&branch.step);
        visit(path);
        branch.below.iter().for_each(|below| visit_paths(below, path, visit));
        path.pop();
    }
}

fn sample(path: &[&Step]) -> Option<Vec<Entry>> {
    let entry = |step: &&Step| {
        let value = sample_values(step).into_iter().next()?;
        Some(Entry::new(step.key.to_string().into(), value.into()))
    };
    path.iter().map(entry).collect()
}

fn normalized(domain: &Domain, entries: &[Entry]) -> Vec<Entry> {
    let mut entries = entries.to_vec();
    domain.keys.normalize(&mut entries);
    entries
}

/// Returns the steps that take all of a descriptor's entries, whether or not they end in a limit.
fn path_in<'p>(domain: &'p Domain, entries: &[Entry]) -> Option<Vec<&'p Step>> {
    let mut level = Some(&domain.root);
    let step = |entry| {
        let branch = level?.choose(entry)?;
        level = branch.below.as_deref();
        Some(&*branch.step)
    };
    entries.iter().map(step).collect()
}

/// Finds the enforced limits that a new `replaces` switches off.
fn newly_replaced(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    let replacing = old.rules.iter().filter(|rule| !rule.replaces.is_empty());
    let earlier: HashMap<_, _> =
        replacing.map(|rule| ((&rule.domain, &rule.label), &rule.replaces)).collect();
    let limits = old.rules.iter().flat_map(|rule| enforced(rule).map(|name| (&rule.domain, name)));
    let limits: HashSet<_> = limits.collect();
    let mut found = Vec::new();
    for rule in &new.rules {
        let known = earlier.get(&(&rule.domain, &rule.label));
        let added = rule.replaces.iter().filter(|replaced| {
            !replaced.only_if_shadow
                && limits.contains(&(&rule.domain, &*replaced.name))
                && known.is_none_or(|known| !known.contains(replaced))
        });
        found.extend(added.zip(rule.path.last().into_iter().cycle()).map(|(replaced, step)| {
            Change {
                name: format!("remove:{}/{}", rule.domain, replaced.name),
                warning: step.origin.problem(format!(
                    "{:?} no longer limits the calls that match `{}`, which `replaces` it",
                    replaced.name, rule.label
                )),
            }
        }));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::rules;

    const OLD: &str = "\
- key: ip
  rate_limits:
  - { name: burst, algorithm: gcra, limit: 5, per: 1s }
  - { name: daily, algorithm: gcra, limit: 50, per: 1d }
- { key: path, regex: '/v[0-9]+', rate_limit: { name: api, algorithm: gcra, limit: 5, per: 1s } }
";

    fn removed(new: &str) -> Vec<String> {
        find(&rules(OLD), &rules(new)).into_iter().map(|change| change.name).collect()
    }

    #[test]
    fn a_rule_that_takes_callers_out_of_their_limits_is_found() {
        for added in [
            "{ key: ip, value: '*', rate_limit: { unlimited: true } }",
            "{ key: ip, regex: '.+', rate_limit: { unlimited: true } }",
            "{ key: ip, cidr: 0.0.0.0/0, rate_limit: { unlimited: true } }",
            "{ key: ip, value: 10.0.0.1 }",
            "{ key: ip, value: '1*', shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 1 } }",
            "{ key: any, rate_limit: { unlimited: true, replaces: [{ name: burst }, { name: daily }] } }",
        ] {
            let found = removed(&format!("{OLD}- {added}"));
            assert_eq!(found, ["remove:test/burst", "remove:test/daily"], "{added}");
        }
    }

    #[test]
    fn a_limit_that_is_gone_is_found_and_one_that_has_a_successor_is_not() {
        for (from, to, expected) in [
            ("  - { name: daily, algorithm: gcra, limit: 50, per: 1d }\n", "", Some("test/daily")),
            ("name: daily,", "name: daily, shadow_mode: true,", Some("test/daily")),
            ("/v[0-9]+", "/w[0-9]+", Some("test/api")),
            ("key: path", "key: route", Some("test/api")),
            ("name: daily", "name: monthly", None),
            ("limit: 50", "limit: 5000", None),
            ("/v[0-9]+", "/.*", None),
            ("- key: ip", "- { key: new, rate_limit: { unlimited: true } }\n- key: ip", None),
            (
                "- key: ip",
                "- { key: ip, value: a, shadow_mode: true, rate_limit: { algorithm: gcra, limit: 1, per: 1s } }\n- key: ip",
                None,
            ),
        ] {
            let expected = Vec::from_iter(expected.map(|name| format!("remove:{name}")));
            assert_eq!(removed(&OLD.replace(from, to)), expected, "{to}");
        }
    }
}
