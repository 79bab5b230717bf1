//! A request that is queued for a Redis node.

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
    /// The deadline after which the request is not sent.
    pub expires: Instant,
    /// How many times a cluster has redirected the request.
    pub hops: u8,
    /// The request must not share a script with others, because its slot is moving or an ACL refused a key.
    pub alone: bool,
    /// The request follows an `ASK` redirection, so `ASKING` is sent before it.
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
