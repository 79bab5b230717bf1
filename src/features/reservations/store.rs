//! Reads the reservations that release 0.2 stored, so that they can be moved into records.

use async_trait::async_trait;

use crate::{store::Failure, time::Micros};

/// An open reservation as release 0.2 kept it.
pub struct LegacyReservation {
    pub renewed_at: Micros,
    pub hold: Micros,
    pub contents: Vec<u8>,
}

/// A store's reservations from release 0.2, each keyed by the digest of its id.
#[async_trait]
pub trait LegacyReservations: Send + Sync {
    async fn find(&self, key: [u8; 16]) -> Result<Option<LegacyReservation>, Failure>;

    async fn remove(&self, key: [u8; 16]) -> Result<(), Failure>;
}
