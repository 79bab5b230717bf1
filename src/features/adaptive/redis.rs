//! The arguments and the reply of `redis.lua`.

use bytes::{Buf, BufMut, TryGetError};

use super::{algorithm::Adaptive, store::AdaptiveCheck};
use crate::store::Item;

/// These numbers must match the constants in `redis.lua`.
enum SampleKind {
    None = 0,
    Overloaded = 1,
    Served = 2,
}

/// Writes the numbers of the two keys (`u16`), and then seven doubles: `min`, `latency` and `limit`, and the
/// sample's kind, latency, slots and permits in use.
pub fn write_arguments(check: &AdaptiveCheck, keys: [u16; 2], packed: &mut Vec<u8>) {
    let Adaptive { min, latency: target, limit } = check.settings;
    let kind = match check.sample {
        None => SampleKind::None,
        Some(sample) if sample.is_overloaded => SampleKind::Overloaded,
        Some(_) => SampleKind::Served,
    };
    let [latency, slots, used] =
        check.sample.map_or([0; 3], |sample| [sample.latency, sample.slots, sample.used]);
    keys.iter().for_each(|&key| packed.put_u16_le(key));
    for number in [min, target, limit, kind as u64, latency, slots, used] {
        packed.put_f64_le(number as f64);
    }
}

/// Reads the current limit, if the item is adaptive.
pub fn read_reply(item: &Item, reply: &mut &[u8]) -> Result<Option<u64>, TryGetError> {
    item.features.adaptive().map(|_| Ok(reply.try_get_f64_le()? as u64)).transpose()
}
