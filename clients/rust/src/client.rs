//! Checks, and waiting for a turn.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    Call, Decision, Error, WhenAway,
    backoff::{backoff, jitter},
    check::{Check, Outcome},
    decision::duration,
    pending::PendingCheck,
    replicas::{Failure, Replicas},
    settles::Settles,
    wire::CheckResponse,
};

/// A check with a request id may lose this many replies, even if its caller does not wait for a turn.
const ATTEMPTS_IN_DOUBT: u32 = 3;

/// Cheap to clone. Clones share their connections, breakers and retry budget.
#[derive(Clone)]
pub struct Client {
    replicas: Arc<Replicas>,
    settles: Arc<Settles>,
    when_away: WhenAway,
}

impl Client {
    pub(crate) fn new(replicas: Replicas, settles: Settles, when_away: WhenAway) -> Self {
        Self { replicas: replicas.into(), settles: settles.into(), when_away }
    }

    /// Asks once. If a leaky bucket admits the call, this returns when its turn has come.
    pub async fn check(&self, call: &Call) -> Result<Decision, Error> {
        self.acquire(call, Duration::ZERO).await
    }

    /// Asks until the call is allowed. It gives a denial as soon as waiting would outlast `patience`.
    pub async fn acquire(&self, call: &Call, patience: Duration) -> Result<Decision, Error> {
        Ok(self.decide(call, false, patience).await?.0)
    }

    /// As [`Self::acquire`], for a call whose cost is settled later. The check has a request id, so it is
    /// repeated if its reply is lost, and charged once.
    pub async fn reserve(&self, call: &Call, patience: Duration) -> Result<Decision, Error> {
        Ok(self.decide(call, true, patience).await?.0)
    }

    /// Waits for the settles that are on their way. Await it before the runtime ends.
    pub async fn flush(&self) {
        self.settles.wait().await;
    }

    /// With `needs_id`, a call that has no request id gets a new one.
    pub(crate) async fn decide(
        &self,
        call: &Call,
        needs_id: bool,
        patience: Duration,
    ) -> Result<(Decision, CheckResponse), Error> {
        let mut request = call.0.clone();
        let has_callers_id = !request.request_id.is_empty();
        if needs_id && !has_callers_id {
            request.request_id = new_request_id()?;
        }
        let check = Check::new(self.replicas.clone(), request);
        let mut pending = PendingCheck::new(check, self.settles.clone(), has_callers_id);
        let outcome = self.ask_until(&mut pending, patience).await;
        let attempts = pending.attempts;
        let answer = match outcome {
            Ok(answer) => answer,
            Err(Failure::Refused(cause)) => return Err(Error::Refused(cause)),
            Err(_) => {
                let reservation = pending.into_reservation(self.when_away == WhenAway::Open);
                let decision = Decision::without_answer(self.when_away, attempts, reservation);
                return Ok((decision, CheckResponse::default()));
            }
        };
        self.warn_of_unmatched(call, &answer);
        if let Some(delay) = duration(answer.delay).filter(|delay| !delay.is_zero()) {
            tokio::select! {
                () = sleep(delay) => {}
                never = pending.check.keep_open() => match never {},
            }
        }
        let reservation = pending.into_reservation(answer.allowed);
        Ok((Decision::of(&answer, attempts, reservation), answer))
    }

    async fn ask_until(&self, pending: &mut PendingCheck, patience: Duration) -> Outcome {
        let (started, mut waits) = (Instant::now(), 0);
        self.replicas.retries.count_call();
        loop {
            let outcome = self.ask(pending).await;
            let Some((mut least, mut spread)) = self.wait_after(&pending.check, &outcome, waits)
            else {
                return outcome;
            };
            // With no retries left it waits on, and sends nothing.
            loop {
                let left = patience.saturating_sub(started.elapsed());
                if left <= least {
                    return outcome;
                }
                sleep(least + spread.min((left - least).mul_f64(fastrand::f64()))).await;
                waits += 1;
                if self.replicas.retries.take() {
                    break;
                }
                (least, spread) = (backoff(waits), Duration::ZERO);
            }
        }
    }

    /// Goes from one replica to the next, for as long as that cannot charge the call twice.
    async fn ask(&self, pending: &mut PendingCheck) -> Outcome {
        let (replicas, mut from) = (&self.replicas, self.replicas.next_turn());
        let most_in_doubt = if pending.check.has_request_id() { ATTEMPTS_IN_DOUBT } else { 1 };
        let (mut not_sent, mut in_doubt, mut last_failure) = (0, 0, None);
        while not_sent < replicas.len() && in_doubt < most_in_doubt {
            let may_send = |_: &usize| last_failure.is_none() || replicas.retries.take();
            let Some(at) = replicas.choose(from).filter(may_send) else { break };
            let outcome = pending.send(at).await;
            match outcome {
                Err(Failure::NotSent(_)) => not_sent += 1,
                Err(Failure::InDoubt(_)) => in_doubt += 1,
                _ => return outcome,
            }
            (from, last_failure) = (at + 1, outcome.err());
        }
        Err(last_failure.unwrap_or(Failure::NotSent("no replica can be reached".to_owned())))
    }

    /// The least wait before asking again, and jitter to add to it. None if the outcome is final.
    fn wait_after(
        &self,
        check: &Check,
        outcome: &Outcome,
        waits: u32,
    ) -> Option<(Duration, Duration)> {
        match outcome {
            Ok(answer) if !answer.allowed => {
                // A crowd that is spread much wider than this would leave the budget idle.
                let denying = answer.limits.iter().filter(|limit| !limit.allowed);
                let until_full = denying.filter_map(|limit| duration(limit.reset_after)).max();
                let scale = until_full.unwrap_or_default().saturating_mul(2);
                Some((duration(answer.retry_after)?, jitter(scale, waits)))
            }
            Err(Failure::Refused(_)) => None,
            Err(_) if check.is_in_doubt() => {
                (!check.is_too_old_to_repeat()).then(|| (backoff(waits), Duration::ZERO))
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

/// Whoever guessed it could get the call's reservation, so it comes from the system's random numbers.
fn new_request_id() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::Settings(format!("no request id can be made: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
