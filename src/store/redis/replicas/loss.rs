//! Detects that a node has lost data, as after a restart or a failover.
//!
//! With each heartbeat, a replica writes the time to each node and reads back what it wrote before. If that
//! is missing, or older than the last write that Redis confirmed, the node has lost data.

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::sync::Mutex;

use crate::{
    policy::PARTITIONS,
    store::redis::{RedisStore, deployment::mode::Mode, scripts},
};

/// A proxy does not say which server has which partition, so this many partitions are sampled.
const PARTITIONS_BEHIND_A_PROXY: usize = 16;

pub struct LossDetector {
    own_id: u64,
    /// For each partition, the latest timestamp that Redis has confirmed. Locked for the whole of a check.
    confirmed: Mutex<HashMap<usize, u64>>,
}

impl LossDetector {
    pub fn new() -> Self {
        Self { own_id: fastrand::u64(..), confirmed: Mutex::default() }
    }

    pub async fn check(&self, store: &RedisStore) -> bool {
        let (mut confirmed, partitions) = (self.confirmed.lock().await, partitions(store));
        let exchange = async |&partition: &usize| {
            store
                .run_script::<(u64, u64)>(&scripts::LOSS_CHECK, &key(store, partition), self.own_id)
                .await
        };
        let replies = join_all(partitions.iter().map(exchange)).await;
        confirmed.retain(|partition, _| partitions.contains(partition));
        let mut has_lost = false;
        for (partition, reply) in partitions.into_iter().zip(replies) {
            if let Ok((found, written)) = reply {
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
