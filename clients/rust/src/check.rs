//! What a client knows of one call, from its first attempt until it is settled.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use crate::{
    backoff::backoff,
    decision::duration,
    replicas::{Failure, Replicas},
    wire::{CheckRequest, CheckResponse, RenewRequest},
};

/// The server remembers a request id for at least this long. A later repeat could be charged again.
const REQUEST_ID_LIFE: Duration = Duration::from_secs(600);
/// So that two renewals in a row may fail.
const RENEWALS_PER_HOLD: u32 = 4;
/// For a server that does not say.
const USUAL_HOLD: Duration = Duration::from_secs(4);
const NOT_RENEWED: &str =
    "a replica did not renew an open reservation, so its slots may have been freed";

pub type Outcome = Result<CheckResponse, Failure>;

#[derive(Clone)]
pub struct Check {
    pub replicas: Arc<Replicas>,
    pub request: Arc<CheckRequest>,
    /// The one that was asked last.
    pub replica: usize,
    pub reservation: Option<String>,
    hold: Duration,
    /// When the first reply was lost, while it is unknown whether that attempt was charged.
    lost_at: Option<Instant>,
}

impl Check {
    pub fn new(replicas: Arc<Replicas>, request: CheckRequest) -> Self {
        let request = request.into();
        Self { replicas, request, replica: 0, reservation: None, hold: USUAL_HOLD, lost_at: None }
    }

    pub fn has_request_id(&self) -> bool {
        !self.request.request_id.is_empty()
    }

    /// An attempt may have been charged, and repeating it would tell.
    pub fn is_in_doubt(&self) -> bool {
        self.lost_at.is_some()
    }

    pub fn is_too_old_to_repeat(&self) -> bool {
        self.lost_at.is_some_and(|lost_at| lost_at.elapsed() >= REQUEST_ID_LIFE)
    }

    pub fn may_be_open(&self) -> bool {
        self.is_in_doubt() || self.reservation.is_some()
    }

    /// Its outcome must be passed to [`Self::note`].
    pub fn attempt(&mut self, at: usize) -> impl Future<Output = Outcome> + use<> {
        self.replica = at;
        let (replicas, request) = (self.replicas.clone(), CheckRequest::clone(&self.request));
        async move {
            replicas
                .send(
                    at,
                    request,
                    |mut service, request| async move { service.check(request).await },
                )
                .await
        }
    }

    pub fn note(&mut self, outcome: &Outcome) {
        match outcome {
            Ok(answer) if answer.allowed => {
                self.reservation = Some(answer.reservation.clone()).filter(|id| !id.is_empty());
                self.hold = duration(answer.hold).unwrap_or(USUAL_HOLD);
                self.lost_at = None;
            }
            // A denial that was made without the store says nothing of an earlier attempt.
            Ok(answer) if !answer.degraded => self.lost_at = None,
            Err(Failure::InDoubt(_)) if self.has_request_id() => {
                self.lost_at.get_or_insert_with(Instant::now);
            }
            _ => {}
        }
    }

    /// Runs beside the work. If the check's reply was lost, it first finds the reservation.
    pub async fn keep_open(&mut self) -> Infallible {
        let mut waits = 0;
        while self.is_in_doubt() && !self.is_too_old_to_repeat() {
            sleep(backoff(waits)).await;
            waits += 1;
            if let Some(at) = self.replicas.choose(self.replica + 1) {
                let outcome = self.attempt(at).await;
                self.note(&outcome);
            }
        }
        let Some(id) = &self.reservation else { return std::future::pending().await };
        self.keep_renewing(id).await
    }

    /// A renewal is cut short when the next one is due, so that a silent replica cannot use up the hold. The
    /// next then has its whole timeout, in case every replica is slow.
    async fn keep_renewing(&self, id: &str) -> Infallible {
        let interval = self.hold / RENEWALS_PER_HOLD;
        let (mut from, mut started) = (self.replica, Instant::now());
        let (mut was_cut_short, mut has_warned) = (false, false);
        loop {
            sleep(interval.saturating_sub(started.elapsed())).await;
            started = Instant::now();
            let Some(at) = self.replicas.choose(from) else { continue };
            let request = RenewRequest { reservation: id.to_owned() };
            let renewal = self.replicas.send(at, request, |mut service, request| async move {
                service.renew(request).await
            });
            let outcome =
                timeout(if was_cut_short { Duration::MAX } else { interval }, renewal).await;
            was_cut_short = outcome.is_err();
            let renewed = outcome.ok().and_then(Result::ok).map(|answer| answer.renewed);
            from = if renewed == Some(true) { at } else { at + 1 };
            if renewed == Some(false) && !has_warned {
                has_warned = true;
                self.replicas.warnings.give(NOT_RENEWED);
            }
        }
    }
}
