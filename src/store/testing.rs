//! Both stores on one clock that the test moves.

#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
#[path = "../../tests/support"]
mod support {
    pub mod process;
    pub mod redis;
}

use std::{sync::Arc, time::Duration};

pub use self::support::redis::Redis;
use super::{Backend, MemoryBounds, MemoryStore, RedisSettings, Store, redis::Deployment};
use crate::{
    telemetry::{Metrics, StoreMetrics},
    time::Clock,
    tls::ClientTls,
};

pub struct Twins {
    pub clock: Clock,
    pub memory: Arc<MemoryStore>,
    pub redis: Arc<dyn Store>,
    pub server: Redis,
}

pub const BOUNDS: MemoryBounds = MemoryBounds { budgets: 1_000_000, reservations: 1_280 };

/// On the test's clock, and with a timeout that no test meets.
pub fn redis_backend(server: &Redis, clock: &Clock, metrics: StoreMetrics) -> Arc<dyn Backend> {
    let settings = RedisSettings {
        url: server.url().parse().unwrap(),
        password_file: None,
        tls: ClientTls::default(),
        key_prefix: "test".into(),
        timeout: Duration::from_secs(60),
        max_reservations: BOUNDS.reservations,
        clock: Some(clock.clone()),
    };
    Deployment::new(settings, metrics).unwrap()
}

impl Twins {
    pub async fn start() -> Self {
        let (clock, server) = (Clock::manual(), Redis::start());
        let metrics = Metrics::new().unwrap().of_store("test", false);
        let redis = redis_backend(&server, &clock, metrics).connect().await;
        Self { memory: MemoryStore::new(BOUNDS, clock.clone()), redis, clock, server }
    }

    /// The second in which a key expires.
    pub fn expiry(&self, key: &str) -> u64 {
        let left: u64 = self.server.run(&format!("TTL {key}"));
        left + self.server.run::<(u64, u64)>("TIME").0
    }
}
