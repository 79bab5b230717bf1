//! A budget's identity. It names keys in Redis, so changing it makes a new format version.
//!
//! The identity has two halves, each digested with its parts length-prefixed: the owner (domain
//! and entries) and the meter (budget name, kind, period, shadow). The key is their exclusive or,
//! so a descriptor's values are digested once however many limits it has.

pub mod owners;
pub mod scope;
pub mod target;

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

/// Budgets fall into this many groups, by owner. On Redis Cluster each group lives in one slot.
pub const PARTITIONS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BudgetKey {
    pub digest: [u8; 16],
    pub partition: u8,
}

impl BudgetKey {
    pub fn new(digest: [u8; 16], partition: u8) -> Self {
        Self { digest, partition: partition % PARTITIONS as u8 }
    }

    /// The key of the record of its last reset. A ledger has one for each window, by its end.
    pub fn of_reset(&self, window_end: Option<u64>) -> Self {
        self.tagged(b"a budget's reset").tagged(&u128::from(window_end.unwrap_or(0)).to_le_bytes())
    }

    /// For a record's key, that of a budget which nothing charges.
    pub fn of_placeholder(&self) -> Self {
        self.tagged(b"it has no budget")
    }

    /// The key of something else that is stored for this budget, in the same partition.
    pub fn tagged(&self, tag: &[u8; 16]) -> Self {
        let digest = u128::from_le_bytes(self.digest) ^ u128::from_le_bytes(*tag);
        Self { digest: digest.to_le_bytes(), ..*self }
    }

    /// Spreads budgets evenly over up to 65,536 shards.
    pub fn shard(&self, shards: usize) -> usize {
        usize::from(u16::from_le_bytes([self.digest[0], self.digest[1]])) % shards
    }
}

impl Hash for BudgetKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(u128::from_le_bytes(self.digest));
    }
}

/// Parts that are digested together.
pub struct Identity(SmallVec<[u8; 128]>);

impl Identity {
    pub fn new(half: u8) -> Self {
        Self(smallvec::smallvec![half])
    }

    pub fn text(&mut self, text: &[u8]) {
        self.0.extend_from_slice(&(text.len() as u32).to_le_bytes());
        self.0.extend_from_slice(text);
    }

    /// For a part of fixed length.
    pub fn bytes(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.0.extend(bytes);
    }

    /// The first 16 bytes of its BLAKE3 hash, and the next.
    pub fn digest(&self) -> ([u8; 16], u8) {
        let hash: [u8; 32] = blake3::hash(&self.0).into();
        (std::array::from_fn(|index| hash[index]), hash[16])
    }
}
