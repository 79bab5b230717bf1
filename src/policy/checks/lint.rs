//! Warns about parts of a policy that are valid but cannot do what they appear to.

use std::sync::Arc;

use foldhash::HashSet;
use indexmap::IndexSet;
use ipnet::IpNet;

use crate::{
    features::{fair, shadows},
    policy::{
        Domain, INSTRUCTION_KEYS, Pattern, PolicySet, Problem, Step, ValueSource,
        keys::{KeyType, caseless, holds_ipv4_callers},
        matching::{Level, wildcard_matches},
        problem::suggest,
    },
};

/// Each pattern is compared with at most this many earlier ones on its level, to keep the time linear.
const MAX_COMPARED: usize = 64;

pub fn lint(policy: &PolicySet) -> Vec<Problem> {
    let mut warnings = Vec::new();
    for domain @ Domain { root, .. } in policy.domains() {
        warnings.extend(unused_keys(policy, domain));
        warnings.extend(embedded_networks(policy, domain));
        warnings.extend(patterns_in_another_case(policy, domain));
        warnings.extend(shadows::lint(policy, domain));
        let is_reserved = |step: &&Step| INSTRUCTION_KEYS.contains(&&*step.key);
        let reserved = root.steps().filter(is_reserved);
        warnings.extend(reserved.map(|step| {
            step.origin
                .problem("this rule can never match: its key settles reservations, or gives an amount, a status or a pause")
        }));
        find_unreachable(root, &mut warnings);
    }
    warnings.extend(fair::lint(policy));
    let limits = policy
        .rules
        .iter()
        .flat_map(|rule| rule.limits.iter().map(move |limit| (&*rule.domain, limit)));
    let names: HashSet<_> =
        limits.filter_map(|(domain, limit)| Some((domain, limit.name.as_deref()?))).collect();
    for rule in &policy.rules {
        let replaced = rule.replaces.iter().map(|replaced| &*replaced.name);
        let missing = replaced.filter(|name| !names.contains(&(&*rule.domain, *name)));
        for (name, step) in missing.zip(rule.path.last().into_iter().cycle()) {
            let known =
                names.iter().filter(|(domain, _)| *domain == &*rule.domain).map(|(_, name)| *name);
            let mut known: Vec<_> = known.take(MAX_COMPARED).collect();
            known.sort_unstable();
            let hint = suggest(name, known.into_iter());
            warnings.push(step.origin.problem(format!(
                "`replaces` names {name:?}, which no limit here is called: {hint}"
            )));
        }
    }
    warnings
}

/// Warns about patterns in a letter case that their key's values never have.
fn patterns_in_another_case(policy: &PolicySet, domain: &Domain) -> Vec<Problem> {
    let filled_by = |wanted| -> HashSet<_> {
        let entries = domain.requests.iter().flat_map(|item| &item.entries);
        entries.filter(|(_, source)| *source == wanted).map(|(key, _)| &key[..]).collect()
    };
    let (methods, hosts) = (filled_by(ValueSource::Method), filled_by(ValueSource::Host));
    let is_folded = |letter: char| {
        !letter.is_ascii() && caseless::normalize(letter.to_string().as_bytes()).is_some()
    };
    let warn = |step: &Arc<Step>| {
        let (key, text) = (step.key.as_bytes(), step.pattern_text());
        let spelling = match (&step.pattern, step.key_type) {
            (Pattern::Regex(..), Some(KeyType::Caseless))
                if text.contains(is_folded) && !text.contains("(?u") =>
            {
                "`caseless` folds values before a `regex` sees them"
            }
            (Pattern::Regex(..), _) | (_, Some(_)) => return None,
            _ if methods.contains(key) && text.contains(char::is_lowercase) => {
                "`$method` is in capitals"
            }
            _ if hosts.contains(key) && text.contains(char::is_uppercase) => {
                "`$host` is in lower case"
            }
            _ => return None,
        };
        Some(step.origin.problem(format!("`{step}` has letters that can never match: {spelling}")))
    };
    let rules = policy.rules.iter().filter(|rule| rule.domain == domain.name);
    rules.flat_map(|rule| &rule.path).filter_map(warn).collect()
}

/// Warns about names in `keys` that no rule uses. A misspelt name leaves the real key without normalization,
/// so callers could evade its limits by respelling a value.
fn unused_keys(policy: &PolicySet, domain: &Domain) -> Vec<Problem> {
    let Some(origin) = domain.origins.first().filter(|_| !domain.keys.is_empty()) else {
        return Vec::new();
    };
    let rules = policy.rules.iter().filter(|rule| rule.domain == domain.name);
    let used: IndexSet<_> = rules.flat_map(|rule| &rule.path).map(|step| &*step.key).collect();
    let is_used = |name: &&str| {
        used.iter()
            .any(|key| key == name || key.contains('*') && wildcard_matches(key, name.as_bytes()))
    };
    let warn = |name| {
        let hint = suggest(name, used.iter().copied());
        origin.problem(format!("`keys` declares {name:?}, which no rule with a limit has: {hint}"))
    };
    domain.keys.declared_names().filter(|name| !is_used(name)).map(warn).collect()
}

/// Warns about IPv6 networks such as `2002::/16`. Their callers are matched by an embedded IPv4 address, so
/// the rule would never see them.
fn embedded_networks(policy: &PolicySet, domain: &Domain) -> Vec<Problem> {
    let is_embedded = |step: &&Arc<Step>| {
        matches!(
            (step.key_type, &step.pattern),
            (Some(KeyType::Address(_)), Pattern::Cidr(IpNet::V6(network), _)) if holds_ipv4_callers(*network)
        )
    };
    let rules = policy.rules.iter().filter(|rule| rule.domain == domain.name);
    let steps = rules.flat_map(|rule| &rule.path).filter(is_embedded);
    let cause = "callers in this network are matched by the IPv4 address that they carry: \
                 give the rule an IPv4 network";
    steps.map(|step| step.origin.problem(cause)).collect()
}

fn find_unreachable(level: &Level, warnings: &mut Vec<Problem>) {
    let mut earlier = Vec::<&Step>::new();
    let patterns = level
        .steps()
        .filter(|step| matches!(step.pattern, Pattern::Wildcard(_) | Pattern::Regex(..)));
    for step in patterns.chain(level.steps().filter(|step| matches!(step.pattern, Pattern::Any))) {
        if let Some(winner) =
            earlier.iter().find(|other| other.key == step.key && covers(other, step))
        {
            let cause = format!(
                "`{step}` can never match: `{winner}` at {} takes every value first",
                winner.origin
            );
            warnings.push(step.origin.problem(cause));
        } else if earlier.len() < MAX_COMPARED && !matches!(step.pattern, Pattern::Any) {
            earlier.push(step);
        }
    }
    level.levels_below().for_each(|below| find_unreachable(below, warnings));
}

fn covers(earlier: &Step, later: &Step) -> bool {
    match (&earlier.pattern, &later.pattern) {
        (Pattern::Regex(_, text), _) => &**text == ".*",
        (Pattern::Wildcard(text), Pattern::Wildcard(other)) => {
            wildcard_matches(text, other.as_bytes())
        }
        (Pattern::Wildcard(text), _) => text.bytes().all(|byte| byte == b'*'),
        _ => false,
    }
}
