//! What waits for the next transaction.

use std::sync::Arc;

use crate::{
    store::{Call, Claim, Claimed, Failure, Item, ReservationKey, Verdict, reply::Reply},
    time::Micros,
};

pub enum Work {
    Decide(Arc<Call>, Reply<Verdict>),
    Forget(Box<Item>, Reply<()>),
    Open {
        key: ReservationKey,
        hold: Micros,
        contents: Vec<u8>,
        reply: Reply<()>,
    },
    Claim(ReservationKey, Claim, Reply<Option<Claimed>>),
    /// Shows that the database works, and that all before it is answered.
    Ping(Reply<()>),
}

impl Work {
    pub fn items(&self) -> &[Item] {
        match self {
            Self::Decide(call, _) => &call.items,
            Self::Forget(item, _) => std::slice::from_ref(item),
            Self::Open { .. } | Self::Claim(..) | Self::Ping(_) => &[],
        }
    }

    /// Refunds and unconditional charges outlive their caller; a plain admission check does not.
    pub fn is_needless(&self) -> bool {
        matches!(self, Self::Decide(call, _) if call.is_abandoned() && !call.is_unconditional())
    }

    pub fn fail(self, failure: Failure) {
        match self {
            Self::Decide(_, reply) => drop(reply.send(Err(failure))),
            Self::Claim(_, _, reply) => drop(reply.send(Err(failure))),
            Self::Forget(_, reply) | Self::Open { reply, .. } | Self::Ping(reply) => {
                reply.send(Err(failure)).ok();
            }
        }
    }
}
