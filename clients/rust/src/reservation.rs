//! Keeps a reservation open while its work goes on, and settles it however the work ends.

use std::{fmt, sync::Arc};

use tokio::sync::{mpsc, oneshot};

use crate::{
    Call, Error, Usage,
    check::Check,
    replicas::Replicas,
    settles::{NO_RESERVATION, Settle, Settled, Settles},
    warnings::Warnings,
};

/// Renews itself for as long as it lives. Dropping it settles it in the background, with `usage` as it then is.
pub struct Reservation {
    /// Fill it in as the work goes on, so that even work that is cancelled pays for what it has used.
    pub usage: Usage,
    id: Option<String>,
    /// What a replica has answered to a settle.
    settled: Option<Settled>,
    keeper: Option<Keeper>,
    warnings: Arc<Warnings>,
}

/// What became of a settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettleState {
    /// The attempt that was answered closed the reservation.
    Settled,
    /// An earlier settle closed it. That may be an attempt of this one, whose reply was lost.
    AlreadySettled,
    /// Penstock has no such reservation, or has closed and forgotten it.
    Unknown,
    /// The call opened none, so there was nothing to settle.
    NoReservation,
}

/// The way to the task that renews and settles.
struct Keeper {
    /// The task takes one at a time, so this holds one more only for each `try_settle` that is cancelled.
    requests: mpsc::UnboundedSender<Request>,
    settles: Arc<Settles>,
}

struct Request {
    settle: Settle,
    is_last: bool,
    reply: oneshot::Sender<Result<Settled, Error>>,
}

impl Reservation {
    /// For a call that has opened none.
    pub(crate) fn none(replicas: &Replicas) -> Self {
        let warnings = replicas.warnings.clone();
        Self { usage: Usage::default(), id: None, settled: None, keeper: None, warnings }
    }

    pub(crate) fn keep(check: Check, settles: &Arc<Settles>) -> Self {
        let (requests, received) = mpsc::unbounded_channel();
        let mut reservation = Self::none(&check.replicas);
        reservation.id = check.reservation.clone();
        reservation.keeper = Some(Keeper { requests, settles: settles.clone() });
        tokio::spawn(keep(check, received));
        reservation
    }

    /// Whoever knows it can settle, so keep it out of logs. None if the decision came with no reservation.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// Settles with `usage`, and waits for that. False if there is no reservation, or it is no longer open.
    /// If Penstock refuses the amounts, the reservation is closed without them, and the refusal is returned.
    pub async fn settle(mut self) -> Result<bool, Error> {
        let reply = self.request(true);
        Ok(self.receive(reply).await?.is_charged)
    }

    /// Settles with `usage`, and waits for that. After an error the reservation is still held, so you can
    /// correct `usage` and try again. Once it has succeeded, it sends nothing more.
    pub async fn try_settle(&mut self) -> Result<SettleState, Error> {
        let reply = self.request(false);
        Ok(self.receive(reply).await?.state)
    }

    /// For a call whose work never began. Whoever chose a request id may repeat the check, and must then find
    /// its reservation open.
    pub(crate) fn give_back(&mut self, call: &Call) {
        self.usage = Usage::nothing_of(&call.0);
        if !call.0.request_id.is_empty() {
            self.keeper = None;
        }
    }

    /// None if there is nothing to send.
    fn request(&mut self, is_last: bool) -> Option<oneshot::Receiver<Result<Settled, Error>>> {
        let usage = if is_last { std::mem::take(&mut self.usage) } else { self.usage.clone() };
        let Some(keeper) = &self.keeper else {
            if self.settled.is_none() && usage.has_cost() {
                self.warnings.give(NO_RESERVATION);
            }
            return None;
        };
        let (reply, replied) = oneshot::channel();
        keeper.requests.send(Request { settle: keeper.settles.begin(usage), is_last, reply }).ok();
        if is_last {
            self.keeper = None;
        }
        Some(replied)
    }

    async fn receive(
        &mut self,
        reply: Option<oneshot::Receiver<Result<Settled, Error>>>,
    ) -> Result<Settled, Error> {
        if let Some(reply) = reply {
            let ended = |_| Error::Unsettled("the client's runtime has ended".to_owned());
            self.settled = Some(reply.await.map_err(ended)??);
            self.keeper = None;
        }
        Ok(self.settled.unwrap_or(Settled::NO_RESERVATION))
    }
}

/// Runs in a task of its own, so that no cancellation stops a settle.
async fn keep(mut check: Check, mut requests: mpsc::UnboundedReceiver<Request>) {
    let settled = loop {
        let request = tokio::select! {
            request = requests.recv() => request,
            never = check.keep_open() => match never {},
        };
        let Some(Request { settle, is_last, reply }) = request else { return };
        let result =
            if is_last { settle.close(&mut check).await } else { settle.run(&mut check).await };
        let settled = result.as_ref().ok().copied();
        reply.send(result).ok();
        if let Some(settled) = settled {
            break settled;
        }
    };
    // A caller who was cancelled has not heard of it, and asks again.
    while let Some(Request { settle, reply, .. }) = requests.recv().await {
        settle.skip();
        reply.send(Ok(settled)).ok();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.request(true);
    }
}

/// Leaves out the id.
impl fmt::Debug for Reservation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Reservation").field("usage", &self.usage).finish_non_exhaustive()
    }
}
