//! Counts for each rule and domain, found by index on the request path and named only when scraped.

mod answers;
mod series;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use self::answers::AnswerCounts;
pub use self::answers::Answers;
use super::{LogCap, limit_stats::LimitStats, shown};
use crate::policy::{Domain, Entry, PolicySet, Rule};

/// The most label sets made from callers' values, per rule and in all. Further values count under the rule.
const MAX_DETAILS_PER_RULE: usize = 1_000;
const MAX_DETAILS: usize = 10_000;

/// The rule label of a caller's override that matched nothing.
const OVERRIDE_LABEL: &str = "(override)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    Denied,
    ShadowDenied,
    Degraded,
}

/// Descriptors decided, by [`Outcome`].
#[derive(Clone, Copy, Default)]
pub struct Decisions {
    pub allowed: u64,
    pub denied: u64,
    pub shadow_denied: u64,
    pub degraded: u64,
}

impl Decisions {
    pub fn total(&self) -> u64 {
        self.allowed + self.denied + self.shadow_denied + self.degraded
    }

    /// Returns each count with its `result` label.
    fn labelled(&self) -> [(&'static str, u64); 4] {
        [
            ("allowed", self.allowed),
            ("denied", self.denied),
            ("shadow_denied", self.shadow_denied),
            ("degraded", self.degraded),
        ]
    }
}

/// The live counters behind one label set.
#[derive(Default)]
struct Counts {
    allowed: AtomicU64,
    denied: AtomicU64,
    shadow_denied: AtomicU64,
    degraded: AtomicU64,
    cost: AtomicU64,
    near_limit: AtomicU64,
}

impl Counts {
    fn add(&self, outcome: Outcome, cost: u64, near_limit: bool) {
        let decisions = match outcome {
            Outcome::Allowed => &self.allowed,
            Outcome::Denied => &self.denied,
            Outcome::ShadowDenied => &self.shadow_denied,
            Outcome::Degraded => &self.degraded,
        };
        decisions.fetch_add(1, Relaxed);
        self.cost.fetch_add(cost, Relaxed);
        if near_limit {
            self.near_limit.fetch_add(1, Relaxed);
        }
    }

    fn is_idle(&self) -> bool {
        self.totals().decisions.total() == 0 && self.cost.load(Relaxed) == 0
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        totals.add(self);
        totals
    }
}

/// The sum of some [`Counts`].
#[derive(Clone, Copy, Default)]
struct Totals {
    decisions: Decisions,
    cost: u64,
    near_limit: u64,
}

impl Totals {
    fn add(&mut self, counts: &Counts) {
        self.decisions.allowed += counts.allowed.load(Relaxed);
        self.decisions.denied += counts.denied.load(Relaxed);
        self.decisions.shadow_denied += counts.shadow_denied.load(Relaxed);
        self.decisions.degraded += counts.degraded.load(Relaxed);
        // Callers choose their costs, so this one can wrap, as its counter does.
        self.cost = self.cost.wrapping_add(counts.cost.load(Relaxed));
        self.near_limit += counts.near_limit.load(Relaxed);
    }
}

/// Cost that was charged to budgets, and cost that was refunded.
#[derive(Clone, Copy, Default)]
pub struct Flow {
    pub charged: u64,
    pub returned: u64,
}

impl Flow {
    pub fn between(estimate: u64, actual: u64) -> Self {
        Self { charged: actual.saturating_sub(estimate), returned: estimate.saturating_sub(actual) }
    }

    fn add(&mut self, more: Self) {
        self.charged = self.charged.saturating_add(more.charged);
        self.returned = self.returned.saturating_add(more.returned);
    }
}

#[derive(Default)]
pub struct RuleStats {
    counts: Counts,
    /// Counts by a label that holds callers' values, if the rule asks for such labels.
    details: RwLock<HashMap<String, Counts>>,
    returned: AtomicU64,
    /// The cost charged and refunded, by the name of each limit that has a price list.
    priced: Mutex<HashMap<Arc<str>, Flow>>,
    blocks: AtomicU64,
    blocked: AtomicU64,
    answers: AnswerCounts,
    pub log_cap: LogCap,
}

impl RuleStats {
    pub fn count_answer(&self, outcome: Outcome, is_refused: bool) {
        self.answers.add(outcome, is_refused);
    }

    /// Counts the cost that a settle or a refund has charged or returned.
    pub fn count_correction(&self, flow: Flow) {
        self.counts.cost.fetch_add(flow.charged, Relaxed);
        self.returned.fetch_add(flow.returned, Relaxed);
    }

    pub fn count_priced(&self, limit: &Arc<str>, flow: Flow) {
        self.priced.lock().entry(limit.clone()).or_default().add(flow);
    }

