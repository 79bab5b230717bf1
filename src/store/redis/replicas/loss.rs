//! Notices a node that has come back empty or older.
//!
//! Every second a replica leaves the time on each node, and reads what it left there before. If that
//! is gone, or earlier than Redis had confirmed, the node has lost what was written since.

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::sync::Mutex;

use crate::{
    policy::PARTITIONS,
    store::redis::{RedisStore, deployment::mode::Mode, scripts},
};

/// A proxy does not say which server has which partition, so this many stand for all.
const PARTITIONS_BEHIND_A_PROXY: usize = 16;

pub struct LossDetector {
    own_id: u64,
    /// By partition, the latest beat that Redis has confirmed. Held throughout a check.
    confirmed: Mutex<HashMap<usize, u64>>,
}

impl LossDetector {
    pub fn new() -> Self {
        Self { own_id: fastrand::u64(..), confirmed: Mutex::default() }
    }

    pub async fn check(&self, store: &RedisStore) -> bool {
        let (mut confirmed, partitions) = (self.confirmed.lock().await, partitions(store));
        let beat = async |&partition: &usize| {
            store
                .run_script::<(u64, u64)>(&scripts::LOSS_CHECK, &key(store, partition), self.own_id)
                .await
        };
        let beats = join_all(partitions.iter().map(beat)).await;
        confirmed.retain(|partition, _| partitions.contains(partition));
        let mut has_lost = false;
        for (partition, beat) in partitions.into_iter().zip(beats) {
            if let Ok((found, written)) = beat {
                has_lost |= confirmed.insert(partition, written) > Some(found);
            }
        }
        has_lost
    }

    pub async fn leave(&self, store: &RedisStore) {
        let remove = async |partition| {
            let key = key(store, partition);
            store.command::<()>(&key, redis::Cmd::zrem(&key, self.own_id)).await
        };
        join_all(partitions(store).into_iter().map(remove)).await;
    }
}

fn partitions(store: &RedisStore) -> Vec<usize> {
    let deployment = &store.deployment;
    if deployment.mode() == Mode::Proxy {
        return (0..PARTITIONS).step_by(PARTITIONS / PARTITIONS_BEHIND_A_PROXY).collect();
    }
    let topology = deployment.topology.borrow().clone();
    let mut partitions: Vec<_> =
        topology.nodes().into_iter().map(|node| deployment.partition_on(node)).collect();
    partitions.sort_unstable();
    partitions.dedup();
    partitions
}

fn key(store: &RedisStore, partition: usize) -> String {
    store.deployment.keys.special(partition, "beats")
}
