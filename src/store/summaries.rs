//! Where replicas leave summaries of themselves for each other.

use async_trait::async_trait;

use super::call::failure::Failure;
use crate::time::Micros;

/// The most that are read.
pub const MAX_SUMMARIES: usize = 256;

#[async_trait]
pub trait SummaryStore: Send + Sync {
    /// Replaces the replica's summary, with one that lapses after `lifetime`.
    async fn publish(
        &self,
        replica: u64,
        contents: Vec<u8>,
        lifetime: Micros,
    ) -> Result<(), Failure>;

    async fn withdraw(&self, replica: u64) -> Result<(), Failure>;

    /// Those that have not lapsed.
    async fn read_all(&self) -> Result<Vec<Vec<u8>>, Failure>;
}
