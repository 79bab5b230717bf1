//! Counts the replicas that share a Redis, by their heartbeats.

pub mod loss;
mod summaries;

use self::loss::LossDetector;
use super::{RedisStore, scripts};
use crate::store::Heartbeat;

pub struct Replicas {
    own_id: u64,
    losses: LossDetector,
}

impl Replicas {
    pub fn new() -> Self {
        Self { own_id: fastrand::u64(..), losses: LossDetector::new() }
    }

    pub async fn heartbeat(&self, store: &RedisStore) -> Heartbeat {
        let key = key(store);
        let counting = store.run_script(&scripts::HEARTBEAT, &key, self.own_id);
        let (replicas, has_lost_data) = tokio::join!(counting, self.losses.check(store));
        Heartbeat { replicas: replicas.ok(), has_lost_data }
    }

    pub async fn leave(&self, store: &RedisStore) {
        let key = key(store);
        let removing = store.command::<()>(&key, redis::Cmd::zrem(&key, self.own_id));
        tokio::join!(removing, self.losses.leave(store)).0.ok();
    }
}

fn key(store: &RedisStore) -> String {
    store.deployment.keys.special(0, "replicas")
}
