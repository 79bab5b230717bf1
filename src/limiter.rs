//! Makes one rate-limit decision from end to end: plans the call, asks the stores and counts the result.

mod admin;
pub mod chain;
mod counting;
mod decision;
pub mod owner;
mod plan;
mod queueing;
mod request;
mod shared;
mod watchlist;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
pub mod tests;

use std::sync::Arc;

use futures_util::FutureExt;

use self::chain::Chain;
pub use self::{
    admin::{
        adjustments::{AdjustError, Adjusted, Adjustment},
        explain::{ExplainedLimit, Explanation},
    },
    decision::{Applied, Decision, Matched},
    request::{Descriptor, RateOverride, Request},
    shared::{Quirks, ReloadError, RuleCounters, Rules, Settings, Shared},
};
use crate::{
    background::{Background, Maintenance},
    features::{
        self,
        overrides::limiter::Overrides,
        reservations::{Attempt, limiter::Reservations},
        shadows,
    },
    policy::PolicySet,
    store::{Call, Catalog, Failure, Store, Verdict},
    telemetry::{Metrics, Tracker},
    time::{self, Clock},
};

/// The limiter of one worker thread.
pub struct Limiter {
    pub shared: Arc<Shared>,
    pub overrides: Arc<Overrides>,
    /// Runs work that outlives a request: settles, lease top-ups, refunds, late verdicts and admin changes.
    pub background: Background,
    pub chain: Arc<Chain>,
    pub reservations: Arc<Reservations>,
    callers: Option<Arc<Tracker>>,
}

/// A call that the stores have been asked about.
struct Asked {
    call: Arc<Call>,
    /// Set if the call has records. Dropping it without calling [`Attempt::keep`] refunds the call.
    attempt: Option<Box<Attempt>>,
    error: Option<Failure>,
}

impl Limiter {
    /// Returns once the first attempt to connect to each store has succeeded or failed.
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

    /// Makes a limiter whose stores are all in memory, for command-line tools.
    pub fn offline(policy: PolicySet, clock: Clock) -> anyhow::Result<Arc<Self>> {
        let metrics = Metrics::new()?;
        let catalog = Catalog::offline(clock.clone(), &metrics);
        let shared = Shared::new(Settings::OFFLINE, catalog, clock, metrics);
        shared.replace_policy(policy)?;
        let limiter = Self::connect(Arc::new(shared)).now_or_never();
        limiter.ok_or_else(|| anyhow::anyhow!("memory needs no connecting"))
    }

    /// Decides a request in the memory store. It updates no metrics and opens no reservation, so permits stay
    /// taken until `hold` ends.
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
        let started = time::now();
        let request = &*request.normalized(&rules.policy);
        self.settle_named_in(request).await;
        let (mut decision, call) = self.plan(rules, request).await;
        let mut asked = self.ask_stores(request, &mut decision, call).await?;
        counting::count(self, rules, request, &decision, &asked.call.items);
        shadows::apply_flag(&self.shared.settings, &mut decision);
        self.shared.metrics.call_duration.record(time::now() - started);
        asked.error.map_or(Ok(()), Err)?;
        self.shared.queueing.wait_for_turn(request, &mut decision).await;
        asked.attempt.iter_mut().for_each(|attempt| attempt.keep());
        Ok(decision)
    }

    /// Plans a second time if the first plan needs overrides that this replica has not read yet.
    async fn plan<'r>(&self, rules: &'r Rules, request: &Request) -> (Decision<'r>, Call) {
        let (decision, call) = plan::plan(self, rules, request);
        if !call.items.iter().any(|item| item.handling.lacks_overrides) {
            return (decision, call);
        }
        // The decision may hold a queue ticket, which the second plan needs.
        drop(decision);
        Box::pin(self.overrides.read_for(&call, request.deadline)).await;
        plan::plan(self, rules, request)
    }

    /// Sends the call down the chain, and puts its verdict in the decision.
    async fn ask_stores(
        &self,
        request: &Request,
        decision: &mut Decision<'_>,
        mut call: Call,
    ) -> Result<Asked, Failure> {
        let parts = self.reservations.plan(request, decision, &mut call);
        let mut asked = Asked { call: Arc::new(call), attempt: None, error: None };
        let verdict = match parts {
            _ if asked.call.items.is_empty() => return Ok(asked),
            Some(parts) => {
                let deciding = self.reservations.decide(parts, &asked.call, request.deadline);
                let (verdict, attempt) = Box::pin(deciding).await?;
                asked.attempt = Some(Box::new(attempt));
                verdict
            }
            None => self.chain.decide(&asked.call, request.deadline).await,
        };
        asked.error = self.conclude(decision, &asked.call, &verdict);
        if let Some(attempt) = &asked.attempt
            && decision.allowed
            && asked.error.is_none()
        {
            decision.reservation = attempt.reservation();
            decision.delay = decision.delay.max(attempt.earlier_delay());
            attempt.note_delay(decision.delay);
        }
        Ok(asked)
    }

    /// Applies the verdict to the decision. Returns a store's failure if the caller must get it as an error.
    fn conclude(&self, decision: &mut Decision, call: &Call, verdict: &Verdict) -> Option<Failure> {
        let shared = &*self.shared;
        decision.conclude(call, verdict);
        features::learn(shared, call, verdict);
        if let Some(quirks) = &shared.quirks {
            quirks.conclude(call, decision);
        }
        if !decision.is_degraded() {
            return None;
        }
        counting::count_failures(&shared.catalog, call, verdict);
        // A denial stands, because an error would let Envoy admit what a `closed` limit refuses.
        decision.error(verdict).filter(|_| decision.allowed && !shared.settings.shadow)
    }

    /// This thread's store handles, in the catalog's order.
    pub fn stores(&self) -> &[Arc<dyn Store>] {
        &self.chain.stores.handles
    }

    /// Starts the periodic tasks. Only one thread's limiter runs them, on behalf of all threads.
    pub async fn start_maintenance(&self, maintenance: &mut Maintenance) {
        self.overrides.start_maintenance(maintenance).await;
        self.reservations.start_maintenance(maintenance);
        self.chain.start_maintenance(maintenance).await;
    }

    /// Waits for this thread's background work to end, and for the stores to answer all that it has sent.
    pub async fn finish(&self) {
        self.background.finish().await;
        self.chain.stores.flush().await;
    }

    /// Sends the remaining writes at shutdown, once maintenance has stopped and every thread has finished.
    pub async fn close(&self) {
        self.background.finish().await;
        self.reservations.close().await;
        self.background.finish().await;
        self.chain.close().await;
    }
}
