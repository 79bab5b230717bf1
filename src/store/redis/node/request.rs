//! One piece of work on its way to Redis.

use std::sync::Arc;

use redis::{Cmd, Value};

use crate::{
    store::{
        Call, Failure, Verdict,
        batcher::{self, Reply},
    },
    time::Instant,
};

pub enum Work {
    Decide(Arc<Call>, Reply<Verdict>),
    Command(Box<Cmd>, Reply<Value>),
}

pub struct Request {
    pub work: Work,
    /// 0 outside a cluster.
    pub slot: u16,
    /// After this it is not sent.
    pub expires: Instant,
    /// How often a cluster has sent it elsewhere.
    pub hops: u8,
    /// Its slot is moving, so its keys may not be where its neighbours' are.
    pub alone: bool,
    /// It follows an `ASK`.
    pub asking: bool,
}

impl Request {
    pub fn new(work: Work, slot: u16, expires: Instant) -> Self {
        Self { work, slot, expires, hops: 0, alone: false, asking: false }
    }
}

impl batcher::Request for Request {
    fn expires(&self) -> Instant {
        self.expires
    }

    fn call(&self) -> Option<&Call> {
        match &self.work {
            Work::Decide(call, _) => Some(call),
            Work::Command(..) => None,
        }
    }

    fn fail(self, failure: Failure) {
        match self.work {
            Work::Decide(_, reply) => drop(reply.send(Err(failure))),
            Work::Command(_, reply) => drop(reply.send(Err(failure))),
        }
    }
}
