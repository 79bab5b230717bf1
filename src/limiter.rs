//! One decision from end to end: match, ask the store, fall back, count.

mod decision;
mod fallback;
mod plan;
mod record;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;

pub use self::decision::{Applied, Decision, Matched};
use crate::{
    policy::{Entry, FailureAnswer, PolicySet},
    store::{Failure, Store},
    telemetry::{Metrics, PolicyStats},
    time::{self, Clock, Instant, Micros},
};

pub struct Request {
    pub domain: Bytes,
    pub descriptors: Vec<Descriptor>,
    /// When the answer must be on its way.
    pub deadline: Option<Instant>,
}

pub struct Descriptor {
    pub entries: Vec<Entry>,
    pub cost: u64,
    pub refund: bool,
    pub rate: Option<RateOverride>,
}

/// A rate that the caller asks for.
#[derive(Clone, Copy)]
pub struct RateOverride {
    pub limit: u64,
    /// Zero if the caller gave no valid unit.
    pub period: Micros,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub on_store_failure: FailureAnswer,
    /// Decide and count as usual, but deny and delay nothing.
    pub shadow: bool,
    /// Lines a second for each rule.
    pub denial_log_rate: u64,
}

/// A policy and its counts. A decision sees one of these from start to finish.
pub struct Rules {
    pub policy: PolicySet,
    pub stats: PolicyStats,
}

/// What every thread's limiter has in common.
pub struct Shared {
    rules: ArcSwap<Rules>,
    settings: Settings,
    clock: Clock,
    pub metrics: Metrics,
}

impl Shared {
    pub fn new(policy: PolicySet, settings: Settings, clock: Clock, metrics: Metrics) -> Self {
        let rules = Rules { stats: PolicyStats::new(&policy), policy };
        Self { rules: ArcSwap::from_pointee(rules), settings, clock, metrics }
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }
}

pub struct Limiter {
    pub shared: Arc<Shared>,
    store: Store,
}

impl Limiter {
    pub fn new(shared: Arc<Shared>, store: Store) -> Self {
        Self { shared, store }
    }

    /// Fails only if the store does and a limit says `on_store_failure: error`.
    pub async fn decide<'r>(
        &self,
        rules: &'r Rules,
        request: &Request,
    ) -> Result<Decision<'r>, Failure> {
        let (started, settings) = (time::now(), &self.shared.settings);
        let (mut decision, call) = plan::plan(rules, request, started);
        let mut result = Ok(());
        if !call.checks.is_empty() {
            let call = Arc::new(call);
            match self.store.decide(&call, request.deadline).await {
                Ok(verdict) => decision.conclude(&call, verdict),
                Err(failure) => {
                    let count = || metrics::counter!("penstock_store_failures_total", "cause" => failure.label());
                    self.shared.metrics.with(count).increment(1);
                    result = fallback::answer(&mut decision, &call, failure, settings);
                }
            }
        }
        record::record(&self.shared, rules, request, &decision);
        if settings.shadow {
            decision.waive();
        }
        self.shared.metrics.call_duration.record(time::now() - started);
        result.map(|()| decision)
    }

    /// Holds an admitted call until its place in a leaky bucket comes up.
    pub async fn hold(&self, decision: &Decision<'_>, request: &Request) {
        if decision.delay > 0 {
            // The delay was judged to fit before the trip to the store, which has used some of it.
            let turn = time::now() + Duration::from_micros(decision.delay);
            tokio::time::sleep_until(request.deadline.map_or(turn, |at| at.min(turn))).await;
        }
    }
}
