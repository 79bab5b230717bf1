//! Counts for each rule and domain, found by index on the request path and named only when scraped.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use foldhash::HashMap;
use metrics::{Label, counter, gauge};
use parking_lot::RwLock;

use super::{LogCap, shown};
use crate::{
    policy::{Domain, Entry, PolicySet, Rule},
    time::SECOND,
};

/// Label sets made from callers' values, for one rule and for all. Later values count under the rule.
const MAX_DETAILS_PER_RULE: usize = 1_000;
const MAX_DETAILS: usize = 10_000;

/// In a policy with more rules than this, a rule's series appear once it has been matched.
const MAX_IDLE_RULES: usize = 1_000;

/// The rule label of a caller's override that matched nothing.
const OVERRIDE_LABEL: &str = "(override)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    Denied,
    ShadowDenied,
    Degraded,
}

const OUTCOME_LABELS: [&str; 4] = ["allowed", "denied", "shadow_denied", "degraded"];

#[derive(Default)]
struct Counts {
    decisions: [AtomicU64; 4],
    cost: AtomicU64,
    near_limit: AtomicU64,
}

impl Counts {
    fn add(&self, outcome: Outcome, cost: u64, near_limit: bool) {
        self.decisions[outcome as usize].fetch_add(1, Relaxed);
        self.cost.fetch_add(cost, Relaxed);
        if near_limit {
            self.near_limit.fetch_add(1, Relaxed);
        }
    }

    fn is_idle(&self) -> bool {
        self.decisions.iter().all(|count| count.load(Relaxed) == 0)
    }

    /// Adds rather than sets, since two rules or values can come to the same label.
    fn record(&self, domain: &str, rule: &str) {
        let labels = rule_labels(domain, rule);
        for (count, result) in self.decisions.iter().zip(OUTCOME_LABELS) {
            let labels = [&labels[..], &[Label::new("result", result)]].concat();
            counter!("penstock_decisions_total", labels).increment(count.load(Relaxed));
        }
        counter!("penstock_cost_total", labels.clone()).increment(self.cost.load(Relaxed));
        counter!("penstock_near_limit_total", labels).increment(self.near_limit.load(Relaxed));
    }
}

#[derive(Default)]
pub struct RuleStats {
    counts: Counts,
    details: RwLock<HashMap<String, Counts>>,
    pub log_cap: LogCap,
}

#[derive(Default)]
struct DomainStats {
    unmatched: AtomicU64,
    ignored_overrides: AtomicU64,
    overrides: RuleStats,
}

pub struct PolicyStats {
    rules: Vec<Arc<RuleStats>>,
    domains: Vec<Arc<DomainStats>>,
    unknown_domain: Arc<DomainStats>,
    details: AtomicUsize,
}

impl PolicyStats {
    /// Rules and domains that were in the `earlier` policy keep their counts.
    pub fn new(policy: &PolicySet, earlier: Option<(&PolicySet, &Self)>) -> Self {
        let name = |rule: &Rule| (rule.domain.clone(), rule.label.clone());
        let counted =
            earlier.iter().flat_map(|(policy, stats)| policy.rules.iter().zip(&stats.rules));
        let mut counted: HashMap<_, _> = counted.map(|(rule, stats)| (name(rule), stats)).collect();
        let rules = policy.rules.iter().map(|rule| counted.remove(&name(rule)).cloned());
        let rules: Vec<_> = rules.map(Option::unwrap_or_default).collect();
        let of_domain = |domain: &Domain| {
            let (policy, stats) = earlier?;
            Some(stats.domains[policy.domain(domain.name.as_bytes())?.id].clone())
        };
        Self {
            details: rules.iter().map(|stats| stats.details.read().len()).sum::<usize>().into(),
            domains: policy
                .domains()
                .iter()
                .map(of_domain)
                .map(Option::unwrap_or_default)
                .collect(),
            unknown_domain: earlier
                .map(|(_, stats)| stats.unknown_domain.clone())
                .unwrap_or_default(),
            rules,
        }
    }

    pub fn unmatched(&self, domain: Option<&Domain>) {
        self.of_domain(domain).unmatched.fetch_add(1, Relaxed);
    }

    pub fn ignored_override(&self, domain: Option<&Domain>) {
        self.of_domain(domain).ignored_overrides.fetch_add(1, Relaxed);
    }

