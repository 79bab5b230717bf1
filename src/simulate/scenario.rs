//! Made-up traffic, sized to a rule's first limit.

use anyhow::{Context, Result, ensure};

use super::Arrival;
use crate::{
    limiter::{Descriptor, Request},
    policy::{Entry, Pattern, PolicySet, Rule, Step},
    time::Micros,
};

/// For a larger limit each call costs more, so that the traffic stays small.
const MAX_CALLS_PER_LIMIT: u64 = 10_000;
const MAX_RULES: usize = 100;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Scenario {
    /// One and a half times the limit, evenly, for five periods
    Steady,
    /// Half the limit, evenly, with two bursts of three times the limit
    Burst,
    /// The limit just before a window ends, just after, and halfway through the next
    Boundary,
}

impl Scenario {
    /// For one caller of each rule, or of the rule with this label.
    pub fn traffic(self, policy: &PolicySet, only: Option<&str>) -> Result<Vec<Arrival>> {
        let wanted = |rule: &&Rule| {
            !rule.limits.is_empty() && only.is_none_or(|label| label == &*rule.label)
        };
        let rules: Vec<_> = policy.rules.iter().filter(wanted).collect();
        ensure!(
            !rules.is_empty(),
            "no rule {}has a limit",
            only.map(|label| format!("{label:?} ")).unwrap_or_default()
        );
        ensure!(
            rules.len() <= MAX_RULES,
            "the policy has over {MAX_RULES} rules: pick one with --rule"
        );
        let mut arrivals = Vec::new();
        for rule in rules {
            let entries: Vec<_> = rule.path.iter().map(|step| sample(step)).collect();
            let reached = policy
                .domain(rule.domain.as_bytes())
                .and_then(|domain| policy.find(domain, &entries));
            if reached.is_none_or(|found| found.id != rule.id) {
                eprintln!(
                    "warning: no caller can be made up for the rule {:?}: give a trace",
                    rule.label
                );
                continue;
            }
            let rate = &rule.limits[0].rate;
            let fixed = rule.limits[0].cost.filter(|&cost| cost > 0);
            let cost = fixed.unwrap_or(rate.limit.div_ceil(MAX_CALLS_PER_LIMIT).max(1));
            if cost > 1 && fixed.is_none() {
                eprintln!("note: each call to the rule {:?} costs {cost}", rule.label);
            }
            let arrival = |at| {
                let descriptors = vec![Descriptor::costing(entries.clone(), cost)];
                Arrival {
                    duration: None,
                    at,
                    request: Request::new(rule.domain.to_string().into(), descriptors),
                }
            };
            let calls = (rate.limit / cost).clamp(1, 10 * MAX_CALLS_PER_LIMIT);
            arrivals.extend(self.moments(calls, rate.period).into_iter().map(arrival));
        }
        arrivals.sort_by_key(|arrival| arrival.at);
        arrivals.first().context("the scenario has no traffic")?;
        Ok(arrivals)
    }

    /// When each call is made, for a limit that `calls` calls use up.
    fn moments(self, calls: u64, period: Micros) -> Vec<Micros> {
        let evenly = |count: u64| {
            (0..count).map(move |number| {
                (u128::from(5 * period) * u128::from(number) / u128::from(count)) as Micros
            })
        };
        let at_once = |count: u64| move |at: Micros| std::iter::repeat_n(at, count as usize);
        match self {
            Self::Steady => evenly(calls * 15 / 2).collect(),
            Self::Burst => evenly(calls * 5 / 2)
                .chain(
                    [5, 13]
                        .map(|quarters| quarters * period / 4)
                        .into_iter()
                        .flat_map(at_once(3 * calls)),
                )
                .collect(),
            Self::Boundary => [119, 121, 182]
                .map(|parts| parts * period / 120)
                .into_iter()
                .flat_map(at_once(calls))
                .collect(),
        }
    }
}

fn sample(step: &Step) -> Entry {
    let value = match &step.pattern {
        Pattern::Any => "caller".to_owned(),
        Pattern::Cidr(network, _) => network.addr().to_string(),
        _ => step.pattern_text().replace('*', "x"),
    };
    Entry::new(step.key.to_string().into(), value.into())
}
