//! Checks, and waiting for a turn.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::Instrument;

use crate::{
    Call, Decision, Error, Reservation, WhenAway,
    backoff::{backoff, jitter},
    decision::duration,
    replicas::{Failure, Replicas},
    wire::{CheckResponse, limiter_client::LimiterClient},
};

/// Cheap to clone. Clones share their connections, breakers and retry budget.
#[derive(Clone)]
pub struct Client {
    replicas: Arc<Replicas>,
    when_away: WhenAway,
}

type Answer = (CheckResponse, Reservation);

impl Client {
    pub(crate) fn new(replicas: Replicas, when_away: WhenAway) -> Self {
        Self { replicas: replicas.into(), when_away }
    }

    /// Asks once. If a leaky bucket admits the call, this returns when its turn has come.
    pub async fn check(&self, call: &Call) -> Result<Decision, Error> {
        self.acquire(call, Duration::ZERO).await
    }

    /// Asks until the call is allowed. It gives a denial as soon as waiting would outlast `patience`.
    pub async fn acquire(&self, call: &Call, patience: Duration) -> Result<Decision, Error> {
        Ok(self.decide(call, patience).await?.0)
    }

    pub(crate) async fn decide(
        &self,
        call: &Call,
        patience: Duration,
    ) -> Result<(Decision, CheckResponse), Error> {
        let (started, mut attempts, mut waits) = (Instant::now(), 0, 0);
        self.replicas.retries.count_call();
        let outcome = 'asking: loop {
            let outcome = self.ask(call, &mut attempts).await;
            let Some((mut least, mut spread)) = self.wait_after(&outcome, waits) else {
                break outcome;
            };
            // With no retries left it waits on, and sends nothing.
            loop {
                let left = patience.saturating_sub(started.elapsed());
                if left <= least {
                    break 'asking outcome;
                }
                sleep(least + spread.min((left - least).mul_f64(fastrand::f64()))).await;
                waits += 1;
                if self.replicas.retries.take() {
                    break;
                }
                (least, spread) = (backoff(waits), Duration::ZERO);
            }
        };
        let (answer, reservation) = match outcome {
            Ok(answered) => answered,
            Err(Failure::Refused(cause)) => return Err(Error::Refused(cause)),
            Err(_) => {
                return Ok((
                    Decision::without_answer(
                        self.when_away,
                        attempts,
                        Reservation::none(&self.replicas),
                    ),
                    CheckResponse::default(),
                ));
            }
        };
        self.warn_of_unmatched(call, &answer);
        let decision = Decision::of(&answer, attempts, reservation);
        if let Some(delay) = duration(answer.delay).filter(|delay| !delay.is_zero()) {
            sleep(delay).await;
        }
        Ok((decision, answer))
    }

    /// Goes on to another replica only while the check has surely not been sent.
    async fn ask(&self, call: &Call, attempts: &mut u32) -> Result<Answer, Failure> {
        let (replicas, mut from) = (&self.replicas, self.replicas.next_turn());
        for tried in 0..replicas.len() {
            let Some(at) = replicas.choose(from).filter(|_| tried == 0 || replicas.retries.take())
            else {
                break;
            };
            *attempts += 1;
            match self.send(at, call).await {
                Err(Failure::NotSent(_)) => from = at + 1,
                outcome => return outcome,
            }
        }
        Err(Failure::NotSent("no replica can be reached".to_owned()))
    }

    /// In a task of its own, so that a caller who leaves before the answer still frees its slots.
    async fn send(&self, at: usize, call: &Call) -> Result<Answer, Failure> {
        let (replicas, request) = (self.replicas.clone(), call.0.clone());
        let sending = async move {
            let check = |mut service: LimiterClient<_>, request| async move {
                service.check(request).await
            };
            let answer = replicas.send(at, request, check).await?;
            let reservation = Reservation::keep(&replicas, at, &answer);
            Ok((answer, reservation))
        };
        let sent = tokio::spawn(sending.in_current_span()).await;
        sent.unwrap_or_else(|error| Err(Failure::InDoubt(error.to_string())))
    }

    /// The least wait before asking again, and jitter to add to it. None if the outcome is final.
    fn wait_after(
        &self,
        outcome: &Result<Answer, Failure>,
        waits: u32,
    ) -> Option<(Duration, Duration)> {
        match outcome {
            Ok((answer, _)) if !answer.allowed => {
                // A crowd that is spread much wider than this would leave the budget idle.
                let denying = answer.limits.iter().filter(|limit| !limit.allowed);
                let until_full = denying.filter_map(|limit| duration(limit.reset_after)).max();
                let scale = until_full.unwrap_or_default().saturating_mul(2);
                Some((duration(answer.retry_after)?, jitter(scale, waits)))
            }
            Err(Failure::NotSent(_))
                if self.when_away == WhenAway::Closed && !self.replicas.are_all_away() =>
            {
                Some((backoff(waits), Duration::ZERO))
            }
            _ => None,
        }
    }

    fn warn_of_unmatched(&self, call: &Call, answer: &CheckResponse) {
        let request = &call.0;
        for descriptor in
            answer.unmatched.iter().filter_map(|&at| request.descriptors.get(at as usize))
        {
            // Values may be secrets.
            let keys: Vec<_> = descriptor.entries.iter().map(|entry| &entry.key).collect();
            self.replicas.warnings.give(&format!(
                "the keys {keys:?} match no rule of the domain {:?}, so nothing limits them: `penstock explain` says why",
                request.domain
            ));
        }
    }
}
