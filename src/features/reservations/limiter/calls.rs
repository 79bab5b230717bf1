//! The limiter's methods for settling and renewing.

use std::sync::Arc;

use futures_util::future::join_all;

use super::settling::{Actual, SettleError, SettleState, Settlement};
use crate::{
    features::pauses,
    limiter::{Applied, Descriptor, Limiter, Request},
    store::Failure,
    telemetry::SettleResult,
    time::Micros,
};

impl Limiter {
    /// Settles the reservations that a check names in `penstock.settle` descriptors, as Envoy's checks do.
    pub async fn settle_named_in(self: &Arc<Self>, request: &Request) {
        if request.descriptors.iter().any(|descriptor| descriptor.settles().is_some()) {
            Box::pin(self.settle_descriptors(request)).await;
        }
    }

    /// If two descriptors name the same reservation, the one with a cost wins.
    async fn settle_descriptors(self: &Arc<Self>, request: &Request) {
        let mut costs = indexmap::IndexMap::<&[u8], Option<u64>>::new();
        for descriptor in &request.descriptors {
            if let Some(id) = descriptor.settles() {
                let cost = costs.entry(id).or_default();
                *cost = cost.or(descriptor.has_own_cost.then_some(descriptor.cost));
            }
        }
        let amounts = request.all_amounts();
        let status = request.descriptors.iter().find_map(Descriptor::status);
        let pause = pauses::asked_for(request, status, self.shared.clock.now());
        let actual = Actual { amounts, status: status.unwrap_or(0), pause, ..Actual::default() };
        let settle = |(id, cost)| self.settle(id, Actual { cost, ..actual.clone() });
        let settling = join_all(costs.into_iter().map(settle));
        match request.deadline {
            Some(deadline) => drop(tokio::time::timeout_at(deadline, settling).await),
            None => drop(settling.await),
        }
    }

    /// Settles a reservation. The work runs to completion even if the future is dropped.
    pub fn settle(
        self: &Arc<Self>,
        id: &[u8],
        actual: Actual,
    ) -> impl Future<Output = Result<Settlement, SettleError>> + use<> {
        let (limiter, id) = (self.clone(), id.to_vec());
        self.background.uncancellable(async move {
            let settled = limiter.reservations.settle(&id, actual).await;
            limiter.shared.metrics.settled(match settled.as_ref().map(|done| done.state) {
                Ok(SettleState::Settled) => SettleResult::Settled,
                Ok(SettleState::AlreadySettled | SettleState::Unknown) => SettleResult::NotOpen,
                Err(SettleError::UnknownAmounts { .. }) => SettleResult::Refused,
                Err(SettleError::Store(_)) => SettleResult::Failed,
            });
            settled
        })
    }

    /// Restarts a reservation's hold. Returns false if it is not open.
    pub async fn renew(&self, id: &[u8]) -> Result<bool, Failure> {
        self.reservations.renew(id).await
    }
}

impl Applied<'_> {
    /// How long the call reserves against this limit, if it does.
    pub fn hold(&self) -> Option<Micros> {
        self.limit.features.hold.filter(|_| self.reserves)
    }

    /// How long a settle can do anything to this limit. None if the call's reservation need not list it.
    pub fn reserved_for(&self) -> Option<Micros> {
        let can_pause = self.reserves && self.limit.features.is_pausable;
        self.hold().or(can_pause.then_some(pauses::DEFAULT_HOLD))
    }
}
