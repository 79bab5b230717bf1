//! The blocks of a batch, for `lua/decide/blocks.lua`. Their keys come after the budgets'.
//!
//! After a guarded call's checks stands, for each, the number of its block's key (`u16`, 0 for none)
//! and its schedule, with the length (`u16`) in front. That is empty if the check cannot offend, or
//! else `forgive` and each span, in 7 bytes each.

use bytes::{BufMut, TryGetError};
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::layout::put_with_length;
use crate::{
    algorithm::{Block, BlockCheck},
    policy::BudgetKey,
    store::Call,
};

#[derive(Default)]
pub struct Blocks {
    pub keys: IndexSet<BudgetKey, RandomState>,
    /// For each guarded call and each of its checks, the guard and its key's position.
    calls: Vec<Vec<Option<(BlockCheck, usize)>>>,
}

impl Blocks {
    /// Gives the call's position among the guarded ones.
    pub fn push(&mut self, call: &Call) -> usize {
        let guards = call
            .items
            .iter()
            .map(|item| Some((item.guard.clone()?, self.keys.insert_full(item.key.of_block()).0)));
        self.calls.push(guards.collect());
        self.calls.len() - 1
    }

    pub fn guards(&self, call: usize) -> Vec<Option<(&BlockCheck, usize)>> {
        self.calls[call].iter().map(|own| own.as_ref().map(|(guard, key)| (guard, *key))).collect()
    }

    pub fn write(&self, call: usize, budgets: usize, packed: &mut Vec<u8>) {
        for own in self.guards(call) {
            packed.put_u16_le(own.map_or(0, |(_, key)| budgets + key + 1) as u16);
            put_with_length(packed, |packed| {
                if let Some((BlockCheck { schedule, can_offend: true }, _)) = own {
                    packed.put_uint_le(schedule.forgive, 7);
                    schedule.spans.iter().for_each(|&span| packed.put_uint_le(span, 7));
                }
            });
        }
    }

    /// As the script found them.
    pub fn read(&self, reply: &mut &[u8]) -> Result<Vec<Block>, TryGetError> {
        self.keys.iter().map(|_| Block::read(reply)).collect()
    }
}
