//! The interface through which replicas publish summaries of themselves for each other.

use async_trait::async_trait;

use super::call::failure::Failure;
use crate::time::Micros;

/// The most summaries that [`SummaryStore::read_all`] returns.
pub const MAX_SUMMARIES: usize = 256;

#[async_trait]
pub trait SummaryStore: Send + Sync {
    /// Replaces the replica's summary with one that expires after `lifetime`.
    async fn publish(
        &self,
        replica: u64,
        contents: Vec<u8>,
        lifetime: Micros,
    ) -> Result<(), Failure>;

    async fn withdraw(&self, replica: u64) -> Result<(), Failure>;

    /// Returns the summaries that have not expired.
    async fn read_all(&self) -> Result<Vec<Vec<u8>>, Failure>;
}
