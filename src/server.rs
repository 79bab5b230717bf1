//! The running service: listeners, worker threads, reloads and the drain.

mod chores;
mod connection;
mod listener;
mod policy_files;
mod reload;
mod roster;
mod watch;
mod worker;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use anyhow::Result;
use metrics::gauge;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::JoinHandle,
    time::{sleep, timeout},
};

use self::{
    chores::Chores,
    connection::Protocol,
    listener::Listener,
    reload::Certificates,
    roster::Roster,
    watch::Watch,
    worker::{Workers, Workplace},
};
pub use self::{connection::Lifetime, policy_files::PolicyFiles};
use crate::{
    api::{Guard, Readiness},
    limiter::{self, Shared},
    store::{Deployment, RedisSettings},
    telemetry::Metrics,
    time::Clock,
    tls::ServerTls,
};

pub struct Settings {
    pub policy: PolicyFiles,
    pub grpc_addr: String,
    pub http_addr: String,
    pub metrics_addr: Option<String>,
    pub admin_addr: String,
    pub admin_token_file: Option<std::path::PathBuf>,
    pub tls: Option<ServerTls>,
    pub threads: NonZeroUsize,
    pub max_connections: usize,
    pub lifetime: Lifetime,
    /// How long it serves on, unready, so that load balancers can notice.
    pub drain_delay: Duration,
    /// How long calls then have to finish.
    pub drain_timeout: Duration,
    pub redis: Option<RedisSettings>,
    pub limiter: limiter::Settings,
}

/// Serves until SIGTERM or SIGINT.
pub fn run(settings: Settings) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let mut stop = Stop::new()?;
        let server = Server::start(&settings).await?;
        let delay = if stop.next().await == SignalKind::terminate() {
            settings.drain_delay
        } else {
            Duration::ZERO
        };
        tokio::select! {
            () = server.drain(delay, settings.drain_timeout) => {}
            _ = stop.next() => tracing::warn!("stopping at once"),
        }
        Ok(())
    });
    // A name lookup or a file read may be stuck.
    runtime.shutdown_background();
    ended
}

struct Stop([Signal; 2]);

impl Stop {
    fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) -> SignalKind {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => SignalKind::terminate(),
            _ = interrupt.recv() => SignalKind::interrupt(),
        }
    }
}

struct Server {
    workplace: Workplace,
    workers: Arc<Workers>,
    accepting_grpc: JoinHandle<()>,
    chores: Chores,
}

impl Server {
    async fn start(settings: &Settings) -> Result<Self> {
        let files = settings.policy.clone();
        let watch = Watch::new(move || files.list().unwrap_or_default())?;
        let policy = settings.policy.load()?;
        reload::log_warnings(&policy);
        let rules = policy.rules.len();
        let shared =
            Arc::new(Shared::new(policy, settings.limiter, Clock::anchored(), Metrics::new()?));
        shared.metrics.with(|| gauge!("penstock_config_last_reload_successful").set(1));
        tokio::spawn(reload::follow_policy(watch, settings.policy.clone(), shared.clone()));

        let grpc = Listener::bind("--grpc-addr", &settings.grpc_addr, Protocol::Grpc).await?;
        let http = Listener::bind("--http-addr", &settings.http_addr, Protocol::Http).await?;
        let observer = match &settings.metrics_addr {
            Some(address) => {
                Some(Listener::bind("--metrics-addr", address, Protocol::Metrics).await?)
            }
            None => None,
        };

        let admin = Listener::bind("--admin-addr", &settings.admin_addr, Protocol::Admin).await?;
        let guard = Guard::new(settings.admin_token_file.clone(), admin.is_on_loopback())?;

        let workplace = prepare(settings, shared, guard).await?;
        let (workers, chores) =
            tokio::join!(Workers::start(settings.threads, workplace.clone()), async {
                Chores::start(workplace.limiter().await).await
            });
        let workers = Arc::new(workers?);
        workplace.readiness.set(true).await;
        let alone = || "memory: budgets are this process's own, and end with it".to_owned();
        tracing::info!(
            grpc = grpc.address,
            http = http.address,
            admin = admin.address,
            metrics = observer.as_ref().map(|listener| &listener.address),
            store = settings.redis.as_ref().map_or_else(alone, |redis| redis.url.to_string()),
            tls = settings.tls.is_some(),
            rules,
            threads = settings.threads,
            shadow = settings.limiter.shadow,
            "serving"
        );
        for listener in [http, admin].into_iter().chain(observer) {
            tokio::spawn(listener.accept(workers.clone()));
        }
        let accepting_grpc = tokio::spawn(grpc.accept(workers.clone()));
        Ok(Self { workplace, workers, accepting_grpc, chores })
    }

    /// Unready, then `GOAWAY`, then held calls are let go, then the end.
    async fn drain(self, delay: Duration, patience: Duration) {
        self.workplace.readiness.set(false).await;
        tracing::info!("draining");
        sleep(delay).await;
        self.accepting_grpc.abort();
        if timeout(patience / 2, self.workers.close()).await.is_err() {
            self.workplace.shared.queueing.release();
            if timeout(patience / 4, self.workers.close()).await.is_err() {
                tracing::warn!(
                    connections = self.workplace.roster.len(),
                    "closing what is still open"
                );
            }
        }
        timeout(patience / 4, self.chores.finish()).await.ok();
        tracing::info!("stopped");
    }
}

async fn prepare(settings: &Settings, shared: Arc<Shared>, guard: Guard) -> Result<Workplace> {
    let tls =
        settings.tls.clone().map(|tls| Certificates::follow(tls, shared.clone())).transpose()?;
    let mut redis = None;
    if let Some(settings) = &settings.redis {
        settings.check_files()?;
        redis = Some(Deployment::start(settings.clone(), shared.metrics.store.clone()).await);
    }
    let roster = Roster::new(settings.max_connections);
    let (own, open) = (shared.clone(), roster.clone());
    let scrape = Arc::new(move || {
        own.render_metrics(|| gauge!("penstock_connections").set(open.len() as f64))
    });
    let readiness = Readiness::default();
    Ok(Workplace {
        shared,
        redis,
        readiness,
        scrape,
        guard,
        tls,
        lifetime: settings.lifetime,
        roster,
    })
}
