//! Budgets in Redis, decided there by a script, a batch at a time.

mod batch;
mod keys;
mod lane;
mod script;
mod url;

use std::{sync::Arc, time::Duration};

pub use self::url::RedisUrl;
use self::{keys::KeyFormat, lane::Lane};
use super::{Call, Failure, Verdict};
use crate::{
    telemetry::StoreMetrics,
    time::{self, Instant},
};

#[derive(Clone)]
pub struct RedisSettings {
    pub url: RedisUrl,
    pub key_prefix: String,
    pub timeout: Duration,
    /// Stands in for Redis's `TIME`.
    #[cfg(test)]
    pub clock: time::Clock,
}

/// One thread's connection to Redis, and its queue.
#[derive(Clone)]
pub struct RedisStore {
    lane: Lane,
    timeout: Duration,
}

impl RedisStore {
    /// Returns once the first attempt to connect has ended, either way.
    pub async fn start(settings: &RedisSettings, metrics: StoreMetrics) -> Self {
        let keys = KeyFormat::new(&settings.key_prefix);
        Self { lane: Lane::start(settings.clone(), keys, metrics).await, timeout: settings.timeout }
    }

    pub(super) async fn decide(
        &self,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<Verdict, Failure> {
        let expires = time::now() + self.timeout;
        let answer = self.lane.submit(call.clone(), expires)?;
        match tokio::time::timeout_at(deadline.map_or(expires, |at| at.min(expires)), answer).await
        {
            Ok(answer) => answer.unwrap_or(Err(Failure::Unavailable)),
            Err(_) => Err(Failure::TimedOut),
        }
    }
}
