//! One server's circuit breaker. It also tells whether a late answer is due to the server or to overload.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    store::Cause,
    time::{self, Instant},
};

/// [`Breaker::wait`] splits its timeout into slices, each of which takes at least one turn of the scheduler.
/// So if a flood of calls keeps this thread from reading a reply, the breaker stays closed.
const SLICES_TO_STALL: u32 = 3;
const STALL_SLICE: Duration = Duration::from_millis(1);
const SLICES_TO_FAIL: u32 = 8;

#[derive(Default)]
pub struct Breaker {
    /// While the breaker is open, requests fail at once.
    is_open: AtomicBool,
    /// No request in flight is overdue. Only [`Self::wait`] sets this.
    is_keeping_up: AtomicBool,
    last_answer: Mutex<Option<Instant>>,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    pub(super) fn close(&self) {
        self.is_open.store(false, Relaxed);
    }

    pub fn note_answer(&self) {
        *self.last_answer.lock() = Some(time::now());
    }

    /// Explains a timeout. A server that has answered other calls since `asked_at` is overloaded, not broken.
    pub fn timeout_cause(&self, asked_at: Instant) -> Cause {
        let is_silent =
            !self.is_keeping_up.load(Relaxed) && *self.last_answer.lock() <= Some(asked_at);
        if is_silent || self.is_open() { Cause::TimedOut } else { Cause::Overloaded }
    }

    /// Waits about `limit` for the server's answer. It is meant for a thread that also serves callers.
    pub async fn wait<T>(&self, limit: Duration, answer: impl Future<Output = T>) -> Result<T> {
        let mut answer = pin!(answer);
        for slice in 0..SLICES_TO_STALL + SLICES_TO_FAIL {
            self.is_keeping_up.store(slice < SLICES_TO_STALL, Relaxed);
            let length = if slice < SLICES_TO_STALL { STALL_SLICE } else { limit / SLICES_TO_FAIL };
            if let Ok(answer) = timeout(length, &mut answer).await {
                self.is_keeping_up.store(true, Relaxed);
                self.note_answer();
                return Ok(answer);
            }
        }
        Err(anyhow!("no answer in {limit:?}"))
    }
}
