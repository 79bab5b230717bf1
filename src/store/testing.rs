//! Both stores on one clock that the test moves.

#[allow(dead_code, reason = "shared with the end-to-end tests, which use the rest")]
#[path = "../../tests/support"]
mod support {
    pub mod process;
    pub mod redis;
}

use std::{sync::Arc, time::Duration};

pub use self::support::redis::Redis;
use super::{Deployment, MemoryStore, RedisSettings, RedisStore, Store};
use crate::{telemetry::Metrics, time::Clock, tls::ClientTls};

pub struct Twins {
    pub clock: Clock,
    pub memory: Arc<MemoryStore>,
    pub redis: Store,
    pub server: Redis,
}

impl Twins {
    pub async fn start() -> Self {
        let (clock, server) = (Clock::manual(), Redis::start());
        let settings = RedisSettings {
            url: server.url().parse().unwrap(),
            password_file: None,
            tls: ClientTls::default(),
            key_prefix: "test".into(),
            timeout: Duration::from_secs(60),
            max_reservations: 1_280,
            clock: clock.clone(),
        };
        let deployment = Deployment::start(settings, Metrics::new().unwrap().store).await;
        let redis = Store::Redis(RedisStore::start(&[deployment]).await);
        Self {
            memory: Arc::new(MemoryStore::new(1_000_000, 1_280, clock.clone())),
            redis,
            clock,
            server,
        }
    }

    /// The second in which a key expires.
    pub fn expiry(&self, key: &str) -> u64 {
        let left: u64 = self.server.run(&format!("TTL {key}"));
        left + self.server.run::<(u64, u64)>("TIME").0
    }

    pub fn stores(&self) -> [Store; 2] {
        [Store::Memory(self.memory.clone()), self.redis.clone()]
    }
}
