//! Applies blocks to a decided call.

use std::sync::Arc;

use foldhash::HashMap;

use super::algorithm::{Block, Schedule};
use crate::{
    algorithm::{Reading, Wait},
    policy::BudgetKey,
    store::{Call, Outcome},
    time::Micros,
};

/// Says that an item is subject to its budget's block.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockCheck {
    pub schedule: Arc<Schedule>,
    /// False if the call only reads, or if a denial would not show that the budget is spent.
    pub can_offend: bool,
}

/// The key of a budget's block. It is stored, so it must not change.
pub fn key_of(budget: BudgetKey) -> BudgetKey {
    budget.tagged(b"a budget's block")
}

/// Begins a block for each item that has offended, and shows the blocks in the readings. The slices have
/// an entry for each item.
pub fn conclude(
    call: &Call,
    allowed: bool,
    blocks: &mut [Block],
    readings: &mut [Reading],
    times: &[Micros],
) {
    let checks = || {
        call.items
            .iter()
            .enumerate()
            .filter_map(|(at, item)| Some((at, item.key, item.features.block()?)))
    };
    // Several items may name one budget, and only the first of them offends.
    let mut begun = None::<HashMap<BudgetKey, Block>>;
    for (at, budget, check) in checks() {
        if !readings[at].fits && check.can_offend && !blocks[at].is_in_force(times[at]) {
            begun.get_or_insert_default().entry(budget).or_insert_with(|| {
                readings[at].started_block = true;
                blocks[at].offend(&check.schedule, times[at]);
                blocks[at]
            });
        }
    }
    for (at, budget, _) in checks() {
        let block = begun.as_ref().and_then(|begun| begun.get(&budget)).unwrap_or(&blocks[at]);
        let (reading, left) = (&mut readings[at], block.time_left(times[at]));
        if left > 0 && !(allowed && reading.fits) {
            reading.blocked_for = left;
            reading.remaining = 0;
            reading.retry = reading.retry.max(Wait::For(left));
            reading.reset = reading.reset.max(left);
        }
    }
}

/// Reconstructs the end of an item's block from its outcome.
pub fn shown_by(outcome: &Outcome) -> Block {
    Block::ending_at(outcome.meter().map_or(0, |meter| meter.time() + outcome.reading.blocked_for))
}
