//! Writes the counts of rules and domains as Prometheus series.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use indexmap::IndexMap;

use super::{
    DomainStats, Flow, OVERRIDE_LABEL, PolicyStats, RuleStats, SeriesName, Totals, name_of,
};
use crate::{
    policy::{Limit, PolicySet, Rule},
    telemetry::page::{Page, label},
    time::SECOND,
};

/// In a policy with more rules than this, a rule's series appear once it has been matched.
const MAX_IDLE_RULES: usize = 1_000;

impl PolicyStats {
    /// Writes every series in Prometheus's format. The rules' series are written straight from their
    /// counters, so a large policy takes no more memory than a small one.
    pub fn write(&self, out: &mut dyn Write, policy: &PolicySet) -> io::Result<()> {
        let names = policy.domains().iter().map(|domain| &*domain.name);
        let domains: Vec<_> =
            names.zip(&self.domains).chain([("", &self.unknown_domain)]).collect();
        let summed = self.sum_shared_labels(policy, &domains);
        let unshared = self.shown(policy).filter(|rule| !summed.contains_key(&name_of(rule)));
        let of_rules = unshared.map(|rule| {
            (rule_labels(&rule.domain, &rule.label), self.rules[rule.id].counts.totals())
        });
        let of_sums =
            summed.iter().map(|((domain, rule), totals)| (rule_labels(domain, rule), *totals));

        let mut page = Page(out);
        page.add_totals(of_rules.chain(of_sums))?;
        self.limits.write(&mut page)?;
        page.add_limits(self.shown(policy))?;
        let holds = |rule: &Rule| rule.tag != 0;
        let returned = self.of_some_rules(policy, holds, |stats| &stats.returned);
        page.add(
            "penstock_cost_returned_total",
            "Cost returned by settles and refunds.",
            returned,
        )?;
        let priced = self.of_priced_limits(policy);
        let charged = priced.iter().map(|(labels, flow)| (labels, flow.charged));
        page.add(
            "penstock_priced_cost_total",
            "Cost charged to a limit with a price list.",
            charged,
        )?;
        let returned = priced.iter().map(|(labels, flow)| (labels, flow.returned));
        page.add(
            "penstock_priced_cost_returned_total",
            "Cost returned to a limit with a price list.",
            returned,
        )?;
        let can_block =
            |rule: &Rule| rule.limits.iter().any(|limit| limit.features.block.is_some());
        let blocks = self.of_some_rules(policy, can_block, |stats| &stats.blocks);
        page.add("penstock_blocks_total", "Descriptors that began a block.", blocks)?;
        let blocked = self.of_some_rules(policy, can_block, |stats| &stats.blocked);
        page.add("penstock_blocked_total", "Descriptors that came during a block.", blocked)?;
        page.add_domains(&domains)
    }

    /// Returns the series of a counter that few rules use: only where it is `expected`, or is above zero.
    fn of_some_rules(
        &self,
        policy: &PolicySet,
        expected: fn(&Rule) -> bool,
        count: fn(&RuleStats) -> &AtomicU64,
    ) -> impl Iterator<Item = (String, u64)> {
        let mut by_name = IndexMap::<SeriesName, u64>::new();
        for rule in self.shown(policy) {
            let value = count(self.of(rule)).load(Relaxed);
            if value > 0 || expected(rule) {
                let sum = by_name.entry(name_of(rule)).or_default();
                *sum = sum.wrapping_add(value);
            }
        }
        by_name.into_iter().map(|((domain, rule), count)| (rule_labels(&domain, &rule), count))
    }

    fn of_priced_limits(&self, policy: &PolicySet) -> IndexMap<String, Flow> {
        let mut by_labels = IndexMap::<String, Flow>::new();
        for rule in self.shown(policy) {
            for limit in rule.limits.iter().filter(|limit| limit.features.prices.is_some()) {
                let flow = self.of(rule).priced.lock().get(&limit.public_name).copied();
                by_labels
                    .entry(limit_labels(rule, limit))
                    .or_default()
                    .add(flow.unwrap_or_default());
            }
        }
        by_labels
    }

