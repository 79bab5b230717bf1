//! One decision from end to end: match, ask the store, fall back, count.

mod decision;
mod denial_cache;
mod overrides;
mod parts;
mod plan;
mod queueing;
mod record;
mod reservation;

#[cfg(test)]
mod reservation_tests;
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
use tokio_util::task::TaskTracker;

pub use self::decision::{Applied, Decision, Matched};
use self::{
    denial_cache::DenialCache, overrides::Overrides, parts::Parts, queueing::Queueing,
    reservation::SlotGuard,
};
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
    /// The caller waits for its turn in a leaky bucket itself.
    pub no_wait: bool,
}

pub struct Descriptor {
    pub entries: Vec<Entry>,
    pub cost: u64,
    /// Whether the cost was given for this descriptor.
    pub has_own_cost: bool,
    pub refund: bool,
    pub rate: Option<RateOverride>,
}

impl Descriptor {
    /// The reservation that it settles, if that is what it is for.
    fn settles(&self) -> Option<&[u8]> {
        match &self.entries[..] {
            [entry] if entry.key == "penstock.settle" => Some(&entry.value),
            _ => None,
        }
    }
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
    pub max_reservations: usize,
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
    pub overrides: Overrides,
    denials: DenialCache,
}

impl Shared {
    pub fn new(policy: PolicySet, settings: Settings, clock: Clock, metrics: Metrics) -> Self {
        Self {
            rules: ArcSwap::from_pointee(Rules { stats: PolicyStats::new(&policy, None), policy }),
            memory: Arc::new(MemoryStore::new(
                settings.max_keys,
                settings.max_reservations,
                clock.clone(),
            )),
            replicas: AtomicU64::new(1),
            queueing: Queueing::new(settings.max_held),
            overrides: Overrides::default(),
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
            gauge!("penstock_overrides").set(self.overrides.len() as f64);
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
    settling: TaskTracker,
}

impl Limiter {
    pub fn new(shared: Arc<Shared>, store: Store) -> Arc<Self> {
        Arc::new(Self { shared, store, settling: TaskTracker::new() })
    }

    /// Fails only if the store does and a limit says `on_store_failure: error`.
    pub async fn decide<'r>(
        self: &Arc<Self>,
        rules: &'r Rules,
        request: &Request,
    ) -> Result<Decision<'r>, Failure> {
        let (started, shared) = (time::now(), &*self.shared);
        if request.descriptors.iter().any(|descriptor| descriptor.settles().is_some()) {
            Box::pin(self.settle_descriptors(request)).await;
        }
        let (mut decision, call) = plan::plan(self, rules, request, started);
        let call = Arc::new(call);
        let mut slots = SlotGuard::new(self, &call);
        let result = match call.checks.is_empty() {
            true => Ok(()),
            false => self.consult(&mut decision, &call, request.deadline).await,
        };
        if !decision.allowed && !decision.is_degraded() {
            slots.disarm();
        }
        if decision.allowed
            && result.is_ok()
            && decision.limits.iter().any(|one| one.hold().is_some())
        {
            decision.reservation = Box::pin(self.reserve(&decision, &call, request.deadline)).await;
        }
        record::record(shared, rules, request, &decision);
        if shared.settings.shadow {
            decision.waive();
        }
        shared.metrics.call_duration.record(time::now() - started);
        result?;
        if !request.no_wait {
            shared.queueing.hold(std::mem::take(&mut decision.delay), request.deadline).await;
        }
        if decision.reservation.is_some() {
            slots.disarm();
        }
        Ok(decision)
    }

    /// Of two descriptors for one reservation, the one with a cost wins.
    async fn settle_descriptors(self: &Arc<Self>, request: &Request) {
        let mut costs = indexmap::IndexMap::<&[u8], Option<u64>>::new();
        for descriptor in &request.descriptors {
            if let Some(id) = descriptor.settles() {
                let cost = costs.entry(id).or_default();
                *cost = cost.or(descriptor.has_own_cost.then_some(descriptor.cost));
            }
        }
        let settling = join_all(costs.into_iter().map(|(id, cost)| self.settle(id, cost)));
        match request.deadline {
            Some(deadline) => drop(tokio::time::timeout_at(deadline, settling).await),
            None => drop(settling.await),
        }
    }

    async fn consult(
        &self,
        decision: &mut Decision<'_>,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let Shared { denials, clock, metrics, .. } = &*self.shared;
        let stamp = denials.stamp(call);
        if let Some(verdict) = denials.answer(call, stamp, clock, &self.store) {
            metrics.denial_cache_hits.increment(1);
            decision.conclude(call, verdict);
            return Ok(());
        }
        let group = self.store.group_of(&call.keys[0]);
        let whole = match call.keys[1..].iter().all(|key| self.store.group_of(key) == group) {
            true => Some(self.store.decide(call, deadline).await),
            false => None,
        };
        let (mut verdict, result) = match whole {
            Some(Ok(verdict)) => (verdict, Ok(())),
            failed => {
                let parts = Parts::new(self, call, &mut decision.limits, deadline);
                Box::pin(parts.decide(failed.and_then(Result::err))).await
            }
        };
        denials.learn(call, &mut verdict, stamp, clock, &self.store);
        decision.conclude(call, verdict);
        result
    }

    /// Makes the budgets of a call full again, and gives their limits' names.
    pub async fn reset(&self, rules: &Rules, request: &Request) -> Result<Vec<String>, Failure> {
        let (decision, call) = plan::plan(self, rules, request, time::now());
        self.shared.denials.forget(&call.keys);
        for store in self.stores() {
            futures_util::future::try_join_all(call.keys.iter().map(|key| store.forget(key)))
                .await?;
        }
        call.keys.iter().for_each(|key| self.shared.denials.void(key));
        Ok(decision.limits.iter().map(|applied| applied.limit.public_name.to_string()).collect())
    }

    /// Waits until the store has heard everything.
    pub async fn finish(&self) {
        self.settling.close();
        self.settling.wait().await;
        self.store.flush().await;
    }

    /// Writes the costs that the denial cache has skipped.
    pub async fn write_arrears(&self) {
        for calls in self.shared.denials.take_arrears(self.shared.clock.now()).chunks(1024) {
            join_all(calls.iter().map(|call| self.store.decide(call, None))).await;
        }
    }
}
