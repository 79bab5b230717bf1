//! Made-up traffic, sized to a rule's first limit.

use anyhow::{Context, Result};

use super::{Arrival, pool_scenario, sample};
use crate::{policy::PolicySet, time::Micros};

/// For a larger limit each call costs more, so that the traffic stays small.
const MAX_CALLS_PER_LIMIT: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Scenario {
    /// One and a half times the limit, evenly, for five periods
    Steady,
    /// Half the limit, evenly, with two bursts of three times the limit
    Burst,
    /// The limit just before a window ends, just after, and halfway through the next
    Boundary,
    /// On each `fair` pool: a greedy tenant, a modest one, and one that comes and goes
    Tenants,
    /// An `adaptive` limit beside a fixed one, before an overloaded service whose capacity halves and returns
    Upstream,
}

impl Scenario {
    /// Returns the scenario's calls in order of time, for every rule or just the one labelled `only`.
    pub fn traffic(self, policy: &PolicySet, only: Option<&str>) -> Result<Vec<Arrival>> {
        let mut arrivals = match self {
            Self::Tenants => pool_scenario::traffic(policy, only)?,
            _ => self.of_one_caller(policy, only)?,
        };
        arrivals.sort_by_key(|arrival| arrival.at);
        arrivals.first().context("the scenario has no traffic")?;
        Ok(arrivals)
    }

    fn of_one_caller(self, policy: &PolicySet, only: Option<&str>) -> Result<Vec<Arrival>> {
        let mut arrivals = Vec::new();
        for rule in sample::rules(policy, only, "a limit", |_| true)? {
            let Some(entries) = sample::caller(policy, rule, |_| None) else { continue };
            let rate = &rule.limits[0].rate;
            let fixed = rule.limits[0].cost.filter(|&cost| cost > 0);
            let cost = fixed.unwrap_or(rate.limit.div_ceil(MAX_CALLS_PER_LIMIT).max(1));
            if cost > 1 && fixed.is_none() {
                eprintln!("note: each call to the rule {:?} costs {cost}", rule.label);
            }
            let arrival =
                |at| Arrival { at, duration: None, request: sample::request(rule, &entries, cost) };
            let calls = (rate.limit / cost).clamp(1, 10 * MAX_CALLS_PER_LIMIT);
            arrivals.extend(self.call_times(calls, rate.period).into_iter().map(arrival));
        }
        Ok(arrivals)
    }

    /// Returns the time of each call, for a limit that allows `calls` calls in each `period`.
    fn call_times(self, calls: u64, period: Micros) -> Vec<Micros> {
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
            Self::Tenants | Self::Upstream => Vec::new(),
        }
    }
}
