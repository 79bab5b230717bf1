//! What is kept for each open reservation: bytes that the limiter wrote, until `hold` ends.

use async_trait::async_trait;

use super::{call::Item, failure::Failure};
use crate::{algorithm::AnyState, policy::PARTITIONS, time::Micros};

/// A digest of the reservation's id, which is a secret.
pub type ReservationKey = [u8; 16];

pub fn partition_of_reservation(key: ReservationKey) -> usize {
    usize::from(key[0]) % PARTITIONS
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    /// Removes it, so that nobody else gets it. The cost, if any, is to replace its estimates.
    Settle { cost: Option<u64> },
    /// Restarts its hold.
    Renew,
}

pub struct Opened {
    /// Another, still open, was forgotten to make room.
    pub evicted: bool,
}

pub struct Claimed {
    /// Since it was opened or last renewed.
    pub age: Micros,
    pub contents: Vec<u8>,
    /// If the store has settled every charge itself, which it can only for a rider.
    pub amended: Option<Amended>,
}

pub struct Amended {
    pub at: Micros,
    /// For each charge, its budget as the settle left it. None for a large one, or one left alone.
    pub states: Vec<Option<AnyState>>,
}

#[async_trait]
pub trait ReservationStore: Send + Sync {
    /// False while opening one under this key would fail at once.
    fn can_open(&self, key: ReservationKey) -> bool;

    /// The partitions, one bit each, in which a call on this item can open its
    /// [`Rider`](super::Rider). None for a store that leaves riders alone.
    fn partitions_beside(&self, item: &Item) -> u128;

    async fn open(
        &self,
        key: ReservationKey,
        hold: Micros,
        contents: &[u8],
    ) -> Result<Opened, Failure>;

    /// None if it is not open.
    async fn claim(&self, key: ReservationKey, claim: Claim) -> Result<Option<Claimed>, Failure>;
}
