//! One decision from end to end: match, ask the store, fall back, count.

mod adjustments;
mod budget;
mod callers;
mod chain;
mod costs;
mod decision;
mod explain;
mod grants;
mod in_force;
mod overrides;
pub mod owner;
mod plan;
mod pools;
mod queueing;
mod record;
mod request;
mod reservations;
mod shared;

#[cfg(test)]
mod adjustment_tests;
#[cfg(test)]
mod amount_tests;
#[cfg(test)]
mod anchor_tests;
#[cfg(test)]
mod block_tests;
#[cfg(test)]
mod denial_tests;
#[cfg(test)]
mod fault_tests;
#[cfg(test)]
mod format_tests;
#[cfg(test)]
mod lease_tests;
#[cfg(test)]
mod ledger_tests;
#[cfg(test)]
mod override_tests;
#[cfg(test)]
mod pool_tests;
#[cfg(test)]
mod reservation_tests;
#[cfg(test)]
mod settle_tests;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::join_all, stream};

pub use self::{
    adjustments::{AdjustError, Adjusted, Adjustment},
    costs::why_cost_is_unpriced,
    decision::{Applied, Decision, Matched},
    explain::{ExplainedLimit, Explanation},
    grants::Grant,
    overrides::{Address, Details},
    pools::AdaptiveLimit,
    request::{Descriptor, RateOverride, Request},
    reservations::{Actual, SettleError, SettleState, Settlement},
    shared::{Quirks, RuleCounters, Rules, Settings, Shared},
};
use self::{chain::Chain, overrides::Overrides, reservations::Reservations};
use crate::{
    background::{Background, Maintenance},
    policy::PolicySet,
    store::{Call, Catalog, Failure, Store},
    telemetry::{Metrics, SettleResult, Tracker},
    time::{self, Clock},
};

const RESET_AT_ONCE: usize = 128;

/// One limit whose budget a reset has made full again.
pub struct Emptied {
    pub descriptor: usize,
    pub name: Arc<str>,
    /// Just before. None if that could not be read.
    pub used: Option<u64>,
}

/// One thread's limiter.
pub struct Limiter {
    pub shared: Arc<Shared>,
    pub overrides: Arc<Overrides>,
    /// What outlives its call: settles, top-ups, give-backs, late verdicts and operators' changes.
    pub background: Background,
    chain: Arc<Chain>,
    reservations: Arc<Reservations>,
    callers: Option<Arc<Tracker>>,
}

impl Limiter {
    /// Returns once the first attempts to reach the stores have ended, either way.
    pub async fn connect(shared: Arc<Shared>) -> Arc<Self> {
        let (background, hits) = (Background::default(), shared.metrics.denial_cache_hits.clone());
        let chain = Chain::connect(&shared.catalog, &shared.chain, hits, &background).await;
        let overrides = Overrides::new(shared.clone(), chain.stores.clone());
        let reservations = Reservations::new(shared.clone(), chain.clone(), background.clone());
        Arc::new(Self {
            callers: shared.top.tracker(shared.settings.top_size),
            overrides: overrides.into(),
            reservations,
            shared,
            chain,
            background,
        })
    }

    /// For tools, with every store in memory.
    pub fn offline(policy: PolicySet, clock: Clock) -> anyhow::Result<Arc<Self>> {
        let metrics = Metrics::new()?;
        let catalog = Catalog::offline(clock.clone(), &metrics);
        let shared = Shared::new(Settings::OFFLINE, catalog, clock, metrics);
        shared.replace_policy(policy)?;
        let limiter = Self::connect(Arc::new(shared)).now_or_never();
        limiter.ok_or_else(|| anyhow::anyhow!("memory needs no connecting"))
    }

