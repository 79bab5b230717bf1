//! The reservations that a batch's script opens for the calls that it admits.
//!
//! Packed, they are the most that a hash may then hold (4 bytes) and, for each hash, its name, how
//! many riders it has (2) and their longest hold (7). Each rider follows as its call's step (2), the
//! calls ahead of it in that step (2), its key (16) and its value from the hold on. A name or a value
//! has its length (2) in front. The reply ends with a byte for each hash: 1 if its riders are open.

use bytes::BufMut;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{deployment::Deployment, keys::KeyFormat, layout::put_with_length, shortcut};
use crate::{
    policy::PARTITIONS,
    store::{Rider, partition_of_reservation},
    time::Micros,
};

#[derive(Default)]
pub struct Riders {
    by_partition: IndexMap<usize, Hash, RandomState>,
    /// For each call up to the last with a rider, its hash's position.
    hash_of: Vec<Option<usize>>,
}

#[derive(Default)]
struct Hash {
    riders: u16,
    longest_hold: Micros,
    packed: Vec<u8>,
}

/// Where a call stands in its batch.
pub struct Seat {
    pub call: usize,
    pub step: usize,
    /// Calls of the same step.
    pub ahead: u16,
}

impl Riders {
    pub fn is_empty(&self) -> bool {
        self.hash_of.is_empty()
    }

    pub fn push(&mut self, rider: &Rider, seat: Seat, keys: &KeyFormat) {
        let entry = self.by_partition.entry(partition_of_reservation(rider.key));
        self.hash_of.resize(seat.call, None);
        self.hash_of.push(Some(entry.index()));
        let hash = entry.or_default();
        hash.riders += 1;
        hash.longest_hold = hash.longest_hold.max(rider.hold);
        hash.packed.put_u16_le(seat.step as u16 + 1);
        hash.packed.put_u16_le(seat.ahead);
        hash.packed.put_slice(&rider.key);
        put_with_length(&mut hash.packed, |value| {
            value.put_uint_le(rider.hold, 7);
            shortcut::write(rider, keys, value);
            value.put_slice(&rider.contents);
        });
    }

    pub fn write(&self, deployment: &Deployment, packed: &mut Vec<u8>) {
        // Riders go where their calls do, which may be few partitions. So they evict nothing, and
        // leave half of each hash to the reservations that are spread evenly.
        let room = deployment.settings.max_reservations / PARTITIONS / 2;
        packed.put_u32_le(room.try_into().unwrap_or(u32::MAX));
        for (&partition, hash) in &self.by_partition {
            let name = deployment.keys.anchor(partition);
            put_with_length(packed, |packed| packed.put_slice(name.as_bytes()));
            packed.put_u16_le(hash.riders);
            packed.put_uint_le(hash.longest_hold, 7);
            packed.put_slice(&hash.packed);
        }
    }

    /// Of a call that was admitted, given the end of the reply.
    pub fn is_open(&self, call: usize, reply: &[u8]) -> bool {
        self.hash_of.get(call).is_some_and(|hash| hash.and_then(|at| reply.get(at)) == Some(&1))
    }
}
