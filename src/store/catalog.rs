//! The server's stores, by name.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;

use super::{
    Backend,
    call::place::StoreId,
    memory::{MemoryBounds, MemoryStore},
    postgres::{PostgresSettings, PostgresStore},
    redis::{Deployment, RedisSettings},
};
use crate::{
    policy::DEFAULT_STORE,
    telemetry::{Metrics, StoreMetrics},
    time::{self, Clock},
};

const MAX_STORES: usize = 64;

#[derive(Clone)]
pub struct StoreSettings {
    pub name: String,
    pub location: Location,
}

#[derive(Clone)]
pub enum Location {
    Memory,
    Redis(Box<RedisSettings>),
    Postgres(Box<PostgresSettings>),
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Memory => f.write_str("memory: budgets are this process's own, and end with it"),
            Self::Redis(settings) => settings.url.fmt(f),
            Self::Postgres(settings) => settings.url.fmt(f),
        }
    }
}

pub struct NamedStore {
    pub name: String,
    pub backend: Arc<dyn Backend>,
    pub metrics: StoreMetrics,
    /// Whether the backend has a ledger.
    pub has_ledger: bool,
    replicas: AtomicU64,
    /// In microseconds. 0 unless the latest heartbeat was answered.
    round_trip: AtomicU64,
}

impl NamedStore {
    pub fn new(name: &str, backend: Arc<dyn Backend>, metrics: StoreMetrics) -> Self {
        let has_ledger = backend.ledger().is_some();
        Self {
            name: name.to_owned(),
            backend,
            metrics,
            has_ledger,
            replicas: AtomicU64::new(1),
            round_trip: AtomicU64::new(0),
        }
    }

    /// How many replicas were last known to share this store.
    pub fn replicas(&self) -> u64 {
        self.replicas.load(Relaxed)
    }

    /// How long the store takes to answer. `None` if it has not answered its latest heartbeat.
    pub fn round_trip(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.round_trip.load(Relaxed))).filter(|span| !span.is_zero())
    }

    pub fn set_round_trip(&self, span: Option<Duration>) {
        self.round_trip.store(span.map_or(0, |span| time::micros(span).max(1)), Relaxed);
    }

    pub fn set_replicas(&self, count: u64) {
        self.replicas.store(count.max(1), Relaxed);
    }
}

pub struct Catalog {
    /// Indexed by [`StoreId`], so the default store comes first.
    pub stores: Vec<NamedStore>,
    /// Holds the budgets of every `memory` store, and those of [`StoreId::LOCAL`].
    pub memory: Arc<MemoryStore>,
    /// Set for the offline tools, where every store name means the default store.
    takes_any_name: bool,
}

impl Catalog {
    /// Creates the stores without connecting to them. The first of `settings` is the default.
    pub fn open(
        settings: &[StoreSettings],
        memory: Arc<MemoryStore>,
        metrics: &Metrics,
    ) -> Result<Self> {
        ensure!(settings.len() <= MAX_STORES, "a server has at most {MAX_STORES} stores");
        let open = |StoreSettings { name, location }: &StoreSettings| {
            let metrics = metrics.of_store(name, settings.len() > 1);
            let backend: Arc<dyn Backend> = match location {
                Location::Memory => memory.clone(),
                Location::Redis(redis) => Deployment::new((**redis).clone(), metrics.clone())
                    .with_context(|| format!("the store {name:?}"))?,
                Location::Postgres(postgres) => {
                    PostgresStore::new((**postgres).clone(), metrics.clone())
                        .with_context(|| format!("the store {name:?}"))?
                }
            };
            Ok(NamedStore::new(name, backend, metrics))
        };
        Ok(Self::of(settings.iter().map(open).collect::<Result<_>>()?, memory))
    }

    pub fn of(stores: Vec<NamedStore>, memory: Arc<MemoryStore>) -> Self {
        Self { stores, memory, takes_any_name: false }
    }

    /// Makes a catalog in which every store name refers to one unbounded memory store.
    pub fn offline(clock: Clock, metrics: &Metrics) -> Self {
        let memory = MemoryStore::new(MemoryBounds::NONE, clock);
        let metrics = metrics.of_store(DEFAULT_STORE, false);
        let default = NamedStore::new(DEFAULT_STORE, memory.clone(), metrics);
        Self { stores: vec![default], memory, takes_any_name: true }
    }

    pub async fn start(&self) {
        join_all(self.stores.iter().map(|store| store.backend.clone().start())).await;
    }

    pub fn id_of(&self, name: &str) -> Option<StoreId> {
        let position = self.stores.iter().position(|store| store.name == name);
        position.map(StoreId::at).or(self.takes_any_name.then_some(StoreId::DEFAULT))
    }

    /// For [`StoreId::LOCAL`] this returns the default store, under which local decisions are counted.
    pub fn get(&self, id: StoreId) -> &NamedStore {
        self.stores.get(id.position()).unwrap_or(&self.stores[0])
    }

    /// Whether this is for the offline tools, whose memory stands in for every kind of store.
    pub fn is_offline(&self) -> bool {
        self.takes_any_name
    }

    pub fn any_is_misconfigured(&self) -> bool {
        self.stores.iter().any(|store| store.backend.is_misconfigured())
    }

    pub fn all_are_up(&self) -> bool {
        self.stores.iter().all(|store| store.metrics.is_up())
    }
}
