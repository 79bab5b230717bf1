//! Counts the replicas that share a Redis, by their heartbeats.

use std::time::Duration;

use parking_lot::Mutex;

use super::RedisStore;
use crate::store::Failure;

const BEAT: &str = include_str!("lua/heartbeat.lua");

pub struct Census {
    store: RedisStore,
    key: String,
    own_id: u64,
    /// The first replica back after an outage finds itself alone, so the largest of these counts.
    recent: Mutex<[u64; 3]>,
}

impl Census {
    pub const INTERVAL: Duration = Duration::from_secs(1);

    pub fn new(store: RedisStore) -> Self {
        let key = store.special_key("replicas");
        Self { store, key, own_id: fastrand::u64(..), recent: Mutex::new([1; 3]) }
    }

    /// Says that this replica is alive, and gives how many are.
    pub async fn beat(&self) -> Result<u64, Failure> {
        let mut beat = redis::cmd("EVAL");
        beat.arg(BEAT).arg(1).arg(&self.key).arg(self.own_id);
        let count = self.store.command(&self.key, beat).await?;
        let mut recent = self.recent.lock();
        *recent = [count, recent[0], recent[1]];
        Ok(recent.iter().copied().fold(1, u64::max))
    }

    pub async fn leave(&self) {
        let leave = redis::Cmd::zrem(&self.key, self.own_id);
        self.store.command::<()>(&self.key, leave).await.ok();
    }
}
