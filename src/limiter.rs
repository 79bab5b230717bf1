//! One decision from end to end: match, ask the store, fall back, count.

mod decision;
mod denial_cache;
mod parts;
mod plan;
mod queueing;
mod record;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::join_all;
use metrics::{counter, gauge};

pub use self::decision::{Applied, Decision, Matched};
use self::{denial_cache::DenialCache, parts::Parts, queueing::Queueing};
use crate::{
    policy::{Entry, FailureAnswer, PolicySet},
    store::{Call, Failure, MemoryStore, Store},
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
    /// Budgets in memory.
    pub max_keys: usize,
    /// Calls waiting in leaky buckets.
    pub max_held: usize,
    /// Calls in the denial cache; 0 turns it off.
    pub denial_cache_size: usize,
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
    /// The store when there is no Redis, and otherwise where `local` answers are decided.
    pub memory: Arc<MemoryStore>,
    /// How many replicas were last known to share the store.
    pub replicas: AtomicU64,
    pub queueing: Queueing,
    denials: DenialCache,
}

impl Shared {
    pub fn new(policy: PolicySet, settings: Settings, clock: Clock, metrics: Metrics) -> Self {
        Self {
            rules: ArcSwap::from_pointee(Rules { stats: PolicyStats::new(&policy, None), policy }),
            memory: Arc::new(MemoryStore::new(settings.max_keys, clock.clone())),
            replicas: AtomicU64::new(1),
            queueing: Queueing::new(settings.max_held),
            denials: DenialCache::new(settings.denial_cache_size),
            settings,
            clock,
            metrics,
        }
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// Budgets are untouched, since they are named by what they are and not by their rule.
    pub fn replace_policy(&self, policy: PolicySet) -> Arc<Rules> {
        let earlier = self.rules();
        let stats = PolicyStats::new(&policy, Some((&earlier.policy, &earlier.stats)));
        self.rules.swap(Arc::new(Rules { policy, stats }))
    }

    /// The metrics page. `more` may record further series.
    pub fn render_metrics(&self, more: impl FnOnce()) -> String {
        let rules = self.rules();
        self.metrics.render(|| {
            rules.stats.record(&rules.policy);
            gauge!("penstock_replicas").set(self.replicas.load(Relaxed) as f64);
            gauge!("penstock_held_calls").set(self.queueing.held() as f64);
            gauge!("penstock_memory_keys").set(self.memory.keys() as f64);
            counter!("penstock_memory_evictions_total").absolute(self.memory.evicted());
            more();
        })
    }
}

pub struct Limiter {
    pub shared: Arc<Shared>,
    pub store: Store,
}

impl Limiter {
    /// Fails only if the store does and a limit says `on_store_failure: error`.
    pub async fn decide<'r>(
        &self,
        rules: &'r Rules,
        request: &Request,
    ) -> Result<Decision<'r>, Failure> {
        let (started, shared) = (time::now(), &*self.shared);
        let (mut decision, call) = plan::plan(shared, rules, request, started);
        let result = match call.checks.is_empty() {
            true => Ok(()),
            false => self.consult(&mut decision, Arc::new(call), request.deadline).await,
        };
        record::record(shared, rules, request, &decision);
        if shared.settings.shadow {
            decision.waive();
        }
        shared.metrics.call_duration.record(time::now() - started);
        result.map(|()| decision)
    }

    async fn consult(
        &self,
        decision: &mut Decision<'_>,
        call: Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let Shared { denials, clock, metrics, .. } = &*self.shared;
        let stamp = denials.stamp(&call);
        if let Some(verdict) = denials.answer(&call, stamp, clock, &self.store) {
            metrics.denial_cache_hits.increment(1);
            decision.conclude(&call, verdict);
            return Ok(());
        }
        let group = self.store.group_of(&call.keys[0]);
        let whole = match call.keys[1..].iter().all(|key| self.store.group_of(key) == group) {
            true => Some(self.store.decide(&call, deadline).await),
            false => None,
        };
        let (mut verdict, result) = match whole {
            Some(Ok(verdict)) => (verdict, Ok(())),
            failed => {
                let parts = Parts::new(self, &call, &mut decision.limits, deadline);
                Box::pin(parts.decide(failed.and_then(Result::err))).await
            }
        };
        denials.learn(&call, &mut verdict, stamp, clock, &self.store);
        decision.conclude(&call, verdict);
        result
    }

    /// Writes the costs that the denial cache has skipped.
    pub async fn write_arrears(&self) {
        for calls in self.shared.denials.take_arrears(self.shared.clock.now()).chunks(1024) {
            join_all(calls.iter().map(|call| self.store.decide(call, None))).await;
        }
    }
}
