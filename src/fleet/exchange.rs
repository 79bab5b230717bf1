//! Publishes this replica's summary in a store, and reads the others'. However large the fleet is, the store
//! receives about two summaries a second, and those of the running replicas add up to about a megabyte.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::timeout};

use super::{rates::SAMPLE_INTERVAL, summary::Summary};
use crate::{
    limiter::Limiter,
    store::{Catalog, Cause, Failure, NamedStore, Store, SummaryStore},
    time::{self, HOUR, Instant, MINUTE, Micros, SECOND},
};

const INTERVAL_PER_REPLICA: Micros = SECOND / 2;
const FLEET_BYTES: usize = 1 << 20;
const SUMMARY_BYTES: std::ops::RangeInclusive<usize> = 4 << 10..=32 << 10;
/// How long a summary is kept, and so how long a replica that has died stays listed.
const LIFETIME: Micros = HOUR;
/// A read of the summaries is cached for this long, however many status pages are open.
const READ_INTERVAL: Duration = Duration::from_millis(1_500);
/// The status page must answer even when the store hangs.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Exchange {
    handle: Arc<dyn Store>,
    catalog: Arc<Catalog>,
    position: usize,
    own_id: u64,
    last_read: Mutex<Read>,
}

#[derive(Default)]
struct Read {
    at: Option<Instant>,
    /// The result of the last successful read.
    summaries: Vec<Summary>,
    failure: Option<Failure>,
}

impl Exchange {
    /// Sets up an exchange in the first store that replicas can share, if there is one.
    pub fn find(limiter: &Limiter, own_id: u64) -> Option<Self> {
        let position = limiter.stores().iter().position(|store| store.summaries().is_some())?;
        let (handle, catalog) =
            (limiter.stores()[position].clone(), limiter.shared.catalog.clone());
        Some(Self { handle, catalog, position, own_id, last_read: Mutex::default() })
    }

    pub fn store(&self) -> &NamedStore {
        &self.catalog.stores[self.position]
    }

    pub fn now(&self) -> Micros {
        self.handle.now()
    }

    pub fn interval(&self) -> Micros {
        (self.store().replicas() * INTERVAL_PER_REPLICA).max(time::micros(SAMPLE_INTERVAL))
    }

    pub fn most_bytes(&self) -> usize {
        let share = FLEET_BYTES / self.store().replicas() as usize;
        share.clamp(*SUMMARY_BYTES.start(), *SUMMARY_BYTES.end())
    }

    pub async fn publish(&self, contents: Vec<u8>) -> Result<(), Failure> {
        self.ask(|store| store.publish(self.own_id, contents, LIFETIME)).await
    }

    pub async fn withdraw(&self) -> Result<(), Failure> {
        self.ask(|store| store.withdraw(self.own_id)).await
    }

    /// Returns the others' summaries. If the last read failed, returns the earlier ones with the failure.
    pub async fn others(&self) -> (Vec<Summary>, Option<Failure>) {
        let mut last = self.last_read.lock().await;
        if last.at.is_none_or(|at| at + READ_INTERVAL <= time::now()) {
            let read = self.ask(|store| store.read_all()).await;
            (last.at, last.failure) = (Some(time::now()), read.as_ref().err().copied());
            if let Ok(all) = read {
                let own_id = self.own_id.to_string();
                let decode = move || {
                    let readable = all.iter().filter_map(|text| serde_json::from_slice(text).ok());
                    readable.filter(|summary: &Summary| summary.replica.id != own_id).collect()
                };
                last.summaries = tokio::task::spawn_blocking(decode).await.unwrap_or_default();
            }
        }
        let now = self.now();
        last.summaries.retain_mut(|summary| {
            let replica = &mut summary.replica;
            let age = now.saturating_sub(replica.written_at);
            (replica.age_seconds, replica.is_silent) = (age / SECOND, age / 4 > replica.interval);
            replica.is_lost = age >= replica.interval.saturating_mul(6).max(MINUTE);
            if replica.is_lost {
                *summary = Summary { replica: replica.clone(), ..Summary::default() };
            }
            age < LIFETIME
        });
        (last.summaries.clone(), last.failure)
    }

    async fn ask<'a, T, F: Future<Output = Result<T, Failure>>>(
        &'a self,
        work: impl FnOnce(&'a dyn SummaryStore) -> F,
    ) -> Result<T, Failure> {
        let store = self.handle.summaries().ok_or(Cause::Unavailable.not_run())?;
        timeout(STORE_TIMEOUT, work(store)).await.unwrap_or(Err(Cause::TimedOut.in_doubt()))
    }
}