    /// Counts a descriptor that has started a block, or arrived during one.
    pub fn count_block(&self, is_new: bool) {
        if is_new { &self.blocks } else { &self.blocked }.fetch_add(1, Relaxed);
    }
}

#[derive(Default)]
struct DomainStats {
    unmatched: AtomicU64,
    ignored_overrides: AtomicU64,
    ignored_refunds: AtomicU64,
    unreadable_anchors: AtomicU64,
    /// Descriptors that matched no rule but brought a limit of their own.
    overrides: RuleStats,
}

pub struct PolicyStats {
    pub limits: LimitStats,
    /// By [`Rule::id`].
    rules: Vec<Arc<RuleStats>>,
    /// By [`Domain::id`].
    domains: Vec<Arc<DomainStats>>,
    unknown_domain: Arc<DomainStats>,
    /// How many `details` all rules have together.
    details: AtomicUsize,
    /// By rule id, how many earlier rules of its domain have the same label. Zeros are left out.
    repeated_labels: BTreeMap<usize, u32>,
}

impl PolicyStats {
    /// Rules and domains that were in the `earlier` policy keep their counts.
    pub fn new(policy: &PolicySet, earlier: Option<(&PolicySet, &Self)>) -> Self {
        let (mut labels, mut repeated_labels) = (HashMap::<_, u32>::default(), BTreeMap::new());
        for rule in &policy.rules {
            let earlier = labels.entry((&rule.domain, &rule.label)).or_default();
            repeated_labels.extend((*earlier > 0).then_some((rule.id, *earlier)));
            *earlier += 1;
        }
        let counted = earlier.iter().flat_map(|(policy, stats)| {
            policy
                .rules
                .iter()
                .map(|rule| ((name_of(rule), stats.namesakes(rule)), &stats.rules[rule.id]))
        });
        let mut counted: HashMap<_, _> = counted.collect();
        let rules = policy.rules.iter().map(|rule| {
            let namesakes = repeated_labels.get(&rule.id).copied().unwrap_or(0);
            counted.remove(&(name_of(rule), namesakes)).cloned()
        });
        let rules: Vec<_> = rules.map(Option::unwrap_or_default).collect();
        let of_domain = |domain: &Domain| {
            let (policy, stats) = earlier?;
            Some(stats.domains[policy.domain(domain.name.as_bytes())?.id].clone())
        };
        Self {
            limits: LimitStats::new(policy, earlier.map(|(_, stats)| &stats.limits)),
            repeated_labels,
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

    /// Returns how many earlier rules in the same domain have this rule's label.
    pub fn namesakes(&self, rule: &Rule) -> u32 {
        self.repeated_labels.get(&rule.id).copied().unwrap_or(0)
    }

    /// Returns the rule's answers since the last call, and resets them. Only one sampler may call this.
    pub fn take_answers(&self, rule: &Rule) -> Answers {
        self.rules[rule.id].answers.take(self.decisions(rule).allowed)
    }

    pub fn unmatched(&self, domain: Option<&Domain>) {
        self.of_domain(domain).unmatched.fetch_add(1, Relaxed);
    }

    pub fn ignored_override(&self, domain: Option<&Domain>) {
        self.of_domain(domain).ignored_overrides.fetch_add(1, Relaxed);
    }

    pub fn ignored_refund(&self, domain: &Domain) {
        self.domains[domain.id].ignored_refunds.fetch_add(1, Relaxed);
    }

    pub fn unreadable_anchor(&self, domain: &Domain) {
        self.domains[domain.id].unreadable_anchors.fetch_add(1, Relaxed);
    }

    pub fn of(&self, rule: &Rule) -> &RuleStats {
        &self.rules[rule.id]
    }

    /// Returns a rule's counts and label. With no rule, those for descriptors that bring their own limit.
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

    /// All of a rule's decisions, including those counted under labels with callers' values.
    pub fn decisions(&self, rule: &Rule) -> Decisions {
        let stats = &self.rules[rule.id];
        let mut totals = Totals::default();
        totals.add(&stats.counts);
        stats.details.read().values().for_each(|counts| totals.add(counts));
        totals.decisions
    }

    fn of_domain(&self, domain: Option<&Domain>) -> &DomainStats {
        domain.map_or(&self.unknown_domain, |domain| &self.domains[domain.id])
    }
}

/// A domain and a rule's label.
type SeriesName = (Arc<str>, Arc<str>);

fn name_of(rule: &Rule) -> SeriesName {
    (rule.domain.clone(), rule.label.clone())
}

/// The rule's label with the caller's values in it, if the rule asks for that.
fn detailed_label(rule: &Rule, entries: &[Entry]) -> Option<String> {
    if !rule.labels_values {
        return None;
    }
    let parts = rule.path.iter().zip(entries).map(|(step, entry)| {
        match (rule.detailed_metric || step.value_to_metric) && !step.share_threshold {
            true => {
                let is_secret = step.is_secret || rule.secrets.covers(&entry.key);
                format!("{}={}", step.key, shown(&entry.value, is_secret))
            }
            false => step.to_string(),
        }
    });
    Some(parts.collect::<Vec<_>>().join(","))
}
