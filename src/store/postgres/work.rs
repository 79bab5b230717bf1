//! What waits for the next transaction.

use std::sync::Arc;

use crate::store::{Call, Cause, Failure, Item, Verdict, reply::Reply};

pub enum Work {
    Decide(Arc<Call>, Reply<Verdict>),
    Reset(Box<Item>, Reply<()>),
    /// Shows that the database works, and that all before it has been tried.
    Ping(Reply<()>),
}

/// What a transaction has made of one piece of work.
pub enum Outcome {
    Decided(Result<Verdict, Failure>),
    Done,
    /// It needs a row that another transaction has locked, and has not been run.
    Locked,
}

impl Work {
    pub fn items(&self) -> &[Item] {
        match self {
            Self::Decide(call, _) => &call.items,
            Self::Reset(item, _) => std::slice::from_ref(item),
            Self::Ping(_) => &[],
        }
    }

    /// Refunds and unconditional charges outlive their caller; a plain admission check does not.
    pub fn is_unwanted(&self) -> bool {
        matches!(self, Self::Decide(call, _) if call.is_abandoned() && !call.is_unconditional())
    }

    pub fn answer(self, outcome: Outcome) {
        match (self, outcome) {
            (Self::Decide(_, reply), Outcome::Decided(verdict)) => drop(reply.send(verdict)),
            (Self::Reset(_, reply) | Self::Ping(reply), Outcome::Done) => drop(reply.send(Ok(()))),
            (work, _) => work.fail(Cause::TimedOut.not_run()),
        }
    }

    pub fn fail(self, failure: Failure) {
        match self {
            Self::Decide(_, reply) => drop(reply.send(Err(failure))),
            Self::Reset(_, reply) | Self::Ping(reply) => drop(reply.send(Err(failure))),
        }
    }
}
