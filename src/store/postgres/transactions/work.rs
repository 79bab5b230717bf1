//! The requests that wait for the next transaction, and their outcomes.

use std::{sync::Arc, time::Duration};

use crate::{
    features::credit::{CreditChange, CreditRefusal, CreditResult},
    store::{
        Call, Cause, Failure, Item, Verdict,
        batcher::{self, Reply},
    },
    time::{self, Instant},
};

pub struct Request {
    pub work: Work,
    pub expires: Instant,
    /// The request has been put back because a row that it needs was locked.
    pub has_met_lock: bool,
}

impl Request {
    /// Makes a request that is not sent once `life` has passed.
    pub fn new(work: Work, life: Duration) -> Self {
        Self { work, expires: time::now() + life, has_met_lock: false }
    }
}

impl batcher::Request for Request {
    fn expires(&self) -> Instant {
        self.expires
    }

    fn call(&self) -> Option<&Call> {
        match &self.work {
            Work::Decide(call, _) => Some(call),
            Work::Reset(..) | Work::Credit(..) | Work::Ping(_) => None,
        }
    }

    fn fail(self, failure: Failure) {
        self.work.fail(failure);
    }
}

pub enum Work {
    Decide(Arc<Call>, Reply<Verdict>),
    Reset(Box<Item>, Reply<()>),
    Credit(Box<CreditChange>, Reply<Result<CreditResult, CreditRefusal>>),
    /// Its answer shows that the database works, and that every earlier request has been tried.
    Ping(Reply<()>),
}

/// The result of one request in a transaction.
pub enum Outcome {
    Decided(Result<Verdict, Failure>),
    Credit(Result<Result<CreditResult, CreditRefusal>, Failure>),
    Done,
    /// The request needs a row that another transaction has locked, and has not been run.
    Locked,
}

impl Work {
    pub fn items(&self) -> &[Item] {
        match self {
            Self::Decide(call, _) => &call.items,
            Self::Reset(item, _) => std::slice::from_ref(item),
            Self::Credit(change, _) => std::slice::from_ref(&change.item),
            Self::Ping(_) => &[],
        }
    }

    pub fn credit_change(&self) -> Option<&CreditChange> {
        match self {
            Self::Credit(change, _) => Some(change),
            Self::Decide(..) | Self::Reset(..) | Self::Ping(_) => None,
        }
    }

    pub fn answer(self, outcome: Outcome) {
        match (self, outcome) {
            (Self::Decide(_, reply), Outcome::Decided(verdict)) => drop(reply.send(verdict)),
            (Self::Reset(_, reply) | Self::Ping(reply), Outcome::Done) => drop(reply.send(Ok(()))),
            (Self::Credit(_, reply), Outcome::Credit(result)) => drop(reply.send(result)),
            (work, _) => work.fail(Cause::TimedOut.not_run()),
        }
    }

    pub fn fail(self, failure: Failure) {
        match self {
            Self::Decide(_, reply) => drop(reply.send(Err(failure))),
            Self::Credit(_, reply) => drop(reply.send(Err(failure))),
            Self::Reset(_, reply) | Self::Ping(reply) => drop(reply.send(Err(failure))),
        }
    }
}
