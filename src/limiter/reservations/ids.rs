//! Ids for reservations, each in a partition that the caller chooses.
//!
//! An id's partition follows from its digest, so ids are made in bulk and sorted. They are given out
//! a partition at a time: a batch's reservations then share a few writes, and all partitions fill alike.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::{
    policy::PARTITIONS,
    store::{ReservationKey, partition_of_reservation},
};

const MADE_AT_ONCE: usize = 16 * PARTITIONS;
const KEPT_FOR_A_PARTITION: usize = 32;

#[derive(Clone, Copy)]
pub struct Id {
    text: [u8; 22],
    pub key: ReservationKey,
}

impl Id {
    pub fn new() -> Option<Self> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).ok()?;
        Self::of(&secret)
    }

    fn of(secret: &[u8; 16]) -> Option<Self> {
        let mut text = [0; 22];
        BASE64_URL_SAFE_NO_PAD.encode_slice(secret, &mut text).ok()?;
        Some(Self { text, key: key_of(&text) })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.text).into_owned()
    }
}

pub fn key_of(id: &[u8]) -> ReservationKey {
    let hash = blake3::hash(id);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

#[derive(Default)]
pub struct Ids {
    /// By partition. Empty until the first is asked for.
    stock: Vec<Vec<Id>>,
    /// The partitions that have not yet run out since their turn last came round, one bit each.
    due: u128,
}

impl Ids {
    /// One in any of `partitions`, which has a bit for each.
    pub fn take(&mut self, partitions: u128) -> Option<Id> {
        if partitions != 0 && self.due & partitions == 0 {
            self.restock()?;
            self.due |= partitions;
        }
        let partition = (self.due & partitions).trailing_zeros() as usize;
        let stock = self.stock.get_mut(partition)?;
        if stock.len() <= 1 {
            self.due &= !(1 << partition);
        }
        stock.pop()
    }

    fn restock(&mut self) -> Option<()> {
        let mut secrets = vec![[0; 16]; MADE_AT_ONCE];
        getrandom::fill(secrets.as_flattened_mut()).ok()?;
        self.stock.resize_with(PARTITIONS, Vec::new);
        for id in secrets.iter().filter_map(Id::of) {
            let partition = partition_of_reservation(id.key);
            // One that is topped up during its turn might never give way to the next.
            let is_due = self.due & 1 << partition != 0;
            if !is_due && self.stock[partition].len() < KEPT_FOR_A_PARTITION {
                self.stock[partition].push(id);
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use foldhash::HashSet;

    use super::*;

    #[test]
    fn ids_are_distinct_and_go_round_the_partitions_asked_for() {
        let (mut ids, mut seen, mut reached) = (Ids::default(), HashSet::default(), [0_u128; 2]);
        let asked = [u128::MAX << 100, 1 << 7];
        for turn in 0..4_000 {
            // Once in some millions of restocks, a partition gets none.
            let id = ids.take(asked[turn % 2]).or_else(|| ids.take(asked[turn % 2])).unwrap();
            assert_eq!(id.key, key_of(id.text().as_bytes()));
            assert!(seen.insert(id.key));
            reached[turn % 2] |= 1 << partition_of_reservation(id.key);
        }
        assert_eq!(reached, asked);
        assert!(ids.take(0).is_none());
    }
}
