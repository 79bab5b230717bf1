//! Repeats a settle until a replica answers, and logs one that is given up.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    Error, SettleState, Usage,
    backoff::backoff,
    check::Check,
    replicas::Failure,
    wire::{SettleRequest, SettleResponse},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(600);

pub const NO_RESERVATION: &str = "usage was given for a call with no reservation, so it is not charged: \
    Penstock was away, the estimate was 0, or no limit has `hold`";
/// While this many are under way, a further settle is not repeated.
const MOST_SETTLES: usize = 10_000;

#[derive(Debug)]
pub struct Settles {
    timeout: Duration,
    under_way: watch::Sender<usize>,
}

/// Counts as under way until it is dropped.
pub struct Settle {
    settles: Arc<Settles>,
    usage: Usage,
    has_room: bool,
    has_ended: bool,
}

#[derive(Clone, Copy)]
pub struct Settled {
    pub state: SettleState,
    /// This settle closed the reservation, perhaps by an attempt whose reply was lost.
    pub is_charged: bool,
}

impl Settled {
    pub const NO_RESERVATION: Self = Self { state: SettleState::NoReservation, is_charged: false };

    fn of(answer: &SettleResponse, may_have_run: bool) -> Self {
        let (state, is_charged) = match answer.state.as_str() {
            "settled" => (SettleState::Settled, true),
            "already_settled" => (SettleState::AlreadySettled, may_have_run),
            _ => (SettleState::Unknown, false),
        };
        Self { state, is_charged }
    }
}

impl Settles {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, under_way: watch::Sender::new(0) }
    }

    pub fn begin(self: &Arc<Self>, usage: Usage) -> Settle {
        let mut has_room = false;
        self.under_way.send_modify(|count| {
            has_room = *count < MOST_SETTLES;
            *count += 1;
        });
        Settle { settles: self.clone(), usage, has_room, has_ended: false }
    }

    pub async fn wait(&self) {
        self.under_way.subscribe().wait_for(|&count| count == 0).await.ok();
    }
}

impl Settle {
    /// A refusal leaves the reservation open.
    pub async fn run(mut self, check: &mut Check) -> Result<Settled, Error> {
        self.repeat_and_log(check).await
    }

    /// For a reservation's last settle. After a refusal it still frees the slots.
    pub async fn close(mut self, check: &mut Check) -> Result<Settled, Error> {
        let result = self.repeat_and_log(check).await;
        if let Err(Error::Refused(_)) = result {
            self.usage.amounts.clear();
            self.repeat_and_log(check).await.ok();
        }
        result
    }

    /// For a reservation that an earlier settle has closed in the meantime.
    pub fn skip(mut self) {
        self.has_ended = true;
    }

    async fn repeat_and_log(&mut self, check: &mut Check) -> Result<Settled, Error> {
        self.has_ended = false;
        let result = self.repeat(check).await;
        self.has_ended = true;
        let usage = &self.usage;
        match &result {
            Ok(Settled { is_charged: true, .. }) => {}
            Ok(Settled { state: SettleState::NoReservation, .. }) => {
                if usage.has_cost() {
                    check.replicas.warnings.give(NO_RESERVATION);
                }
            }
            Ok(Settled { state, .. }) => tracing::warn!(
                ?state,
                ?usage,
                "a reservation was no longer open, so its usage may not be charged"
            ),
            Err(Error::Refused(cause)) => tracing::error!(cause, ?usage, "a settle was refused"),
            Err(error) => tracing::error!(%error, ?usage, "a settle was given up"),
        }
        result
    }

    async fn repeat(&self, check: &mut Check) -> Result<Settled, Error> {
        let (replicas, started) = (check.replicas.clone(), Instant::now());
        let (mut from, mut waits, mut may_have_run) = (check.replica, 0, false);
        while check.may_be_open() {
            if check.is_too_old_to_repeat() {
                return Err(Error::Unsettled("the reply to its check was lost".to_owned()));
            }
            // Neither the breakers nor the retry budget hold a settle back.
            let at = replicas.choose(from).unwrap_or(from % replicas.len());
            let failure = match check.reservation.clone() {
                Some(id) => match self.send(check, at, id).await {
                    Ok(answer) => {
                        answer.warning.as_deref().inspect(|text| replicas.warnings.give(text));
                        return Ok(Settled::of(&answer, may_have_run));
                    }
                    Err(Failure::Refused(cause)) => return Err(Error::Refused(cause)),
                    Err(failure) => {
                        may_have_run |= !matches!(failure, Failure::NotSent(_));
                        failure
                    }
                },
                // The check's reply was lost, and repeating it gives the reservation.
                None => {
                    let outcome = check.attempt(at).await;
                    check.note(&outcome);
                    if !check.is_in_doubt() {
                        from = at;
                        continue;
                    }
                    outcome.err().unwrap_or(Failure::StoreFailed("its store is away".to_owned()))
                }
            };
            let cause = failure.cause();
            if !self.has_room {
                let cause = format!("{MOST_SETTLES} other settles are waiting, and {cause}");
                return Err(Error::Unsettled(cause));
            }
            sleep(backoff(waits).min(self.settles.timeout.saturating_sub(started.elapsed()))).await;
            if started.elapsed() >= self.settles.timeout {
                return Err(Error::Unsettled(cause.to_owned()));
            }
            (from, waits) = (at + 1, waits + 1);
        }
        Ok(Settled::NO_RESERVATION)
    }

    async fn send(&self, check: &Check, at: usize, id: String) -> Result<SettleResponse, Failure> {
        let Usage { cost, amounts, overloaded, status, pause } = self.usage.clone();
        let status = status.unwrap_or_default().into();
        let pause = pause.and_then(|pause| pause.min(LONGEST_PAUSE).try_into().ok());
        let request = SettleRequest { reservation: id, cost, amounts, overloaded, status, pause };
        let sending = check
            .replicas
            .send(at, request, |mut service, request| async move { service.settle(request).await });
        sending.await
    }
}

impl Drop for Settle {
    fn drop(&mut self) {
        if !self.has_ended {
            tracing::error!(
                usage = ?self.usage,
                "a settle was given up because the runtime ended: await `Client::flush` first"
            );
        }
        self.settles.under_way.send_modify(|count| *count -= 1);
    }
}
