//! Compares an adaptive limit with a fixed one of the same size, in front of a modelled service that is
//! offered three times what it can serve. The service's capacity halves, and later recovers.
//!
//! Everything is sized to the limit. The service has a sixteenth as many workers as the limit has permits. A
//! call occupies a worker for a quarter of the target latency, and queues if none is free.

mod model;
mod plot;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::Serialize;

use self::model::Service;
pub use self::plot::draw;
use super::sample;
use crate::{
    features::reservations::{Actual, SettleState},
    limiter::{Limiter, Request},
    policy::{Limit, PolicySet},
    time::{Clock, Micros, SECOND},
};

/// A bin lasts this many target latencies. An answer slower than one bin does not count as goodput.
const TARGETS_PER_BIN: u64 = 4;
const BINS_PER_PHASE: usize = 20;
/// Each phase's name, and the number that divides the service's workers during it.
const PHASES: [(&str, u64); 3] = [("full", 1), ("halved", 2), ("restored", 1)];
const OVERLOAD: f64 = 3.0;
/// The load on the highest limit's rule if others share its budget, as a share of capacity. It fits in half.
const FIRST_PRIORITY: f64 = 0.3;
const LARGEST_LIMIT: u64 = 10_000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub target_seconds: f64,
    pub runs: [Run; 2],
    #[serde(skip)]
    bin_width: Micros,
}

#[derive(Serialize)]
pub struct Run {
    pub name: &'static str,
    pub phases: Vec<Phase>,
    #[serde(skip)]
    bins: Vec<Bin>,
}

/// One phase's results, measured over its second half.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Phase {
    pub name: &'static str,
    pub capacity_per_second: f64,
    pub goodput_per_second: f64,
    pub median_latency_seconds: f64,
    /// The limit at the end of the phase.
    pub limit: u64,
    /// Highest priority first.
    pub rules: Vec<RuleCalls>,
}

#[derive(Serialize)]
pub struct RuleCalls {
    pub rule: String,
    pub offered: u64,
    pub admitted: u64,
}

#[derive(Clone, Default)]
struct Bin {
    capacity: u64,
    /// The latencies of the calls that were answered in this bin.
    latencies: Vec<Micros>,
    limit: u64,
    /// By rule.
    offered: Vec<u64>,
    admitted: Vec<u64>,
}

struct Setting {
    /// The label and a call of each rule that shares the budget, highest limit first.
    callers: Vec<(String, Request)>,
    workers: u64,
    target: Micros,
}

/// Runs the scenario on the first adaptive rule, or on the one labelled `only`. `load` loads the policy.
pub async fn simulate(load: impl Fn() -> Result<PolicySet>, only: Option<&str>) -> Result<Report> {
    let policy = load()?;
    let setting = Setting::of(&policy, only)?;
    let runs = [
        setting.run("adaptive", policy).await?,
        setting.run("fixed", load()?.without_adapting()).await?,
    ];
    Ok(Report { target_seconds: seconds(setting.target), bin_width: setting.bin_width(), runs })
}

impl Setting {
    fn of(policy: &PolicySet, only: Option<&str>) -> Result<Self> {
        let adapts = |limit: &Limit| limit.features.adaptive.is_some();
        let first = sample::rules(policy, only, "`adaptive`", adapts)?[0];
        let adaptive_limit =
            first.limits.iter().find(|limit| adapts(limit)).context("it has one")?;
        let shares = |limit: &&Limit| {
            std::ptr::eq(*limit, adaptive_limit)
                || adapts(limit)
                    && adaptive_limit.budget_name().is_some()
                    && limit.budget_name() == adaptive_limit.budget_name()
        };
        let of_domain = policy.rules.iter().filter(|rule| {
            rule.id == first.id
                || rule.domain == first.domain && adaptive_limit.budget_name().is_some()
        });
        let mut rules: Vec<_> = of_domain
            .filter_map(|rule| Some((rule, rule.limits.iter().find(shares)?.features.adaptive?)))
            .collect();
        rules.sort_by_key(|(_, adaptive)| std::cmp::Reverse(adaptive.limit));
        let highest = rules[0].1;
        ensure!(
            highest.limit <= LARGEST_LIMIT,
            "the scenario takes a `limit` of up to {LARGEST_LIMIT}"
        );
        let callers: Vec<_> = (rules.iter())
            .filter_map(|(rule, _)| {
                let entries = sample::caller(policy, rule, |_| None)?;
                Some((rule.label.to_string(), sample::request(rule, &entries, 1)))
            })
            .collect();
        ensure!(!callers.is_empty(), "the scenario has no traffic");
        Ok(Self { callers, workers: (highest.limit / 32).max(1) * 2, target: highest.latency })
    }

