//! One piece of work on its way to Redis.

use std::sync::Arc;

use redis::{Cmd, Value};
use tokio::sync::oneshot;

use crate::{
    store::{Call, Failure, Verdict},
    telemetry::StoreMetrics,
    time::Instant,
};

pub type Answer<T> = oneshot::Sender<Result<T, Failure>>;

pub enum Work {
    Decide(Arc<Call>, Answer<Verdict>),
    Command(Box<Cmd>, Answer<Value>),
}

pub struct Job {
    pub work: Work,
    /// 0 outside a cluster.
    pub slot: u16,
    pub expires: Instant,
    /// How often a cluster has sent it elsewhere.
    pub hops: u8,
    /// Its slot is moving, so its keys may not be where its neighbours' are.
    pub alone: bool,
    /// It follows an `ASK`.
    pub asking: bool,
}

impl Job {
    pub fn new(work: Work, slot: u16, expires: Instant) -> Self {
        Self { work, slot, expires, hops: 0, alone: false, asking: false }
    }

    pub fn call(&self) -> Option<&Call> {
        match &self.work {
            Work::Decide(call, _) => Some(call),
            Work::Command(..) => None,
        }
    }

    /// Refunds and unconditional charges outlive their caller; a plain admission check does not.
    pub fn is_abandoned(&self) -> bool {
        matches!(&self.work, Work::Decide(call, answer) if answer.is_closed() && !call.is_unconditional())
    }

    pub fn fail(self, failure: Failure, metrics: &StoreMetrics) {
        match self.work {
            Work::Decide(call, answer) => {
                // A scattered call comes again in parts, if its caller is still there.
                let told = answer.send(Err(failure)).is_ok();
                if call.is_unconditional() && !(told && failure == Failure::Scattered) {
                    metrics.lost_charges.increment(1);
                }
            }
            Work::Command(_, answer) => drop(answer.send(Err(failure))),
        }
    }
}
