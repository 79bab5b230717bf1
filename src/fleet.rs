//! How all the replicas that share a store are doing, for the status page and `penstock top`.
//! No decision depends on it.

mod exchange;
mod overview;
mod rates;
mod summary;

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use self::{
    exchange::Exchange,
    rates::{History, SAMPLE_INTERVAL},
};
pub use self::{
    overview::Overview,
    rates::{Rates, RuleRates},
    summary::{Replica, Summary},
};
use crate::{
    access::Domains,
    background::Maintenance,
    limiter::{Limiter, Shared},
    telemetry::{TopCaller, TopReport},
    time,
};

/// How many watched budgets are read again for a status page. The fleet publishes about two summaries a second,
/// so the second figure bounds what the stores are asked while nobody is looking.
pub const READS_FOR_A_REPORT: usize = 256;
const READS_FOR_A_SUMMARY: usize = 32;
const RELOAD_FAILED: &str = "its last reload failed";

pub struct Fleet {
    shared: Arc<Shared>,
    id: u64,
    name: String,
    is_ready: Box<dyn Fn() -> bool + Send + Sync>,
    history: Mutex<History>,
    /// Empty if every store is in memory.
    exchange: OnceLock<Exchange>,
    /// When this replica last published its summary, or 0 if the store has none.
    published_at: AtomicU64,
}

/// What one replica knows about all the replicas.
#[derive(Serialize, Deserialize)]
pub struct FleetReport {
    /// The reporting replica's own summary comes first.
    pub summaries: Vec<Summary>,
    /// How many replicas have heartbeats in the store, with a summary or without.
    pub sharing: u64,
    /// Why the others' summaries could not be read just now.
    pub error: Option<String>,
}

impl Fleet {
    pub fn new(
        shared: Arc<Shared>,
        grpc_address: &str,
        is_ready: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        let port = grpc_address.rsplit(':').next().unwrap_or_default();
        Arc::new(Self {
            shared,
            id: fastrand::u64(..),
            name: format!("{}:{port}", rustix::system::uname().nodename().to_string_lossy()),
            is_ready: Box::new(is_ready),
            history: Mutex::new(History::new()),
            exchange: OnceLock::new(),
            published_at: AtomicU64::default(),
        })
    }

    /// Starts sampling and publishing. `limiter` must serve no calls, or they would queue behind summaries.
    pub fn start_maintenance(
        self: &Arc<Self>,
        limiter: &Arc<Limiter>,
        publishes: bool,
        maintenance: &mut Maintenance,
    ) {
        if let Some(exchange) = Exchange::find(limiter, self.id) {
            self.exchange.get_or_init(|| exchange);
        }
        let state = Arc::new((self.clone(), limiter.clone()));
        maintenance.every(SAMPLE_INTERVAL, &state, move |state| async move {
            let (fleet, limiter) = &*state;
            let own = fleet.clone();
            spawn_blocking(move || own.history.lock().sample(&own.shared.rules())).await.ok();
            if publishes {
                fleet.publish_if_due(limiter).await;
            }
        });
    }

    /// Failures are ignored here, since they show in the store's own health.
    async fn publish_if_due(self: &Arc<Self>, limiter: &Limiter) {
        let Some(exchange) = self.exchange.get() else { return };
        if exchange.store().replicas() <= 1 {
            // A lone replica has no reader. The next one to start would take its old summary for a dead replica's.
            return self.leave().await;
        }
        let (now, slack) = (self.shared.clock.now(), time::micros(SAMPLE_INTERVAL) / 2);
        let is_early = now + slack < self.published_at.load(Relaxed) + exchange.interval();
        // A full store needs its room for budgets.
        if is_early || exchange.store().metrics.why_full().is_some() {
            return;
        }
        self.published_at.store(now, Relaxed);
        limiter.refresh_watchlist(READS_FOR_A_SUMMARY).await;
        let (fleet, most_bytes) = (self.clone(), exchange.most_bytes());
        if let Ok(contents) = spawn_blocking(move || fleet.summary().encode(most_bytes)).await {
            exchange.publish(contents).await.ok();
        }
    }

