//! Decides whether a call is subject to a block, and whether its denial would begin one.

use super::store::BlockCheck;
use crate::{
    algorithm::{Action, Params},
    policy::Limit,
    time::Micros,
};

/// `max_wait` is how long the caller can be kept in a queue.
pub fn plan(limit: &Limit, params: &Params, max_wait: Micros) -> Option<BlockCheck> {
    let schedule =
        limit.features.block.as_ref().filter(|_| params.action != Action::Refund)?.clone();
    // A caller with a short deadline can be denied by a queue that is not full. That is not an offence.
    let is_hurried = limit.rate.algorithm.max_delay().is_some_and(|longest| max_wait < longest);
    Some(BlockCheck { schedule, can_offend: params.is_affordable() && !is_hurried })
}
