//! Test fixtures: a memory store and a remote store that share one manual clock.

pub mod scripted;

#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
#[path = "../../tests/support"]
mod support {
    pub mod postgres;
    pub mod process;
    pub mod redis;
}

use std::{sync::Arc, time::Duration};

pub use self::support::{postgres::Postgres, redis::Redis};
use super::{
    Backend, MemoryBounds, MemoryStore, PostgresSettings, RedisSettings, Store,
    postgres::PostgresStore,
    redis::{Deployment, KeyFormat},
};
use crate::{
    telemetry::{Metrics, StoreMetrics},
    time::{Clock, DAY},
    tls::ClientTls,
};

pub struct StorePair<Server = Redis> {
    pub clock: Clock,
    pub memory: Arc<MemoryStore>,
    pub remote: Arc<dyn Store>,
    pub server: Server,
}

pub const BOUNDS: MemoryBounds = MemoryBounds { budgets: 1_000_000, reservations: 1_280 };

/// Makes a Redis backend on the test's clock, with a timeout that no test reaches.
pub fn redis_backend(server: &Redis, clock: &Clock, metrics: StoreMetrics) -> Arc<dyn Backend> {
    let settings = RedisSettings {
        url: server.url().parse().unwrap(),
        password_file: None,
        tls: ClientTls::default(),
        key_prefix: "test".into(),
        is_shadow: false,
        timeout: Duration::from_secs(60),
        clock: Some(clock.clone()),
    };
    Deployment::new(settings, metrics).unwrap()
}

/// Returns the key of the hash in which release 0.2 kept a partition's reservations.
pub fn hash_of_partition(partition: usize) -> String {
    KeyFormat::new("test").routing_key(partition)
}

pub fn postgres_backend(
    server: &Postgres,
    clock: &Clock,
    metrics: StoreMetrics,
) -> Arc<PostgresStore> {
    let settings = PostgresSettings {
        url: super::ConnectionString::read(&server.url(), ClientTls::default(), &|_| None).unwrap(),
        password_file: None,
        key_prefix: "a \"test\"".into(),
        is_shadow: false,
        timeout: Duration::from_secs(60),
        usage_retention: 400 * DAY,
        charge_retention: 45 * DAY,
        clock: Some(clock.clone()),
    };
    PostgresStore::new(settings, metrics).unwrap()
}

impl StorePair<Postgres> {
    pub async fn on_postgres() -> Self {
        let (clock, server) = (Clock::manual(), Postgres::start());
        server.set("fsync", "off");
        let metrics = Metrics::new().unwrap().of_store("test", false);
        let remote = postgres_backend(&server, &clock, metrics).connect().await;
        Self { memory: MemoryStore::new(BOUNDS, clock.clone()), remote, clock, server }
    }
}

impl StorePair {
    pub async fn start() -> Self {
        let (clock, server) = (Clock::manual(), Redis::start());
        let metrics = Metrics::new().unwrap().of_store("test", false);
        let remote = redis_backend(&server, &clock, metrics).connect().await;
        Self { memory: MemoryStore::new(BOUNDS, clock.clone()), remote, clock, server }
    }

    /// Returns when a key expires, in seconds since the epoch.
    pub fn expiry(&self, key: &str) -> u64 {
        let left: u64 = self.server.run(&format!("TTL {key}"));
        left + self.server.run::<(u64, u64)>("TIME").0
    }
}
