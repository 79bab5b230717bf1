//! A memory allowance shared by all large messages. Each counts against it from its first byte until it is
//! answered.

use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

/// A message up to this size takes nothing from the pool. Envoy's headers stop at 60 KiB by default.
pub const UNPOOLED_BYTES: usize = 64 << 10;
const POOL_BYTES: usize = 128 << 20;
/// The memory that a decoded entry takes in addition to its key and value.
const ENTRY_BYTES: usize = 72;
const POOL_IS_EMPTY: &str = "too many large messages are in progress";

static POOL: Semaphore = Semaphore::const_new(POOL_BYTES);

/// Bytes reserved from the pool. They are released when this is dropped.
pub type PoolShare = SemaphorePermit<'static>;

pub fn take_from_pool(bytes: usize) -> Result<PoolShare, Status> {
    let share = u32::try_from(bytes).ok().and_then(|bytes| POOL.try_acquire_many(bytes).ok());
    share.ok_or_else(|| Status::unavailable(POOL_IS_EMPTY))
}

pub fn is_pool_refusal(status: &Status) -> bool {
    status.message() == POOL_IS_EMPTY
}

/// Counts a large message against the pool for as long as any key or value decoded from it is alive. A
/// gzipped message therefore counts at its decompressed size, and a call still counts while it waits for a
/// store.
pub(super) fn pooled(message: Bytes, entries: usize) -> Result<Bytes, Status> {
    match message.len() + entries * ENTRY_BYTES {
        ..=UNPOOLED_BYTES => Ok(message),
        size => Ok(Bytes::from_owner(Pooled { message, _share: take_from_pool(size)? })),
    }
}

struct Pooled {
    message: Bytes,
    _share: PoolShare,
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}
