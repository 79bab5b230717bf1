//! Release 0.2's reservations in Redis: a hash in each partition.

use async_trait::async_trait;
use bytes::Buf;
use redis::Cmd;

use super::store::{LegacyReservation, LegacyReservations};
use crate::{
    policy::PARTITIONS,
    store::{Cause, Failure, redis::RedisStore},
};

impl RedisStore {
    fn legacy_hash(&self, key: [u8; 16]) -> String {
        self.deployment.keys.routing_key(usize::from(key[0]) % PARTITIONS)
    }
}

#[async_trait]
impl LegacyReservations for RedisStore {
    async fn find(&self, key: [u8; 16]) -> Result<Option<LegacyReservation>, Failure> {
        let hash = self.legacy_hash(key);
        let stored: Option<Vec<u8>> = self.command(&hash, Cmd::hget(&hash, &key[..])).await?;
        // The value is the time of the last renewal (7 bytes), the longest hold (7) and the contents.
        let read = |stored: Vec<u8>| {
            let (mut header, contents) = stored.split_at_checked(14)?;
            let (renewed_at, hold) = (header.get_uint_le(7), header.get_uint_le(7));
            Some(LegacyReservation { renewed_at, hold, contents: contents.into() })
        };
        stored.map(|stored| read(stored).ok_or(Cause::Unreadable.not_run())).transpose()
    }

    async fn remove(&self, key: [u8; 16]) -> Result<(), Failure> {
        let hash = self.legacy_hash(key);
        self.command(&hash, Cmd::hdel(&hash, &key[..])).await
    }
}