    /// A rule's counts and label; with no rule, those of the domain's bare overrides.
    pub fn of_rule<'a>(
        &'a self,
        domain: &Domain,
        rule: Option<&'a Rule>,
    ) -> (&'a RuleStats, &'a str) {
        match rule {
            Some(rule) => (&self.rules[rule.id], &rule.label),
            None => (&self.domains[domain.id].overrides, OVERRIDE_LABEL),
        }
    }

    pub fn count(
        &self,
        stats: &RuleStats,
        matched: Option<(&Rule, &[Entry])>,
        outcome: Outcome,
        cost: u64,
        near_limit: bool,
    ) {
        let add = |counts: &Counts| counts.add(outcome, cost, near_limit);
        let Some(label) = matched.and_then(|(rule, entries)| detailed_label(rule, entries)) else {
            return add(&stats.counts);
        };
        if let Some(counts) = stats.details.read().get(&label) {
            return add(counts);
        }
        let mut details = stats.details.write();
        if details.len() < MAX_DETAILS_PER_RULE && self.details.load(Relaxed) < MAX_DETAILS {
            self.details.fetch_add(1, Relaxed);
            add(details.entry(label).or_default());
        } else {
            add(&stats.counts);
        }
    }

    /// By [`Outcome`], whatever label they were counted under.
    pub fn decisions(&self, rule: &Rule) -> [u64; 4] {
        let (stats, details) = (&self.rules[rule.id], self.rules[rule.id].details.read());
        let all = || details.values().chain([&stats.counts]);
        std::array::from_fn(|outcome| {
            all().map(|counts| counts.decisions[outcome].load(Relaxed)).sum()
        })
    }

    /// Records every series with the current recorder.
    pub fn record(&self, policy: &PolicySet) {
        for (rule, stats) in policy.rules.iter().zip(&self.rules) {
            let details = stats.details.read();
            if policy.rules.len() > MAX_IDLE_RULES && stats.counts.is_idle() && details.is_empty() {
                continue;
            }
            stats.counts.record(&rule.domain, &rule.label);
            details.iter().for_each(|(label, counts)| counts.record(&rule.domain, label));
            for limit in &rule.limits {
                let mut labels = rule_labels(&rule.domain, &rule.label);
                labels.push(label("name", &limit.public_name));
                gauge!("penstock_rule_limit", labels.clone()).set(limit.rate.limit as f64);
                let seconds = limit.rate.period as f64 / SECOND as f64;
                gauge!("penstock_rule_period_seconds", labels).set(seconds);
            }
        }
        let names = policy.domains().iter().map(|domain| &*domain.name);
        for (name, stats) in names.zip(&self.domains).chain([("", &self.unknown_domain)]) {
            let labels = vec![label("domain", name)];
            counter!("penstock_unmatched_total", labels.clone())
                .absolute(stats.unmatched.load(Relaxed));
            counter!("penstock_ignored_overrides_total", labels)
                .absolute(stats.ignored_overrides.load(Relaxed));
            if !stats.overrides.counts.is_idle() {
                stats.overrides.counts.record(name, OVERRIDE_LABEL);
            }
        }
    }

    fn of_domain(&self, domain: Option<&Domain>) -> &DomainStats {
        domain.map_or(&self.unknown_domain, |domain| &self.domains[domain.id])
    }
}

/// The rule's label with the caller's values in it, if the rule asks for that.
fn detailed_label(rule: &Rule, entries: &[Entry]) -> Option<String> {
    if !rule.detailed_metric && !rule.path.iter().any(|step| step.value_to_metric) {
        return None;
    }
    let parts = rule.path.iter().zip(entries).map(|(step, entry)| {
        match (rule.detailed_metric || step.value_to_metric) && !step.share_threshold {
            true => format!("{}={}", step.key, shown(&entry.value, rule.redact)),
            false => step.to_string(),
        }
    });
    Some(parts.collect::<Vec<_>>().join(","))
}

fn rule_labels(domain: &str, rule: &str) -> Vec<Label> {
    vec![label("domain", domain), label("rule", rule)]
}

/// The exporter takes a backslash for the start of an escape, and would merge `\"` with `"`.
pub fn label(name: impl Into<metrics::SharedString>, value: &str) -> Label {
    Label::new(name, value.replace('\\', r"\\"))
}