    fn bin_width(&self) -> Micros {
        TARGETS_PER_BIN * self.target
    }

    fn choose_caller(&self, rng: &mut Rng) -> usize {
        match self.callers.len() {
            count if count > 1 && rng.f64() > FIRST_PRIORITY / OVERLOAD => rng.usize(1..count),
            _ => 0,
        }
    }

    async fn run(&self, name: &'static str, policy: PolicySet) -> Result<Run> {
        let clock = Clock::manual();
        let (limiter, start) = (Limiter::offline(policy, clock.clone())?, clock.now());
        let (rules, rng) = (limiter.shared.rules(), &mut Rng::with_seed(1));
        let (service_time, by_rule) = (self.target / 4, vec![0; self.callers.len()]);
        let blank = Bin { offered: by_rule.clone(), admitted: by_rule, ..Bin::default() };
        let mut bins = vec![blank; PHASES.len() * BINS_PER_PHASE];
        let (mut service, mut at) = (Service::new(service_time), 0);
        while let Some(&(_, divisor)) =
            PHASES.get((at / self.bin_width()) as usize / BINS_PER_PHASE)
        {
            service.workers = self.workers / divisor;
            while let Some(answer) = service.next_answer(at) {
                clock.set(start + answer.at);
                settle(&limiter, &answer.reservation).await?;
                bins[(answer.at / self.bin_width()) as usize].latencies.push(answer.latency);
            }
            clock.set(start + at);
            let (bin, caller) =
                (&mut bins[(at / self.bin_width()) as usize], self.choose_caller(rng));
            let decision = limiter.decide(&rules, &self.callers[caller].1).await?;
            bin.capacity = service.workers * self.bin_width() / service_time;
            bin.offered[caller] += 1;
            let on_permits = decision
                .limits
                .iter()
                .find(|applied| applied.limit.rate.algorithm.kind().has_permits());
            if let Some(applied) = on_permits.filter(|_| caller == 0) {
                bin.limit = applied.limit.rate.limit;
            }
            if decision.allowed {
                bin.admitted[caller] += 1;
                service.accept(at, decision.reservation.unwrap_or_default());
            }
            at += sample::gap(rng, (service_time as f64 / self.workers as f64 / OVERLOAD).max(1.0));
        }
        let phases = bins.chunks(BINS_PER_PHASE).zip(PHASES);
        let phases = phases.map(|(bins, (name, _))| self.sum_up(name, &bins[BINS_PER_PHASE / 2..]));
        Ok(Run { name, phases: phases.collect(), bins })
    }

    fn sum_up(&self, name: &'static str, bins: &[Bin]) -> Phase {
        let sum = |figure: &dyn Fn(&Bin) -> u64| bins.iter().map(figure).sum::<u64>();
        let span = seconds(self.bin_width()) * bins.len() as f64;
        let rules = self.callers.iter().enumerate().map(|(index, (rule, _))| RuleCalls {
            rule: rule.clone(),
            offered: sum(&|bin| bin.offered[index]),
            admitted: sum(&|bin| bin.admitted[index]),
        });
        Phase {
            name,
            capacity_per_second: sum(&|bin| bin.capacity) as f64 / span,
            goodput_per_second: sum(&|bin| bin.goodput(self.bin_width())) as f64 / span,
            median_latency_seconds: seconds(median_latency(bins)),
            limit: bins.iter().rev().map(|bin| bin.limit).find(|&limit| limit > 0).unwrap_or(0),
            rules: rules.collect(),
        }
    }
}

impl Bin {
    fn goodput(&self, max_wait: Micros) -> u64 {
        self.latencies.iter().filter(|&&latency| latency <= max_wait).count() as u64
    }
}

async fn settle(limiter: &Arc<Limiter>, reservation: &str) -> Result<bool> {
    Ok(limiter.settle(reservation.as_bytes(), Actual::default()).await?.state
        == SettleState::Settled)
}

fn median_latency(bins: &[Bin]) -> Micros {
    let mut all: Vec<_> = bins.iter().flat_map(|bin| &bin.latencies).copied().collect();
    all.sort_unstable();
    all.get(all.len() / 2).copied().unwrap_or(0)
}

fn seconds(span: Micros) -> f64 {
    span as f64 / SECOND as f64
}
