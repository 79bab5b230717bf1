//! The running service: listeners, worker threads, reloads and the drain.

mod chores;
mod connection;
mod listener;
mod policy_files;
mod reload;
mod roster;
mod settings;
mod unvectored;
mod watch;
mod worker;
mod xds;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use metrics::gauge;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{
    chores::Chores,
    connection::Protocol,
    listener::Listener,
    reload::Certificates,
    roster::Roster,
    worker::{Workers, Workplace},
};
pub use self::{
    connection::Lifetime,
    policy_files::PolicyFiles,
    settings::{Compile, PageListener, PolicySource, Settings, compile},
    xds::XdsSettings,
};
use crate::{
    api::{Guard, Readiness},
    limiter::Shared,
    store::Deployment,
    telemetry::{Metrics, Tracer},
    time::Clock,
};

/// Serves until SIGTERM or SIGINT.
pub fn run(mut settings: Settings) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let mut stop = Stop::new()?;
        // Handled, so that it ends nothing even when there are no files to reload.
        let _hangups = signal(SignalKind::hangup())?;
        let server = Server::start(&mut settings).await?;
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
    companions: JoinSet<()>,
    stop_companions: CancellationToken,
}

impl Server {
    async fn start(settings: &mut Settings) -> Result<Self> {
        let shared = share(settings)?;
        let grpc = Listener::bind("--grpc-addr", &settings.grpc_addr).await?;
        let others = bind_others(settings).await?;
        let workplace = prepare(settings, shared.clone()).await?;
        let (workers, chores) =
            tokio::join!(Workers::start(settings.threads, workplace.clone()), async {
                Chores::start(workplace.limiter().await, workplace.readiness.clone()).await
            });
        let workers = Arc::new(workers?);
        workplace.readiness.review(&shared).await;

        let address_of =
            |name| others.iter().find(|(own, ..)| *own == name).map(|(_, one, _)| &one.address);
        let alone = || "memory: budgets are this process's own, and end with it".to_owned();
        tracing::info!(
            grpc = grpc.address,
            http = address_of("http"),
            admin = address_of("admin"),
            metrics = address_of("metrics"),
            store = settings.redis.first().map_or_else(alone, |redis| redis.url.to_string()),
            tls = settings.tls.is_some(),
            rules = shared.rules().policy.rules.len(),
            threads = settings.threads,
            shadow = settings.limiter.shadow,
            "serving"
        );
        for (_, listener, protocol) in others {
            tokio::spawn(listener.accept(protocol, workers.clone()));
        }
        let accepting_grpc = tokio::spawn(grpc.accept(Protocol::Grpc, workers.clone()));
        let stop_companions = CancellationToken::new();
        let companions =
            settings.companions.drain(..).map(|start| start(stop_companions.clone())).collect();
        Ok(Self { workplace, workers, accepting_grpc, chores, companions, stop_companions })
    }

    /// Unready, then `GOAWAY`, then held calls are let go, then the end.
    async fn drain(self, delay: Duration, patience: Duration) {
        self.workplace.readiness.begin_draining(&self.workplace.shared).await;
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
        self.stop_companions.cancel();
        let finishing = async { tokio::join!(self.chores.finish(), self.companions.join_all()) };
        timeout(patience / 4, finishing).await.ok();
        tracing::info!("stopped");
    }
}

/// Loads the policy, or asks for it.
fn share(settings: &mut Settings) -> Result<Arc<Shared>> {
    let mut shared = Shared::new(settings.limiter, Clock::anchored(), Metrics::new()?);
    shared.metrics.with(|| gauge!("penstock_config_last_reload_successful").set(1));
    shared.quirks = settings.quirks.clone();
    if let Some(otlp) = settings.otlp.take() {
        let (tracer, finished) = Tracer::new(otlp.sample_ratio);
        shared.tracer = Some(tracer);
        settings.companions.push(Box::new(|stop| Box::pin(otlp.export(finished, stop))));
    }
    let shared = Arc::new(shared);
    match &settings.policy {
        PolicySource::Files(files) => {
            reload::follow_policy(files.clone(), settings.compile, shared.clone())?
        }
        PolicySource::Xds(xds) => {
            drop(tokio::spawn(xds.clone().follow(settings.compile, shared.clone())))
        }
    }
    Ok(shared)
}

async fn bind_others(settings: &Settings) -> Result<Vec<(&'static str, Listener, Protocol)>> {
    let mut all =
        vec![("http", Listener::bind("--http-addr", &settings.http_addr).await?, Protocol::Http)];
    if let Some(address) = &settings.metrics_addr {
        all.push(("metrics", Listener::bind("--metrics-addr", address).await?, Protocol::Metrics));
    }
    if let Some(address) = &settings.admin_addr {
        let listener = Listener::bind("--admin-addr", address).await?;
        let guard = Guard::new(settings.admin_token_file.clone(), listener.is_on_loopback())?;
        all.push(("admin", listener, Protocol::Admin(guard)));
    }
    for PageListener { setting, address, pages } in &settings.pages {
        all.push((
            setting,
            Listener::bind(setting, address).await?,
            Protocol::Pages(pages.clone()),
        ));
    }
    Ok(all)
}

async fn prepare(settings: &Settings, shared: Arc<Shared>) -> Result<Workplace> {
    let tls =
        settings.tls.clone().map(|tls| Certificates::follow(tls, shared.clone())).transpose()?;
    let mut redis = Vec::new();
    for settings in &settings.redis {
        settings.check_files()?;
        redis.push(Deployment::start(settings.clone(), shared.metrics.store.clone()).await);
    }
    let roster = Roster::new(settings.max_connections);
    let (own, open) = (shared.clone(), roster.clone());
    let scrape = Arc::new(move || {
        own.render_metrics(|| gauge!("penstock_connections").set(open.len() as f64))
    });
    let readiness = Readiness::new(settings.health).await;
    Ok(Workplace {
        shared,
        redis,
        readiness,
        scrape,
        manner: settings.manner.clone(),
        tls,
        lifetime: settings.lifetime,
        roster,
    })
}
