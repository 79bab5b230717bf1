//! Replays traffic through the real matcher and algorithms, on a virtual clock.

mod access_log;
mod amounts;
mod bursts;
mod cell;
mod chart;
mod columns;
mod comparison;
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

use serde::Serialize;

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
use self::{
    comparison::{Change, Comparison},
    timeline::Timeline,
};
use crate::{
    limiter::Request,
    policy::Entry,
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

impl Simulation {
    /// With `compare`, the report says what the second of two runs changes from the first. `start`
    /// is where the plot begins, if not at the first call.
    pub fn new(runs: Vec<PolicyRun>, compare: bool, start: Option<Micros>) -> Self {
        let comparison = compare.then(Comparison::new);
        Self { timeline: Timeline::new(runs.len(), start), runs, comparison, calls: 0 }
    }

    /// Arrivals must come in order of time.
    pub fn offer(&mut self, arrival: &Arrival) {
        let Arrival { at, request, .. } = arrival;
        let cost = request.descriptors.iter().map(|descriptor| descriptor.cost).max().unwrap_or(0);
        self.calls += 1;
        self.timeline.offer(*at, cost);
        // The denials of the first run and of the second.
        let mut denials = [None, None];
        for (index, run) in self.runs.iter_mut().enumerate() {
            match run.decide(arrival, Some(&mut self.timeline).filter(|_| index == 0)) {
                Ok(delay) => self.timeline.add(index, at + delay, cost),
                Err(denial) => denials[index.min(1)] = Some(denial),
            }
        }
        match (&mut self.comparison, &denials) {
            (Some(comparison), [Some(denial), None]) => {
                comparison.add(&self.runs, request, denial, true)
            }
            (Some(comparison), [None, Some(denial)]) => {
                comparison.add(&self.runs, request, denial, false)
            }
            _ => {}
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
