//! The running service: listeners, worker threads and housekeeping.

mod connection;
mod listener;
mod policy_files;
mod worker;

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use metrics::{counter, gauge};
use tokio::signal::unix::{SignalKind, signal};
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::policy_files::load_policy;
use self::{
    connection::Protocol,
    listener::Listener,
    worker::{Workers, Workplace},
};
use crate::{
    api::{GrpcApi, Scrape},
    limiter::{self, Shared},
    store::{MemoryStore, RedisSettings},
    telemetry::Metrics,
    time::Clock,
};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Settings {
    pub config: PathBuf,
    pub grpc_addr: String,
    pub http_addr: String,
    pub metrics_addr: Option<String>,
    pub threads: NonZeroUsize,
    pub redis: Option<RedisSettings>,
    pub max_keys: NonZeroUsize,
    pub limiter: limiter::Settings,
}

/// Serves until SIGTERM or SIGINT.
#[tokio::main(flavor = "current_thread")]
pub async fn run(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let policy = load_policy(&settings.config)?;
    for warning in &policy.warnings {
        tracing::warn!(at = %warning.origin, "{}", warning.cause);
    }
    let rules = policy.rules.len();

    let grpc = Listener::bind("--grpc-addr", &settings.grpc_addr, Protocol::Grpc).await?;
    let http = Listener::bind("--http-addr", &settings.http_addr, Protocol::Http).await?;
    let observer = match &settings.metrics_addr {
        Some(address) => Some(Listener::bind("--metrics-addr", address, Protocol::Metrics).await?),
        None => None,
    };

    let clock = Clock::anchored();
    let memory = Arc::new(MemoryStore::new(settings.max_keys.get(), clock.clone()));
    let shared = Arc::new(Shared::new(policy, settings.limiter, clock, Metrics::new()?));
    let health = HealthReporter::new();
    for service in GrpcApi::SERVICES {
        health.set_service_status(service, ServingStatus::Serving).await;
    }
    let store = match &settings.redis {
        Some(redis) => format!("Redis at {}", redis.url),
        None => "memory: budgets are this process's own, and end with it".to_owned(),
    };
    let workplace = Workplace {
        scrape: scrape(shared.clone(), memory.clone()),
        shared: shared.clone(),
        memory: memory.clone(),
        redis: settings.redis,
        health,
    };
    let workers = Arc::new(Workers::start(settings.threads, workplace).await?);

    tracing::info!(
        grpc = grpc.address,
        http = http.address,
        metrics = observer.as_ref().map(|listener| &listener.address),
        store,
        rules,
        threads = settings.threads,
        shadow = settings.limiter.shadow,
        "serving"
    );
    for listener in [grpc, http].into_iter().chain(observer) {
        tokio::spawn(listener.accept(workers.clone()));
    }
    tokio::spawn(keep_house(shared, memory));
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

fn scrape(shared: Arc<Shared>, memory: Arc<MemoryStore>) -> Scrape {
    Arc::new(move || {
        let rules = shared.rules();
        shared.metrics.render(|| {
            rules.stats.record(&rules.policy);
            gauge!("penstock_memory_keys").set(memory.keys() as f64);
            counter!("penstock_memory_evictions_total").absolute(memory.evicted());
        })
    })
}

async fn keep_house(shared: Arc<Shared>, memory: Arc<MemoryStore>) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        let (shared, memory) = (shared.clone(), memory.clone());
        let chores = move || {
            shared.metrics.upkeep();
            memory.sweep();
        };
        tokio::task::spawn_blocking(chores).await.ok();
    }
}
