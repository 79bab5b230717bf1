//! The arguments and the reply of `redis.lua`.

use bytes::{Buf, BufMut, TryGetError};

use super::{
    algorithm::{Adaptive, Sample},
    store::AdaptiveCheck,
};
use crate::store::Item;

/// These numbers must match the constants in `redis.lua`.
enum SampleKind {
    None = 0,
    Overloaded = 1,
    Served = 2,
    Crowded = 3,
}

/// Writes the number of the state's key (`u16`), and then six doubles: `min`, `latency` and `limit`, and the
/// sample's kind, latency and slots.
pub fn write_arguments(check: &AdaptiveCheck, key: u16, packed: &mut Vec<u8>) {
    let Adaptive { min, latency: target, limit } = check.settings;
    let (kind, latency, slots) = match check.sample {
        None => (SampleKind::None, 0, 0),
        Some(Sample::Overloaded) => (SampleKind::Overloaded, 0, 0),
        Some(Sample::Served { latency, slots, was_crowded: true }) => {
            (SampleKind::Crowded, latency, slots)
        }
        Some(Sample::Served { latency, slots, .. }) => (SampleKind::Served, latency, slots),
    };
    packed.put_u16_le(key);
    for number in [min, target, limit, kind as u64, latency, slots] {
        packed.put_f64_le(number as f64);
    }
}

/// Reads the current limit, if the item is adaptive.
pub fn read_reply(item: &Item, reply: &mut &[u8]) -> Result<Option<u64>, TryGetError> {
    item.features.adaptive().map(|_| Ok(reply.try_get_f64_le()? as u64)).transpose()
}