    /// Withdraws this replica's summary, so that it is not listed as silent after it stops.
    pub async fn leave(&self) {
        if let Some(exchange) = self.exchange.get().filter(|_| self.published_at.load(Relaxed) > 0)
            && exchange.withdraw().await.is_ok()
        {
            self.published_at.store(0, Relaxed);
        }
    }

    /// Reports on the replicas, and on their rules and callers in `domains`.
    pub async fn report(self: &Arc<Self>, limiter: &Limiter, domains: &Domains) -> FleetReport {
        limiter.refresh_watchlist(READS_FOR_A_REPORT).await;
        let mut report = self.whole_report().await;
        for Summary { replica, rules, callers, adaptive, reload_errors } in &mut report.summaries {
            let errors = std::mem::take(reload_errors);
            let causes = Vec::from_iter(errors.iter().filter_map(|error| error.text_for(domains)));
            let failed = replica.troubles.iter_mut().find(|trouble| *trouble == RELOAD_FAILED);
            if let Some(trouble) = failed.filter(|_| !causes.is_empty()) {
                *trouble += &format!(": {}", causes.join("; "));
            }
            rules.retain(|rule| domains.has(&*rule.name.domain));
            callers.keep_domains(|domain| domains.has(domain));
            adaptive.retain(|limit| domains.has(&limit.domain));
        }
        report
    }

    /// Returns the callers whom any replica has denied in the last few minutes, in all domains.
    pub async fn denied_callers(self: &Arc<Self>) -> Vec<TopCaller> {
        let summaries = self.whole_report().await.summaries.into_iter();
        let lists =
            summaries.map(|own| TopReport { denied: own.callers.denied, ..TopReport::default() });
        TopReport::merge(lists).denied
    }

    async fn whole_report(self: &Arc<Self>) -> FleetReport {
        let fleet = self.clone();
        let mut summaries = Vec::from_iter(spawn_blocking(move || fleet.summary()).await);
        let Some(exchange) = self.exchange.get() else {
            return FleetReport { summaries, sharing: 1, error: None };
        };
        let (others, failure) = exchange.others().await;
        summaries.extend(others);
        let error = failure.map(|failure| failure.to_string());
        FleetReport { summaries, sharing: exchange.store().replicas(), error }
    }

    /// Returns this replica's summary, with no list truncated.
    fn summary(&self) -> Summary {
        let (shared, exchange) = (&self.shared, self.exchange.get());
        let (rules, callers) = (shared.rules(), shared.top_report());
        let history = self.history.lock();
        let replica = Replica {
            id: self.id.to_string(),
            name: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            policy_hash: rules.loaded_at.map(|_| rules.policy.hash.clone()),
            troubles: self.troubles(),
            shadow: shared.settings.shadow,
            tracks_callers: shared.settings.top_size > 0,
            rate: history.total_rate,
            omits_rules: history.is_trimmed,
            written_at: exchange.map_or_else(|| shared.clock.now(), Exchange::now),
            interval: exchange.map_or(0, Exchange::interval),
            ..Replica::default()
        };
        Summary {
            replica,
            rules: history.rules.clone(),
            callers,
            adaptive: shared.adaptive_limits.current(),
            reload_errors: summary::shortened(&shared.reload_errors.lock()),
        }
    }

    fn troubles(&self) -> Vec<String> {
        let shared = &self.shared;
        let of_process = [
            (!(self.is_ready)(), "not ready"),
            (shared.rules().loaded_at.is_none(), "no policy yet"),
            (!shared.reload_errors.lock().is_empty(), RELOAD_FAILED),
            (shared.callers_error.lock().is_some(), "its callers file is refused"),
        ];
        let of_process =
            of_process.into_iter().filter(|(is_so, _)| *is_so).map(|(_, words)| words.to_owned());
        let of_stores = shared.catalog.stores.iter().filter_map(|store| {
            let state = store
                .metrics
                .why_down()
                .map(|_| "down")
                .or(store.metrics.why_full().map(|_| "full"))?;
            Some(format!("the store {} is {state}", store.name))
        });
        of_process.chain(of_stores).collect()
    }
}
