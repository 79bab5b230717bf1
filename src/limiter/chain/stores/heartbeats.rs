//! Sends each remote store a heartbeat every second. The answer says how many replicas share the store,
//! whether it has lost data, and how far away it is.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Stores;
use crate::{
    background::Maintenance,
    store::{Remote, StoreId},
    time::{self, Instant},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Signs of data loss that come within this time of each other are counted as one loss.
const SAME_LOSS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Answered {
    replicas: u64,
    took: Duration,
}

pub struct Heartbeats {
    /// For each store, its latest answered heartbeats. The lock is held for a whole heartbeat.
    recent: Box<[tokio::sync::Mutex<[Option<Answered>; 3]>]>,
    last_loss: Mutex<Option<Instant>>,
}

impl Heartbeats {
    pub fn new(store_count: usize) -> Self {
        let recent = (0..store_count).map(|_| Default::default()).collect();
        Self { recent, last_loss: Mutex::default() }
    }
}

impl Stores {
    pub(super) async fn start_heartbeats(self: &Arc<Self>, maintenance: &mut Maintenance) {
        let ids = || (0..self.handles.len()).map(StoreId::at);
        join_all(ids().map(|id| self.heartbeat(id))).await;
        for id in ids() {
            maintenance.every(
                INTERVAL,
                self,
                move |stores| async move { stores.heartbeat(id).await },
            );
        }
    }

    async fn heartbeat(&self, id: StoreId) {
        let Some(remote) = self.get(id).remote() else { return };
        let mut recent = self.table.heartbeats.recent[id.position()].lock().await;
        let (store, sent) = (self.catalog.get(id), time::now());
        let heartbeat = remote.heartbeat().await;
        if let Some(replicas) = heartbeat.replicas {
            recent.rotate_right(1);
            recent[0] = Some(Answered { replicas, took: time::now() - sent });
            // The first replica back after an outage finds itself alone, so the largest count is used.
            store.set_replicas(recent.iter().flatten().map(|one| one.replicas).fold(1, u64::max));
        }
        store.set_round_trip(
            heartbeat.replicas.and(recent.iter().flatten().map(|one| one.took).min()),
        );
        if heartbeat.has_lost_data {
            self.count_loss(id);
        }
    }

    /// Counts a data loss that was noticed elsewhere, unless a heartbeat has just counted it.
    pub async fn saw_loss(&self, id: StoreId) {
        self.heartbeat(id).await;
        let last_loss = *self.table.heartbeats.last_loss.lock();
        if last_loss.is_none_or(|at| at + SAME_LOSS <= time::now()) {
            self.count_loss(id);
        }
    }

    fn count_loss(&self, id: StoreId) {
        let store = self.catalog.get(id);
        *self.table.heartbeats.last_loss.lock() = Some(time::now());
        store.metrics.lost_data();
        tracing::warn!(
            store = store.name,
            "the store has lost data: budgets admit again what they had spent. Check its persistence"
        );
    }

    pub async fn leave(&self) {
        join_all(self.remotes().map(Remote::leave)).await;
    }
}
