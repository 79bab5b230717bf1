//! What this process knows about the database: whether it works, and its current time.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{errors, settings::PostgresSettings};
use crate::{
    store::batcher::Breaker,
    telemetry::{Condition, LogCap, StoreMetrics},
    time::{Clock, Micros},
};

pub struct Database {
    pub settings: PostgresSettings,
    pub metrics: StoreMetrics,
    pub breaker: Arc<Breaker>,
    /// Asks for the connection for decisions to be opened again. A primary that has lost its standby to a
    /// promotion hangs in each commit, but a connection that only waits for locked rows would never notice.
    pub reconnect: Notify,
    /// Held while the breaker is open, for the metrics and the status page.
    outage: Mutex<Option<Condition>>,
    has_worked: AtomicBool,
    has_refused: AtomicBool,
    /// Which host of the connection string the connection for decisions has reached.
    host: AtomicUsize,
    /// How many times the connection for decisions has been established.
    connections: AtomicU64,
    log_cap: LogCap,

    own_clock: Clock,
    /// How far the database's clock is ahead of `own_clock`.
    clock_offset: AtomicI64,
}

impl Database {
    pub fn new(settings: PostgresSettings, metrics: StoreMetrics) -> Self {
        Self {
            own_clock: settings.clock.clone().unwrap_or_else(Clock::anchored),
            outage: Mutex::default(),
            has_worked: AtomicBool::default(),
            has_refused: AtomicBool::default(),
            host: AtomicUsize::default(),
            connections: AtomicU64::default(),
            reconnect: Notify::new(),
            log_cap: LogCap::default(),
            breaker: Arc::default(),
            clock_offset: AtomicI64::default(),
            settings,
            metrics,
        }
    }

    pub fn now(&self) -> Micros {
        self.own_clock.now().saturating_add_signed(self.clock_offset.load(Relaxed))
    }

    /// Notes an answer that carries the database's time, and returns the time to use for decisions.
    pub fn answered_at(&self, database_time: Micros) -> Micros {
        self.breaker.note_answer();
        if self.settings.clock.is_some() {
            return self.own_clock.now();
        }
        self.clock_offset.store(database_time as i64 - self.own_clock.now() as i64, Relaxed);
        database_time
    }

    pub fn is_up(&self) -> bool {
        !self.breaker.is_open()
    }

    pub fn is_misconfigured(&self) -> bool {
        self.has_refused.load(Relaxed) && !self.has_worked.load(Relaxed)
    }

    pub fn host(&self) -> usize {
        self.host.load(Relaxed)
    }

    pub fn set_host(&self, host: usize) {
        self.host.store(host, Relaxed);
    }

    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    pub fn note_connected(&self) {
        self.has_worked.store(true, Relaxed);
        self.connections.fetch_add(1, Relaxed);
        if self.outage.lock().take().is_some() {
            tracing::info!(store = self.metrics.name, postgres = %self.settings.url, "PostgreSQL is back");
        }
    }

    /// Logs an error that fails some work and leaves the breaker closed.
    pub fn warn(&self, error: &anyhow::Error) {
        if let Some(suppressed) = self.log_cap.admit(1, self.now()) {
            let (store, postgres) = (self.metrics.name, &self.settings.url);
            let error = errors::describe(error);
            tracing::warn!(store, %postgres, error, suppressed, "PostgreSQL has failed a statement");
        }
    }

    /// Logs each new cause once.
    pub fn note_outage(&self, error: &anyhow::Error) {
        let (cause, remedy) = (errors::describe(error), errors::remedy(error));
        self.has_refused.fetch_or(remedy.is_some(), Relaxed);
        let mut outage = self.outage.lock();
        if outage.as_ref().is_none_or(|known| known.cause != cause) {
            tracing::warn!(store = self.metrics.name, postgres = %self.settings.url, error = cause, remedy, "PostgreSQL is unavailable");
            *outage = Some(self.metrics.outage(cause, remedy));
        }
    }
}
