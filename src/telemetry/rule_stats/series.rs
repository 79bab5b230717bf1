//! Names the counts of rules and domains, for a scrape.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use indexmap::IndexMap;

use super::{DomainStats, OVERRIDE_LABEL, PolicyStats, RuleStats, SeriesName, Totals, name_of};
use crate::{
    policy::{PolicySet, Rule},
    telemetry::page::{Page, label},
    time::SECOND,
};

/// In a policy with more rules than this, a rule's series appear once it has been matched.
const MAX_IDLE_RULES: usize = 1_000;

impl PolicyStats {
    /// Every series, as Prometheus reads them. Those of the rules are written straight from their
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
        page.add_limits(self.shown(policy))?;
        let blocks = self.of_blocking_rules(policy, |stats| &stats.blocks);
        page.add("penstock_blocks_total", "Descriptors that began a block.", blocks)?;
        let blocked = self.of_blocking_rules(policy, |stats| &stats.blocked);
        page.add("penstock_blocked_total", "Descriptors that came during a block.", blocked)?;
        page.add_domains(&domains)
    }

    fn of_blocking_rules(
        &self,
        policy: &PolicySet,
        count: fn(&RuleStats) -> &AtomicU64,
    ) -> impl Iterator<Item = (String, u64)> {
        let mut by_name = IndexMap::<SeriesName, u64>::new();
        let blocks = |rule: &&Rule| rule.limits.iter().any(|limit| limit.block.is_some());
        for rule in self.shown(policy).filter(blocks) {
            *by_name.entry(name_of(rule)).or_default() += count(&self.rules[rule.id]).load(Relaxed);
        }
        by_name.into_iter().map(|((domain, rule), count)| (rule_labels(&domain, &rule), count))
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

    /// Totals for the labels that more than one rule or value may come to.
    fn sum_shared_labels(
        &self,
        policy: &PolicySet,
        domains: &[(&str, &Arc<DomainStats>)],
    ) -> IndexMap<SeriesName, Totals> {
        let mut summed = IndexMap::<SeriesName, Totals>::new();
        for rule in self.shown(policy) {
            if self.repeated_labels.binary_search(&rule.id).is_ok() {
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
            rule.limits.iter().map(|limit| {
                let name = label("name", &limit.public_name);
                (format!("{},{name}", rule_labels(&rule.domain, &rule.label)), limit.rate)
            })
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
        let ignored = by_domain(|stats| &stats.ignored_overrides);
        self.add(
            "penstock_ignored_overrides_total",
            "Callers' overrides with no valid domain or unit.",
            ignored,
        )
    }
}
