//! Makes up callers for a scenario, and the times of their calls.

use anyhow::{Result, ensure};
use fastrand::Rng;

use crate::{
    limiter::{Descriptor, Request},
    policy::{Entry, Limit, Pattern, PolicySet, Rule, Step},
    time::Micros,
};

const MAX_RULES: usize = 100;

/// Returns the rules with a limit that passes `is_wanted`, or just the one of them labelled `only`. `what`
/// describes such a limit for the error message, as in "a limit".
pub fn rules<'p>(
    policy: &'p PolicySet,
    only: Option<&str>,
    what: &str,
    is_wanted: fn(&Limit) -> bool,
) -> Result<Vec<&'p Rule>> {
    let wanted = |rule: &&Rule| {
        rule.limits.iter().any(is_wanted) && only.is_none_or(|label| label == &*rule.label)
    };
    let rules: Vec<_> = policy.rules.iter().filter(wanted).collect();
    let label = only.map(|label| format!("{label:?} ")).unwrap_or_default();
    ensure!(!rules.is_empty(), "no rule {label}has {what}");
    ensure!(
        rules.len() <= MAX_RULES,
        "the policy has over {MAX_RULES} rules: pick one with --rule"
    );
    Ok(rules)
}

/// Makes up a descriptor that matches the rule. `name` supplies a key's value where the rule leaves it open.
/// Warns and returns None if the descriptor does not reach that rule.
pub fn caller<'n>(
    policy: &PolicySet,
    rule: &Rule,
    name: impl Fn(&str) -> Option<&'n str>,
) -> Option<Vec<Entry>> {
    let tables = || rule.limits.iter().filter_map(|limit| limit.features.price_table.as_ref());
    let priced = |key: &str| tables().find(|used| *used.table.key == *key)?.table.first_value();
    let entries: Vec<_> = rule
        .path
        .iter()
        .map(|step| entry(step, name(&step.key).or_else(|| priced(&step.key))))
        .collect();
    let reached =
        policy.domain(rule.domain.as_bytes()).and_then(|domain| policy.find(domain, &entries));
    if reached.is_none_or(|found| found.id != rule.id) {
        eprintln!(
            "warning: the scenario cannot make up a caller for the rule {:?}: give a trace",
            rule.label
        );
        return None;
    }
    Some(entries)
}

pub fn request(rule: &Rule, entries: &[Entry], cost: u64) -> Request {
    Request::new(rule.domain.to_string().into(), vec![Descriptor::costing(entries.to_vec(), cost)])
}

/// Returns a random gap between calls that arrive as a Poisson process, `mean` apart on average.
pub fn gap(rng: &mut Rng, mean: f64) -> Micros {
    (-mean * (1.0 - rng.f64()).ln()).round() as Micros
}

fn entry(step: &Step, name: Option<&str>) -> Entry {
    let value = match &step.pattern {
        Pattern::Any => name.unwrap_or("caller").to_owned(),
        Pattern::Cidr(network, _) => network.addr().to_string(),
        _ => step.pattern_text().replace('*', name.unwrap_or("x")),
    };
    Entry::new(step.key.to_string().into(), value.into())
}
