//! Keeps a reservation open while its work goes on, and settles it however the work ends.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::oneshot, task::JoinHandle, time::sleep};

use crate::{
    Error, Usage,
    backoff::backoff,
    decision::duration,
    replicas::{Failure, Replicas},
    warnings::Warnings,
    wire::{CheckResponse, RenewRequest, SettleRequest},
};

const NO_RESERVATION: &str = "usage was given for a call with no reservation, so it is not charged: \
    Penstock was away, the estimate was 0, or no limit has `hold`";
const SETTLE_ATTEMPTS: u32 = 5;
/// So that two renewals in a row may fail.
const RENEWALS_PER_HOLD: u32 = 4;
/// For a server that does not say.
const USUAL_HOLD: Duration = Duration::from_secs(4);

/// Renews itself for as long as it lives. Dropping it settles it in the background, with `usage` as it then is.
#[derive(Debug)]
pub struct Reservation {
    /// Fill it in as the work goes on, so that even work that is cancelled pays for what it has used.
    pub usage: Usage,
    keeper: Option<Keeper>,
    warnings: Arc<Warnings>,
}

#[derive(Debug)]
struct Keeper {
    end: oneshot::Sender<Usage>,
    task: JoinHandle<Result<bool, Error>>,
}

struct Open {
    replicas: Arc<Replicas>,
    /// The one that made it, and is the only one to know it if the store was away.
    home: usize,
    id: String,
}

impl Reservation {
    /// For a call that has opened none.
    pub(crate) fn none(replicas: &Replicas) -> Self {
        Self { usage: Usage::default(), keeper: None, warnings: replicas.warnings.clone() }
    }

    pub(crate) fn keep(replicas: &Arc<Replicas>, home: usize, answer: &CheckResponse) -> Self {
        if answer.reservation.is_empty() {
            return Self::none(replicas);
        }
        let open = Open { replicas: replicas.clone(), home, id: answer.reservation.clone() };
        let (hold, (end, ended)) =
            (duration(answer.hold).unwrap_or(USUAL_HOLD), oneshot::channel());
        let task = tokio::spawn(async move {
            let usage = tokio::select! {
                usage = ended => usage.unwrap_or_default(),
                never = open.renew_every(hold / RENEWALS_PER_HOLD) => match never {},
            };
            let settled = open.settle(usage).await;
            match &settled {
                Ok(true) => {}
                Ok(false) => tracing::warn!(
                    "a reservation was no longer open, so its usage may not be charged"
                ),
                Err(error) => tracing::warn!(%error, "a reservation's usage may not be charged"),
            }
            settled
        });
        Self {
            usage: Usage::default(),
            keeper: Some(Keeper { end, task }),
            warnings: replicas.warnings.clone(),
        }
    }

    /// Settles with `usage`, and waits for that. False if there is no reservation, or it is no longer open.
    pub async fn settle(mut self) -> Result<bool, Error> {
        let Some(task) = self.end() else { return Ok(false) };
        task.await.map_err(|error| Error::Unsettled(error.to_string()))?
    }

    fn end(&mut self) -> Option<JoinHandle<Result<bool, Error>>> {
        let usage = std::mem::take(&mut self.usage);
        if self.keeper.is_none() && (usage.cost.is_some() || !usage.amounts.is_empty()) {
            self.warnings.give(NO_RESERVATION);
        }
        let Keeper { end, task } = self.keeper.take()?;
        end.send(usage).ok();
        Some(task)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.end();
    }
}

impl Open {
    async fn renew_every(&self, interval: Duration) -> Infallible {
        let mut from = self.home;
        loop {
            sleep(interval).await;
            let Some(at) = self.replicas.choose(from) else { continue };
            let request = RenewRequest { reservation: self.id.clone() };
            let renewal = self.replicas.send(at, request, |mut service, request| async move {
                service.renew(request).await
            });
            from = if renewal.await.is_ok_and(|answer| answer.renewed) { at } else { at + 1 };
        }
    }

    /// A reservation is settled once at most, so asking again is safe.
    async fn settle(&self, Usage { cost, amounts, overloaded }: Usage) -> Result<bool, Error> {
        let request = SettleRequest { reservation: self.id.clone(), cost, amounts, overloaded };
        let (mut from, mut cause) = (self.home, "no replica can be reached".to_owned());
        for attempt in 0..SETTLE_ATTEMPTS {
            if attempt > 0 {
                sleep(backoff(attempt)).await;
            }
            // Whatever the breakers say: a charge is worth an attempt.
            let at = self.replicas.choose(from).unwrap_or(from % self.replicas.len());
            if attempt > 0 && !self.replicas.retries.take() {
                continue;
            }
            match self
                .replicas
                .send(at, request.clone(), |mut service, request| async move {
                    service.settle(request).await
                })
                .await
            {
                Ok(answer) => return Ok(answer.settled),
                Err(Failure::Refused(cause)) => return Err(Error::Refused(cause)),
                Err(Failure::NotSent(own) | Failure::InDoubt(own)) => (from, cause) = (at + 1, own),
            }
        }
        Err(Error::Unsettled(cause))
    }
}
