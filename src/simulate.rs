//! Replays traffic through the real matcher and algorithms, on a virtual clock.

mod access_log;
mod amounts;
mod bursts;
mod cell;
mod chart;
mod columns;
mod container;
mod filter;
mod json;
mod merge;
mod plot;
mod policy_run;
mod pool_scenario;
mod proxy;
mod reorder;
mod rows;
mod sample;
mod scenario;
mod stage;
mod tenants;
mod timeline;
mod timing;
pub mod upstream;
mod values;

#[cfg(test)]
mod tests;

use std::ops::AddAssign;

use serde::Serialize;

use self::timeline::Timeline;
pub use self::{
    access_log::{LogFormat, LogReader},
    amounts::MissingAmounts,
    columns::{Columns, DescriptorSpec},
    filter::Filter,
    merge::{Line, TraceFile, merge},
    plot::draw,
    policy_run::{CallerCalls, Outcome, PolicyRun},
    reorder::Reorder,
    scenario::Scenario,
    stage::Stage,
    tenants::TenantOutcome,
    timing::Units,
    values::Unit,
};
use crate::{
    limiter::Request,
    policy::Entry,
    telemetry::{Caller, HeavyHitters, heaviest},
    time::{Micros, SECOND},
};

const CALLERS_TRACKED: usize = 16_384;
const CALLERS_SHOWN: usize = 10;
/// The fewest calls between removals of expired budgets. If more budgets than this are live, removals are
/// that many calls apart, so that their cost for each call stays constant.
const EXPIRY_EVERY: usize = 1 << 16;

/// A call, and when it is made.
pub struct Arrival {
    pub at: Micros,
    /// The time from the call's admission until it is settled.
    pub duration: Option<Micros>,
    pub request: Request,
}

impl Arrival {
    /// About how much memory its entries take.
    pub fn bytes(&self) -> usize {
        let entries = self.request.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
        let size = |entry: &Entry| size_of::<Entry>() + entry.key.len() + entry.value.len();
        self.request.domain.len() + entries.map(size).sum::<usize>()
    }
}

/// The same traffic, offered to each of several policies.
pub struct Simulation {
    runs: Vec<PolicyRun>,
    comparison: Option<Comparison>,
    timeline: Timeline,
    calls: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub calls: u64,
    pub seconds: f64,
    pub outcomes: Vec<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    #[serde(skip)]
    timeline: Timeline,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub newly_admitted: u64,
    pub newly_denied: u64,
    /// The callers ranked by their net gain, and below by their net loss, in admitted calls.
    pub gainers: Vec<CallerCalls>,
    pub losers: Vec<CallerCalls>,
}

impl Simulation {
    /// With `compare`, the report says what the second of two runs changes from the first. `start`
    /// is where the plot begins, if not at the first call.
    pub fn new(runs: Vec<PolicyRun>, compare: bool, start: Option<Micros>) -> Self {
        let comparison = compare.then(|| Comparison {
            total: Shift::default(),
            by_caller: HeavyHitters::new(CALLERS_TRACKED),
        });
        Self { timeline: Timeline::new(runs.len(), start), runs, comparison, calls: 0 }
    }

    /// Arrivals must come in order of time.
    pub fn offer(&mut self, arrival: &Arrival) {
        let Arrival { at, request, .. } = arrival;
        let cost = request.descriptors.iter().map(|descriptor| descriptor.cost).max().unwrap_or(0);
        self.calls += 1;
        self.timeline.offer(*at, cost);
        let mut first_admits = false;
        let mut other_admits = false;
        for (index, run) in self.runs.iter_mut().enumerate() {
            if let Some(delay) =
                run.decide(arrival, Some(&mut self.timeline).filter(|_| index == 0))
            {
                self.timeline.add(index, at + delay, cost);
                first_admits |= index == 0;
                other_admits |= index > 0;
            }
        }
        if let Some(comparison) = &mut self.comparison
            && first_admits != other_admits
        {
            let shift = Shift { gained: other_admits.into(), lost: first_admits.into() };
            comparison.total += shift;
            let is_secret =
                |key: &_| self.runs.iter().any(|run| run.is_secret(&request.domain, key));
            for descriptor in &request.descriptors {
                // The newer policy says who a caller is, if it gives the key a type.
                let normalized = |entry: &Entry| {
                    let mut newest_first = self.runs.iter().rev();
                    let typed = newest_first.find_map(|run| run.normalized(&request.domain, entry));
                    typed.unwrap_or_else(|| entry.clone())
                };
                let entries = &Vec::from_iter(descriptor.entries.iter().map(normalized));
                let caller = Caller { domain: &request.domain, entries };
                comparison.by_caller.add(caller, shift, is_secret);
            }
        }
    }

    pub fn report(self) -> Report {
        Report {
            calls: self.calls,
            seconds: self.timeline.span() as f64 / SECOND as f64,
            outcomes: self.runs.into_iter().map(|run| run.finish(self.timeline.span())).collect(),
            change: self.comparison.map(Comparison::finish),
            timeline: self.timeline,
        }
    }
}

/// The calls that the second policy decides differently from the first.
struct Comparison {
    total: Shift,
    by_caller: HeavyHitters<Shift>,
}

/// Calls that only the second policy admits, and calls that only the first does.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shift {
    gained: u64,
    lost: u64,
}

impl AddAssign for Shift {
    fn add_assign(&mut self, other: Self) {
        self.gained += other.gained;
        self.lost += other.lost;
    }
}

impl Comparison {
    fn finish(self) -> Change {
        let most = |balance: fn(&Shift) -> u64| {
            let ranked = heaviest(self.by_caller.iter().cloned(), CALLERS_SHOWN, balance);
            ranked
                .into_iter()
                .map(|caller| CallerCalls {
                    calls: balance(&caller.counts),
                    domain: caller.domain,
                    descriptor: caller.descriptor,
                })
                .collect()
        };
        Change {
            newly_admitted: self.total.gained,
            newly_denied: self.total.lost,
            gainers: most(|shift| shift.gained.saturating_sub(shift.lost)),
            losers: most(|shift| shift.lost.saturating_sub(shift.gained)),
        }
    }
}
