//! A check whose caller has no decision yet. If the caller leaves, its estimate is refunded.

use std::{pin::Pin, sync::Arc};

use tokio::runtime::Handle;

use crate::{
    Reservation, Usage,
    check::{Check, Outcome},
    settles::Settles,
};

pub struct PendingCheck {
    pub check: Check,
    pub attempts: u32,
    settles: Arc<Settles>,
    runtime: Handle,
    /// False if the caller chose the request id, since it may repeat the check and must then find its
    /// reservation open. Dropping an attempt cancels it, and the server undoes only that attempt.
    gives_back: bool,
    /// Kept here so that it can outlast the caller, since its answer may be on its way.
    sending: Option<Pin<Box<dyn Future<Output = Outcome> + Send>>>,
}

impl PendingCheck {
    pub fn new(check: Check, settles: Arc<Settles>, has_callers_id: bool) -> Self {
        let runtime = Handle::current();
        Self { check, attempts: 0, settles, runtime, gives_back: !has_callers_id, sending: None }
    }

    pub async fn send(&mut self, at: usize) -> Outcome {
        self.attempts += 1;
        let outcome = self.sending.insert(Box::pin(self.check.attempt(at))).await;
        self.sending = None;
        self.check.note(&outcome);
        outcome
    }

    /// The work goes ahead if `is_allowed`, and the caller then settles it.
    pub fn into_reservation(mut self, is_allowed: bool) -> Reservation {
        if is_allowed && self.check.may_be_open() {
            self.gives_back = false;
            Reservation::keep(self.check.clone(), &self.settles)
        } else {
            Reservation::none(&self.check.replicas)
        }
    }
}

impl Drop for PendingCheck {
    fn drop(&mut self) {
        let sending = self.sending.take();
        if !self.gives_back || sending.is_none() && !self.check.may_be_open() {
            return;
        }
        let mut check = self.check.clone();
        let settle = self.settles.begin(Usage::nothing_of(&check.request));
        self.runtime.spawn(async move {
            if let Some(sending) = sending {
                check.note(&sending.await);
            }
            settle.close(&mut check).await.ok();
        });
    }
}
