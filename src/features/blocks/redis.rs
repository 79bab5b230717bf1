//! The arguments and the reply of `redis.lua`.

use bytes::{BufMut, TryGetError};

use super::{algorithm::Block, store::BlockCheck};
use crate::store::Item;

const SPAN_BYTES: usize = 7;

/// Writes the number of the block's key (`u16`), and then the schedule with its length (`u16`) in front. The
/// schedule is `forgive` and each span, or is empty if the check cannot offend.
pub fn write_arguments(check: &BlockCheck, key: u16, packed: &mut Vec<u8>) {
    packed.put_u16_le(key);
    if !check.can_offend {
        return packed.put_u16_le(0);
    }
    packed.put_u16_le(((1 + check.schedule.spans.len()) * SPAN_BYTES) as u16);
    packed.put_uint_le(check.schedule.forgive, SPAN_BYTES);
    check.schedule.spans.iter().for_each(|&span| packed.put_uint_le(span, SPAN_BYTES));
}

/// Reads the item's block as it was before the call.
pub fn read_reply(item: &Item, reply: &mut &[u8]) -> Result<Block, TryGetError> {
    item.features.block().map_or(Ok(Block::default()), |_| Block::read(reply))
}