    /// The rules that have series.
    fn shown<'p>(&self, policy: &'p PolicySet) -> impl Iterator<Item = &'p Rule> + Clone {
        policy.rules.iter().filter(|rule| {
            let stats = &self.rules[rule.id];
            policy.rules.len() <= MAX_IDLE_RULES
                || !stats.counts.is_idle()
                || !stats.details.read().is_empty()
        })
    }

    /// Sums the counts for the labels that several rules or callers' values may share.
    fn sum_shared_labels(
        &self,
        policy: &PolicySet,
        domains: &[(&str, &Arc<DomainStats>)],
    ) -> IndexMap<SeriesName, Totals> {
        let mut summed = IndexMap::<SeriesName, Totals>::new();
        for rule in self.shown(policy) {
            if self.namesakes(rule) > 0 {
                summed.entry(name_of(rule)).or_default();
            }
            for (label, counts) in self.rules[rule.id].details.read().iter() {
                summed.entry((rule.domain.clone(), label.as_str().into())).or_default().add(counts);
            }
        }
        for (name, stats) in domains.iter().filter(|(_, stats)| !stats.overrides.counts.is_idle()) {
            let totals = summed.entry(((*name).into(), OVERRIDE_LABEL.into())).or_default();
            totals.add(&stats.overrides.counts);
        }
        for rule in self.shown(policy) {
            if let Some(totals) = summed.get_mut(&name_of(rule)) {
                totals.add(&self.rules[rule.id].counts);
            }
        }
        summed
    }
}

fn rule_labels(domain: &str, rule: &str) -> String {
    format!("{},{}", label("domain", domain), label("rule", rule))
}

fn limit_labels(rule: &Rule, limit: &Limit) -> String {
    format!("{},{}", rule_labels(&rule.domain, &rule.label), label("name", &limit.public_name))
}

impl Page<'_> {
    fn add_totals(
        &mut self,
        by_labels: impl Iterator<Item = (String, Totals)> + Clone,
    ) -> io::Result<()> {
        let decisions = by_labels.clone().flat_map(|(labels, totals)| {
            totals
                .decisions
                .labelled()
                .map(|(result, count)| (format!("{labels},result=\"{result}\""), count))
        });
        self.add("penstock_decisions_total", "Descriptors decided.", decisions)?;
        let costs = by_labels.clone().map(|(labels, totals)| (labels, totals.cost));
        self.add("penstock_cost_total", "Cost charged.", costs)?;
        let near = by_labels.map(|(labels, totals)| (labels, totals.near_limit));
        self.add(
            "penstock_near_limit_total",
            "Descriptors allowed with under a fifth of a limit left.",
            near,
        )
    }

    fn add_limits<'p>(&mut self, rules: impl Iterator<Item = &'p Rule> + Clone) -> io::Result<()> {
        let rates = rules.flat_map(|rule| {
            rule.limits.iter().map(|limit| (limit_labels(rule, limit), limit.rate))
        });
        let amounts = rates.clone().map(|(labels, rate)| (labels, rate.limit));
        self.add("penstock_rule_limit", "A limit's cost per period.", amounts)?;
        let periods = rates.map(|(labels, rate)| (labels, rate.period as f64 / SECOND as f64));
        self.add("penstock_rule_period_seconds", "A limit's period.", periods)
    }

    fn add_domains(&mut self, domains: &[(&str, &Arc<DomainStats>)]) -> io::Result<()> {
        let by_domain = |count: fn(&DomainStats) -> &AtomicU64| {
            domains
                .iter()
                .map(move |(name, stats)| (label("domain", name), count(stats).load(Relaxed)))
        };
        let unmatched = by_domain(|stats| &stats.unmatched);
        self.add("penstock_unmatched_total", "Descriptors that matched no rule.", unmatched)?;
        let unreadable = by_domain(|stats| &stats.unreadable_anchors);
        self.add(
            "penstock_unreadable_anchors_total",
            "Descriptors whose anchor is not a date.",
            unreadable,
        )?;
        let refunds = by_domain(|stats| &stats.ignored_refunds);
        self.add("penstock_ignored_refunds_total", "Refunds under `refunds: false`.", refunds)?;
        let ignored = by_domain(|stats| &stats.ignored_overrides);
        self.add(
            "penstock_ignored_overrides_total",
            "Callers' overrides with no valid domain or unit, or that an operator's wins over.",
            ignored,
        )
    }
}
