//! How one lane's node is answering: the breaker, and whom to blame for a late call.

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

/// Timeouts are counted in slices, each of which takes a turn of the scheduler. So a flood that keeps
/// this thread from looking is not blamed on Redis, and does not open the breaker.
const SLICES_TO_STALL: u32 = 3;
const STALL_SLICE: Duration = Duration::from_millis(1);
const SLICES_TO_FAIL: u32 = 8;

#[derive(Default)]
pub struct Health {
    /// The breaker is open: calls fail at once.
    down: AtomicBool,
    /// What was last sent has had time to be answered, and is not.
    stalled: AtomicBool,
    last_answer: Mutex<Option<Instant>>,
    /// It is a Cluster node that lets one script touch keys of all its slots.
    is_multi_slot: AtomicBool,
}

impl Health {
    pub fn is_up(&self) -> bool {
        !self.down.load(Relaxed)
    }

    pub fn set_up(&self, is_up: bool) {
        self.down.store(!is_up, Relaxed);
    }

    pub fn is_multi_slot(&self) -> bool {
        self.is_multi_slot.load(Relaxed)
    }

    pub fn set_spans_slots(&self, is_multi_slot: bool) {
        self.is_multi_slot.store(is_multi_slot, Relaxed);
    }

    /// A node that has answered others meanwhile is busy, not broken.
    pub fn timeout_cause(&self, asked_at: Instant) -> Cause {
        let silent = self.stalled.load(Relaxed) && *self.last_answer.lock() <= Some(asked_at);
        if silent || !self.is_up() { Cause::TimedOut } else { Cause::Overloaded }
    }

    /// Waits for the node.
    pub async fn wait<T>(
        &self,
        step_timeout: Duration,
        answer: impl Future<Output = T>,
    ) -> Result<T> {
        let mut answer = pin!(answer);
        for slice in 0..SLICES_TO_STALL + SLICES_TO_FAIL {
            self.stalled.store(slice >= SLICES_TO_STALL, Relaxed);
            let length =
                if slice < SLICES_TO_STALL { STALL_SLICE } else { step_timeout / SLICES_TO_FAIL };
            if let Ok(answer) = timeout(length, &mut answer).await {
                self.stalled.store(false, Relaxed);
                *self.last_answer.lock() = Some(time::now());
                return Ok(answer);
            }
        }
        Err(anyhow!("no answer in {step_timeout:?}"))
    }
}
