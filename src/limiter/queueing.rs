//! Delays calls until their turn in a leaky bucket, and bounds how many can wait.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{decision::Decision, request::Request};
use crate::time;

pub struct Queueing {
    tickets: Arc<Semaphore>,
    size: usize,
    released: CancellationToken,
}

/// Permission to wait. It is taken before the store is asked, so that a call which cannot wait does not use
/// up a turn.
pub enum Ticket {
    Unneeded,
    Taken {
        _permit: OwnedSemaphorePermit,
    },
    /// Too many calls are waiting, so this one passes only if it need not wait.
    Refused,
}

impl Queueing {
    pub fn new(size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { tickets: Arc::new(Semaphore::new(size)), size, released: CancellationToken::new() }
    }

    pub fn ticket(&self) -> Ticket {
        let permit = self.tickets.clone().try_acquire_owned();
        permit.map_or(Ticket::Refused, |_permit| Ticket::Taken { _permit })
    }

    pub fn held(&self) -> usize {
        self.size - self.tickets.available_permits()
    }

    /// Holds an admitted call until its turn, unless its caller does the waiting.
    pub async fn wait_for_turn(&self, request: &Request, decision: &mut Decision<'_>) {
        if !request.no_wait && decision.delay > 0 {
            let (delay, deadline) = (std::mem::take(&mut decision.delay), request.deadline);
            // Only a repeat is admitted with a wait and no ticket.
            if matches!(decision.ticket, Ticket::Refused) {
                return;
            }
            // The delay fitted the deadline before the round trip to the store, but may overrun it by now.
            let turn = time::now() + Duration::from_micros(delay);
            let turn = tokio::time::sleep_until(deadline.map_or(turn, |at| at.min(turn)));
            Box::pin(self.released.run_until_cancelled(turn)).await;
        }
    }

    /// Releases every waiting call at once, and holds no more.
    pub fn release(&self) {
        self.released.cancel();
    }
}