    /// Counts nothing and opens no reservation, so permits stay taken until `hold` ends.
    pub fn decide_in_memory<'r>(
        &self,
        rules: &'r Rules,
        request: &Request,
    ) -> (Decision<'r>, Call) {
        let (mut decision, call) = plan::plan(self, rules, request);
        decision.conclude(&call, &self.shared.catalog.memory.decide_now(&call));
        (decision, call)
    }

    /// Fails only if a store does and a limit says `on_store_failure: error`.
    pub async fn decide<'r>(
        self: &Arc<Self>,
        rules: &'r Rules,
        request: &Request,
    ) -> Result<Decision<'r>, Failure> {
        let (started, shared) = (time::now(), &*self.shared);
        let request = &*request.normalized(&rules.policy);
        if request.descriptors.iter().any(|descriptor| descriptor.settles().is_some()) {
            Box::pin(self.settle_descriptors(request)).await;
        }
        let (mut decision, mut call) = plan::plan(self, rules, request);
        if call.items.iter().any(|item| item.handling.lacks_overrides) {
            // It may hold a place in a queue, which the second plan needs.
            drop(decision);
            Box::pin(self.overrides.read_for(&call, request.deadline)).await;
            (decision, call) = plan::plan(self, rules, request);
        }
        let (mut attempt, mut error) = (None, None);
        let parts = self.reservations.plan(request, &decision, &mut call);
        let call = Arc::new(call);
        if !call.items.is_empty() {
            let verdict = &match parts {
                Some(parts) => {
                    let deciding = self.reservations.decide(parts, &call, request.deadline);
                    let (verdict, own) = Box::pin(deciding).await?;
                    attempt = Some(Box::new(own));
                    verdict
                }
                None => self.chain.decide(&call, request.deadline).await,
            };
            decision.conclude(&call, verdict);
            for (item, outcome) in verdict.with_items(&call) {
                shared.adaptive_limits.learn(item, &outcome.reading);
            }
            if let Some(quirks) = &shared.quirks {
                quirks.conclude(&call, &mut decision);
            }
            if decision.is_degraded() {
                record::count_failures(&shared.catalog, &call, verdict);
                // A denial stands: an error would let Envoy admit what a `closed` limit refuses.
                error =
                    decision.error(verdict).filter(|_| decision.allowed && !shared.settings.shadow);
            }
            if decision.allowed && error.is_none() {
                decision.reservation = attempt.as_ref().and_then(|attempt| attempt.reservation());
            }
        }
        record::record(self, rules, request, &decision, &call.items);
        if shared.settings.shadow {
            decision.waive();
        }
        shared.metrics.call_duration.record(time::now() - started);
        error.map_or(Ok(()), Err)?;
        if !request.no_wait {
            shared.queueing.hold(std::mem::take(&mut decision.delay), request.deadline).await;
        }
        if let Some(attempt) = &mut attempt {
            attempt.keep();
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
        let amounts = request.all_amounts();
        let overloaded = request.descriptors.iter().any(Descriptor::says_overloaded);
        let settle =
            |(id, cost)| self.settle(id, Actual { cost, amounts: amounts.clone(), overloaded });
        let settling = join_all(costs.into_iter().map(settle));
        match request.deadline {
            Some(deadline) => drop(tokio::time::timeout_at(deadline, settling).await),
            None => drop(settling.await),
        }
    }

    /// It is carried through even if the future is dropped.
    pub fn settle(
        self: &Arc<Self>,
        id: &[u8],
        actual: Actual,
    ) -> impl Future<Output = Result<Settlement, SettleError>> + use<> {
        let (limiter, id) = (self.clone(), id.to_vec());
        self.background.uncancellable(async move {
            let settled = limiter.reservations.settle(&id, actual).await;
            limiter.shared.metrics.settled(match settled.as_ref().map(|own| own.state) {
                Ok(SettleState::Settled) => SettleResult::Settled,
                Ok(SettleState::AlreadySettled | SettleState::Unknown) => SettleResult::NotOpen,
                Err(SettleError::UnknownAmounts { .. }) => SettleResult::Refused,
                Err(SettleError::Store(_)) => SettleResult::Failed,
            });
            settled
        })
    }

    /// False if the reservation is not open.
    pub async fn renew(&self, id: &[u8]) -> Result<bool, Failure> {
        self.reservations.renew(id).await
    }

    /// Makes the budgets of a call full again.
    pub async fn reset(&self, rules: &Rules, request: &Request) -> Result<Vec<Emptied>, Failure> {
        let (decision, call) = plan::plan(self, rules, request);
        let empty = async |index: usize| {
            let before = self.chain.read(&call.items[index]).await;
            self.chain.reset(&call.items[index]).await?;
            Ok(Emptied {
                descriptor: decision.descriptor_of(index),
                name: decision.limits[index].limit.public_name.clone(),
                used: before.ok().map(|reading| reading.used),
            })
        };
        stream::iter(0..call.items.len()).map(empty).buffered(RESET_AT_ONCE).try_collect().await
    }

    /// This thread's handles, in the catalog's order.
    pub fn stores(&self) -> &[Arc<dyn Store>] {
        &self.chain.stores.handles
    }

    /// Starts what is done by the clock rather than for a call. One limiter does it for all threads.
    pub async fn start_maintenance(&self, maintenance: &mut Maintenance) {
        self.overrides.start_maintenance(maintenance).await;
        self.reservations.start_maintenance(maintenance);
        self.chain.start_maintenance(maintenance).await;
    }

    /// Waits until the stores have heard all that this thread has for them.
    pub async fn finish(&self) {
        self.background.finish().await;
        self.chain.stores.flush().await;
    }

    /// Leaves the stores owed nothing, once the upkeep has stopped and every thread has finished.
    pub async fn close(&self) {
        self.background.finish().await;
        self.reservations.close().await;
        self.background.finish().await;
        self.chain.close().await;
    }
}
