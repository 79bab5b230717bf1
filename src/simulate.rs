//! Replays traffic through the real matcher and algorithms, on a virtual clock.

mod aside;
mod bursts;
mod columns;
mod contender;
mod plot;
mod reorder;
mod rows;
mod scenario;
mod timeline;

use serde::Serialize;

use self::timeline::Timeline;
pub use self::{
    aside::Aside,
    columns::{Columns, DescriptorSpec},
    contender::{Caller, Contender, Outcome},
    plot::draw,
    reorder::Reorder,
    rows::read_rows,
    scenario::Scenario,
};
use crate::{
    limiter::Request,
    telemetry::{Tally, Who, heaviest},
    time::{Micros, SECOND},
};

const CALLERS_TRACKED: usize = 16_384;
const CALLERS_SHOWN: usize = 10;
/// Calls between sweeps, at least. More are left while more budgets are live.
const SWEEP_EVERY: usize = 1 << 16;

pub struct Arrival {
    pub at: Micros,
    pub request: Request,
}

/// The same traffic, offered to each of several policies.
pub struct Simulation {
    contenders: Vec<Contender>,
    /// When the second is weighed against the first: by caller, the calls that it gains and loses.
    changes: Option<Tally>,
    changed: [u64; 2],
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
    /// By the calls that each gains or loses on balance.
    pub gainers: Vec<Caller>,
    pub losers: Vec<Caller>,
}

impl Simulation {
    /// `start` is where the plot begins, if not at the first call.
    pub fn new(contenders: Vec<Contender>, weighs_second: bool, start: Option<Micros>) -> Self {
        let (changes, timeline) = (
            weighs_second.then(|| Tally::new(CALLERS_TRACKED)),
            Timeline::new(contenders.len(), start),
        );
        Self { contenders, changes, changed: [0; 2], timeline, calls: 0 }
    }

    /// In order of time.
    pub fn offer(&mut self, Arrival { at, request }: &Arrival) {
        let cost = request.descriptors.iter().map(|descriptor| descriptor.cost).max().unwrap_or(0);
        self.calls += 1;
        self.timeline.offer(*at, cost);
        let mut admitted = [false; 2];
        for (index, contender) in self.contenders.iter_mut().enumerate() {
            if let Some(delay) = contender.decide(*at, request) {
                self.timeline.admit(index, at + delay, cost);
                admitted[index.min(1)] = true;
            }
        }
        if let Some(changes) = self.changes.as_mut().filter(|_| admitted[0] != admitted[1]) {
            self.changed[usize::from(admitted[0])] += 1;
            let is_secret =
                |entry: &_| self.contenders.iter().any(|contender| contender.is_secret(entry));
            for descriptor in &request.descriptors {
                let who = Who { domain: &request.domain, entries: &descriptor.entries };
                changes.add(who, [admitted[1].into(), admitted[0].into()], is_secret);
            }
        }
    }

    pub fn report(self) -> Report {
        let change = self.changes.map(|changes| {
            let most = |balance: fn([u64; 2]) -> u64| {
                let ranked = heaviest(changes.iter().cloned(), CALLERS_SHOWN, balance);
                ranked
                    .into_iter()
                    .map(|one| Caller {
                        calls: balance(one.counts),
                        domain: one.domain,
                        descriptor: one.descriptor,
                    })
                    .collect()
            };
            let [newly_admitted, newly_denied] = self.changed;
            let (gainers, losers) = (
                most(|[up, down]| up.saturating_sub(down)),
                most(|[up, down]| down.saturating_sub(up)),
            );
            Change { newly_admitted, newly_denied, gainers, losers }
        });
        let outcomes = self.contenders.into_iter().map(Contender::finish).collect();
        let seconds = self.timeline.span() as f64 / SECOND as f64;
        Report { calls: self.calls, seconds, outcomes, change, timeline: self.timeline }
    }
}
