//! A budget's identity. Keys in Redis are derived from it, so any change needs a new storage format version.
//!
//! The identity has two halves: the owner (domain and entries) and the meter (budget name, kind, period,
//! shadow). Each is hashed with its parts length-prefixed. The key is the XOR of the two digests, so a
//! descriptor's values are hashed once, however many limits it has.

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

    /// Returns the key of the record of this budget's last reset. A ledger keeps one such record for each
    /// window, identified by the window's end.
    pub fn of_reset(&self, window_end: Option<u64>) -> Self {
        self.tagged(b"a budget's reset").tagged(&u128::from(window_end.unwrap_or(0)).to_le_bytes())
    }

    /// Given a record's key, returns the key of a dummy budget for an item that only carries that record.
    pub fn of_placeholder(&self) -> Self {
        self.tagged(b"it has no budget")
    }

    /// Derives the key of other data that is stored for this budget, in the same partition.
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

/// Collects the parts of an identity and hashes them.
pub struct Identity(SmallVec<[u8; 128]>);

impl Identity {
    pub fn new(half: u8) -> Self {
        Self(smallvec::smallvec![half])
    }

    pub fn text(&mut self, text: &[u8]) {
        self.0.extend_from_slice(&(text.len() as u32).to_le_bytes());
        self.0.extend_from_slice(text);
    }

    /// Appends a part of fixed length, which needs no length prefix.
    pub fn bytes(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.0.extend(bytes);
    }

    /// Returns the first 16 bytes of the BLAKE3 hash, and the 17th, which can choose a partition.
    pub fn digest(&self) -> ([u8; 16], u8) {
        let hash: [u8; 32] = blake3::hash(&self.0).into();
        (std::array::from_fn(|index| hash[index]), hash[16])
    }
}
