//! Decides how many of the worker threads are active, and deals the connections out among them.
//!
//! One busy thread costs less for each call than two that are half idle, because it sleeps less often and
//! makes larger batches. So connections are kept on as few threads as the load allows.

#[cfg(test)]
mod tests;

use std::{
    ops::RangeInclusive,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::time::Instant;

/// How often a worker that has traffic reports its load. A burst gets more threads within twice this time.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(10);
/// A worker is saturated above this load, which is the share of one core that it uses.
const SATURATED: f64 = 0.9;
/// Workers are added if their average load is above this.
const HIGH_LOAD: f64 = 0.6;
/// Workers are given up if the rest would have an average load below this.
const LOW_LOAD: f64 = 0.45;
/// The time over which those averages are taken. An uneven load is dealt out again at most this often.
const PERIOD: Duration = Duration::from_secs(1);

pub struct Scaling {
    bounds: RangeInclusive<usize>,
    /// The active workers are the first ones.
    active: AtomicUsize,
    /// Counts the deals. After a deal, each connection takes a worker when it next has traffic. The busy
    /// connections do so first, so they are spread evenly however many idle ones there are.
    deal: AtomicUsize,
    /// gRPC connections take their turns separately from HTTP ones, many of which are only probes.
    turns: [AtomicUsize; 2],
    loads: Mutex<Loads>,
}

struct Loads {
    /// Each worker's latest load, and when it was reported.
    latest: Vec<(f64, Instant)>,
    period_start: Instant,
    /// The sum of the total loads at each report since `period_start`, and the number of those reports.
    sum: f64,
    reports: u32,
}

impl Scaling {
    pub fn new(bounds: RangeInclusive<usize>, now: Instant) -> Self {
        let (least, most) = bounds.clone().into_inner();
        let loads =
            Loads { latest: vec![(0.0, now); most], period_start: now, sum: 0.0, reports: 0 };
        let (deal, turns) = Default::default();
        Self { bounds, active: least.into(), deal, turns, loads: loads.into() }
    }

    pub fn most(&self) -> usize {
        *self.bounds.end()
    }

    pub fn active(&self) -> usize {
        self.active.load(Relaxed)
    }

    pub fn deal(&self) -> usize {
        self.deal.load(Acquire)
    }

    /// Returns the worker for a connection that is new, or that has not had one from the latest deal.
    pub fn next_worker(&self, is_grpc: bool) -> usize {
        self.turns[usize::from(is_grpc)].fetch_add(1, Relaxed) % self.active()
    }

    pub fn report(&self, worker: usize, load: f64, now: Instant) {
        let (mut loads, active) = (self.loads.lock(), self.active());
        loads.latest[worker] = (load, now);
        // A worker with no traffic makes no reports.
        let recent = loads.latest.iter().filter(|(_, at)| now - *at < 5 * REPORT_INTERVAL);
        let total: f64 = recent.map(|(load, _)| load).sum();
        (loads.sum, loads.reports) = (loads.sum + total, loads.reports + 1);
        let average = loads.sum / f64::from(loads.reports);

        if load > SATURATED && self.workers_for(total, HIGH_LOAD) > active {
            self.deal_among(self.workers_for(total, HIGH_LOAD));
        } else if now - loads.period_start < PERIOD {
            return;
        } else {
            let wanted = active
                .clamp(self.workers_for(average, HIGH_LOAD), self.workers_for(average, LOW_LOAD));
            let is_uneven = load > SATURATED && total - load < (active - 1) as f64 * HIGH_LOAD;
            if wanted != active || is_uneven {
                self.deal_among(wanted);
            }
        }
        (loads.period_start, loads.sum, loads.reports) = (now, 0.0, 0);
    }

    fn workers_for(&self, total: f64, load_of_each: f64) -> usize {
        ((total / load_of_each).ceil() as usize).clamp(*self.bounds.start(), *self.bounds.end())
    }

    fn deal_among(&self, workers: usize) {
        self.active.store(workers, Relaxed);
        self.deal.fetch_add(1, Release);
    }
}
