//! The arguments and the reply of `redis.lua`.

use bytes::{Buf, BufMut, TryGetError};

use super::store::PauseCheck;
use crate::{store::Item, time::Micros};

const TIME_BYTES: usize = 7;

/// Writes the number of the pause's key (`u16`), and the time to which the item extends the pause.
pub fn write_arguments(check: PauseCheck, key: u16, packed: &mut Vec<u8>) {
    packed.put_u16_le(key);
    packed.put_uint_le(check.until, TIME_BYTES);
}

/// Reads when the item's pause ends. It is 0 if there is none.
pub fn read_reply(item: &Item, reply: &mut &[u8]) -> Result<Micros, TryGetError> {
    item.features.pause().map_or(Ok(0), |_| reply.try_get_uint_le(TIME_BYTES))
}
