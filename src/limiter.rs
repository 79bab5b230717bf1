//! One decision from end to end: match, ask the store, fall back, count.

mod arrears;
mod decision;
mod denial_cache;
mod explain;
mod leases;
mod overrides;
mod parts;
mod plan;
mod queueing;
mod record;
mod request;
mod reservation;
mod shared;

#[cfg(test)]
mod denial_tests;
#[cfg(test)]
mod format_tests;
#[cfg(test)]
mod lease_tests;
#[cfg(test)]
mod reservation_tests;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use tokio_util::task::TaskTracker;

pub use self::{
    decision::{Applied, Decision, Matched},
    explain::{ExplainedLimit, Explanation},
    request::{Descriptor, RateOverride, Request},
    shared::{Quirks, Rules, Settings, Shared},
};
use self::{parts::Parts, reservation::SlotGuard};
use crate::{
    policy::PolicySet,
    store::{Call, Failure, Store, Verdict},
    telemetry::{Metrics, Tracker},
    time::{self, Clock, Instant},
};

pub struct Limiter {
    pub shared: Arc<Shared>,
    pub store: Store,
    /// Settles and top-ups, which outlive their calls.
    background: TaskTracker,
    callers: Option<Arc<Tracker>>,
}

impl Limiter {
    pub fn new(shared: Arc<Shared>, store: Store) -> Arc<Self> {
        let callers = shared.top.tracker(shared.settings.top_size);
        Arc::new(Self { shared, store, background: TaskTracker::new(), callers })
    }

    /// For tools, with budgets in memory.
    pub fn offline(policy: PolicySet, clock: Clock) -> anyhow::Result<Arc<Self>> {
        let shared = Shared::new(Settings::OFFLINE, clock, Metrics::new()?);
        shared.replace_policy(policy);
        let store = Store::Memory(shared.memory.clone());
        Ok(Self::new(Arc::new(shared), store))
    }

    /// Counts nothing and opens no reservation, so slots stay taken until `hold` ends.
    pub fn decide_in_memory<'r>(
        &self,
        rules: &'r Rules,
        request: &Request,
    ) -> (Decision<'r>, Call) {
        let (mut decision, call) = plan::plan(self, rules, request);
        decision.conclude(&call, self.shared.memory.decide(&call));
        (decision, call)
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
        let (mut decision, call) = plan::plan(self, rules, request);
        let call = Arc::new(call);
        let mut slots = SlotGuard::new(self, &call);
        let mut result = Ok(());
        if !call.checks.is_empty() {
            let limits = &mut decision.limits;
            let leases = matches!(self.store, Store::Redis(_))
                && limits.iter().any(|one| one.limit.lease.is_some());
            let verdict;
            (verdict, result) = match leases {
                true => Box::pin(self.consult_with_leases(&call, limits, request.deadline)).await,
                false => self.consult(&call, limits.iter_mut(), request.deadline).await,
            };
            decision.conclude(&call, verdict);
        }
        if !decision.allowed && !decision.is_degraded() {
            slots.disarm();
        }
        if decision.allowed
            && result.is_ok()
            && decision.limits.iter().any(|one| one.hold().is_some())
        {
            decision.reservation = Box::pin(self.reserve(&decision, &call, request.deadline)).await;
        }
        record::record(self, rules, request, &decision);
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

    /// `limits` are those of the call's checks.
    async fn consult<'a, 'r: 'a>(
        &self,
        call: &Arc<Call>,
        limits: impl Iterator<Item = &'a mut Applied<'r>>,
        deadline: Option<Instant>,
    ) -> (Verdict, Result<(), Failure>) {
        let Shared { arrears, denials, clock, metrics, .. } = &*self.shared;
        let stamp = denials.stamp(call);
        let owe = |index, cost, mark| arrears.add(call, index, cost, mark, &self.store);
        if let Some(verdict) = denials.answer(call, stamp, clock, owe) {
            metrics.denial_cache_hits.increment(1);
            return (verdict, Ok(()));
        }
        arrears.pay(call, &self.store);
        let group = self.store.group_of(&call.keys[0]);
        let whole = match call.keys[1..].iter().all(|key| self.store.group_of(key) == group) {
            true => Some(self.store.decide(call, deadline).await),
            false => None,
        };
        let (mut verdict, result) = match whole {
            Some(Ok(verdict)) => (verdict, Ok(())),
            failed => {
                let parts = Parts::new(self, call, limits.collect(), deadline);
                Box::pin(parts.decide(failed.and_then(Result::err))).await
            }
        };
        denials.learn(call, &mut verdict, stamp, clock);
        (verdict, result)
    }

    /// Makes the budgets of a call full again, and gives their limits' names.
    pub async fn reset(&self, rules: &Rules, request: &Request) -> Result<Vec<String>, Failure> {
        let (decision, call) = plan::plan(self, rules, request);
        for key in &call.keys {
            self.shared.arrears.take(key);
            self.shared.leases.forget(key);
        }
        for store in self.stores() {
            try_join_all((0..call.keys.len()).map(|index| store.forget(&call, index))).await?;
        }
        call.keys.iter().for_each(|key| self.shared.denials.void(key));
        Ok(decision.limits.iter().map(|applied| applied.limit.public_name.to_string()).collect())
    }

    /// Waits until the store has heard everything.
    pub async fn finish(&self) {
        self.background.close();
        self.background.wait().await;
        self.store.flush().await;
    }

    /// Writes the costs that the denial cache has skipped.
    pub async fn write_arrears(&self) {
        for calls in self.shared.arrears.take_all().chunks(1024) {
            join_all(calls.iter().map(|call| self.store.decide(call, None))).await;
        }
    }
}
