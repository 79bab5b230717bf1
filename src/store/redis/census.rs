//! Counts the replicas that share a Redis, by their heartbeats.

use parking_lot::Mutex;

use super::{RedisStore, script};
use crate::store::Failure;

pub struct Census {
    own_id: u64,
    /// The first replica back after an outage finds itself alone, so the largest of these counts.
    recent_counts: Mutex<[u64; 3]>,
}

impl Census {
    pub fn new() -> Self {
        Self { own_id: fastrand::u64(..), recent_counts: Mutex::new([1; 3]) }
    }

    pub async fn beat(&self, store: &RedisStore) -> Result<u64, Failure> {
        let count = store.run_script(&script::HEARTBEAT, &key(store), self.own_id).await?;
        let mut recent = self.recent_counts.lock();
        recent.rotate_right(1);
        recent[0] = count;
        Ok(recent.iter().copied().fold(1, u64::max))
    }

    pub async fn leave(&self, store: &RedisStore) {
        let key = key(store);
        store.command::<()>(&key, redis::Cmd::zrem(&key, self.own_id)).await.ok();
    }
}

fn key(store: &RedisStore) -> String {
    store.deployment.keys.special(0, "replicas")
}
