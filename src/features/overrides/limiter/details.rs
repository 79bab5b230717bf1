//! What a replica needs from a stored override, besides its limit and its expiry.
//!
//! An override's description is these fields followed by an `Override` message. Their protobuf field numbers
//! do not overlap, so each decoder skips the other's fields.

use prost::Message;

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Details {
    #[prost(uint64, optional, tag = "100")]
    pub burst: Option<u64>,
    /// Only `burst` is overridden. The stored limit is what the policy had at the time.
    #[prost(bool, tag = "101")]
    pub keeps_limit: bool,
    /// When a grant was made, if the end of its window was not known then.
    #[prost(uint64, optional, tag = "102")]
    pub granted_at: Option<u64>,
    /// Set on records that the migration has written.
    #[prost(message, optional, tag = "103")]
    pub original: Option<Original>,
    /// An operator wrote this record, and it may hide an older override in the default store.
    #[prost(bool, tag = "104")]
    pub hides_original: bool,
}

/// The override in the default store from which another was copied.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Original {
    #[prost(fixed64, tag = "1")]
    key_high: u64,
    #[prost(fixed64, tag = "2")]
    key_low: u64,
    /// `epoch` and `version` say how far the replica that made the copy had followed the default store.
    #[prost(fixed64, tag = "3")]
    pub epoch: u64,
    #[prost(uint64, tag = "4")]
    pub version: u64,
}

impl Details {
    pub fn of(description: &[u8]) -> Self {
        Self::decode(description).unwrap_or_default()
    }

    /// Builds a description from these fields and an encoded `Override` message.
    pub(super) fn before(&self, message: &[u8]) -> Vec<u8> {
        [&self.encode_to_vec(), message].concat()
    }

    /// Whether the record must be kept after it expires, so that no original takes its place.
    pub(super) fn must_outlive_expiry(&self) -> bool {
        self.original.is_some() || self.hides_original
    }
}

impl Original {
    pub(super) fn new(key: u128, epoch: u64, version: u64) -> Self {
        Self { key_high: (key >> 64) as u64, key_low: key as u64, epoch, version }
    }

    pub(super) fn key(&self) -> u128 {
        u128::from(self.key_high) << 64 | u128::from(self.key_low)
    }
}
