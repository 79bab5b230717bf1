//! The running service: listeners, worker threads, reloads and the drain.

mod allocator;
mod callers;
mod certificates;
mod compile;
pub mod connection;
mod connection_table;
mod listener;
mod policy_files;
mod reload;
mod scaling;
mod settings;
mod socket;
mod unvectored;
mod watch;
mod worker;
mod write_deadline;
mod xds;

use std::{io, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use metrics::gauge;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{
    certificates::Certificates,
    compile::compile,
    connection::Protocol,
    connection_table::ConnectionTable,
    listener::Listener,
    scaling::Scaling,
    worker::{WorkerContext, Workers},
};
pub use self::{
    compile::Compile,
    connection::Lifetime,
    policy_files::{PolicyFiles, read_source},
    settings::{BackgroundTask, PageListener, PolicySource, Settings, TlsListeners},
    xds::XdsSettings,
};
use crate::{
    access::Access,
    api::{AdminAuth, Readiness},
    background::Maintenance,
    features::notify,
    fleet::Fleet,
    limiter::{Limiter, Shared},
    store::{Catalog, MemoryStore},
    telemetry::{Metrics, Top, Tracer},
    time::{self, Clock},
};

const READINESS_INTERVAL: Duration = Duration::from_millis(250);

/// Serves until SIGTERM or SIGINT.
pub fn run(mut settings: Settings) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let mut stop = StopSignals::new()?;
        // Always handle SIGHUP, so that it does not end the process when there are no files to reload.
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
    // Do not wait for blocking tasks, since a name lookup or a file read may be stuck.
    runtime.shutdown_background();
    ended
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) -> SignalKind {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate(),
            _ = self.interrupt.recv() => SignalKind::interrupt(),
        }
    }
}

struct Server {
    context: WorkerContext,
    workers: Arc<Workers>,
    accepting_grpc: JoinHandle<()>,
    /// The limiter that runs the maintenance tasks for all threads.
    limiter: Arc<Limiter>,
    maintenance: Maintenance,
    background_tasks: JoinSet<()>,
    stop_background_tasks: CancellationToken,
}

impl Server {
    async fn start(settings: &mut Settings) -> Result<Self> {
        let shared = build_shared(settings)?;
        let grpc = Listener::bind("--grpc-addr", &settings.grpc_addr).await?;
        let access = match settings.callers_file.clone() {
            Some(file) => callers::follow(file, settings.checks_clients(), shared.clone())?,
            None => Access::Everyone,
        };
        let http_listeners = bind_http_listeners(settings, &access).await?;
        let context = build_context(settings, shared.clone(), &grpc.address).await?;
        let (workers, (limiter, maintenance)) = tokio::join!(
            Workers::start(context.clone()),
            start_maintenance(&context, settings.publishes_summaries)
        );
        let workers = Arc::new(workers?);
        context.readiness.update(&shared).await;

        let address_of = |name| {
            http_listeners.iter().find(|http| http.name == name).map(|http| &http.listener.address)
        };
        for store in &settings.stores[1..] {
            tracing::info!(name = store.name, store = store.location.to_string(), "named store");
        }
        tracing::info!(
            grpc = grpc.address,
            http = address_of("http"),
            admin = address_of("admin"),
            metrics = address_of("metrics"),
            store = settings.stores[0].location.to_string(),
            tls = settings.tls.is_some(),
            rules = shared.rules().policy.rules.len(),
            threads = settings.threads.end(),
            shadow = settings.limiter.shadow,
            "serving"
        );
        for HttpListener { listener, protocol, uses_tls, .. } in http_listeners {
            tokio::spawn(listener.accept(protocol, uses_tls, workers.clone()));
        }
        let accepting_grpc =
            tokio::spawn(grpc.accept(Protocol::Grpc(access), true, workers.clone()));
        tokio::spawn(allocator::release_own_pages());
        tokio::spawn(allocator::purge());
        let stop_background_tasks = CancellationToken::new();
        let background_tasks = settings
            .background_tasks
            .drain(..)
            .map(|start| start(stop_background_tasks.clone()))
            .collect();
        Ok(Self {
            context,
            workers,
            accepting_grpc,
            limiter,
            maintenance,
            background_tasks,
            stop_background_tasks,
        })
    }

    /// Shuts down in order: reports unready, sends `GOAWAY`, releases held calls, and sends pending writes.
    async fn drain(self, delay: Duration, drain_timeout: Duration) {
        self.context.readiness.begin_draining(&self.context.shared).await;
        tracing::info!("draining");
        sleep(delay).await;
        self.accepting_grpc.abort();
        if timeout(drain_timeout / 2, self.workers.close()).await.is_err() {
            self.context.shared.queueing.release();
            if timeout(drain_timeout / 4, self.workers.close()).await.is_err() {
                tracing::warn!(
                    connections = self.context.connections.len(),
                    "closing what is still open"
                );
            }
        }
        self.stop_background_tasks.cancel();
        drop(self.maintenance);
        let finishing = async {
            tokio::join!(
                self.limiter.close(),
                self.context.fleet.leave(),
                self.background_tasks.join_all()
            )
        };
        timeout(drain_timeout / 4, finishing).await.ok();
        tracing::info!("stopped");
    }
}

/// Builds the state that all workers share, and starts following the policy's files or xDS.
fn build_shared(settings: &mut Settings) -> Result<Arc<Shared>> {
    let (clock, metrics) = (Clock::anchored(), Metrics::new()?);
    let memory = MemoryStore::new(settings.limiter.memory, clock.clone());
    let catalog = Catalog::open(&settings.stores, memory, &metrics)?;
    let mut shared = Shared::new(settings.limiter, catalog, clock, metrics);
    shared.metrics.with(|| gauge!("penstock_config_last_reload_successful").set(1));
    shared.quirks = settings.quirks.clone();
    if let Some(otlp) = settings.otlp.take() {
        let (tracer, finished) = Tracer::new(otlp.sample_ratio);
        shared.tracer = Some(tracer);
        settings.background_tasks.push(Box::new(|stop| Box::pin(otlp.export(finished, stop))));
    }
    let shared = Arc::new(shared);
    if let Some(notify) = settings.notify.take() {
        let shared = shared.clone();
        settings
            .background_tasks
            .push(Box::new(|stop| Box::pin(notify::server::run(notify, shared, stop))));
    }
    match &settings.policy {
        PolicySource::Files(files) => {
            reload::follow_policy(files.clone(), settings.compile, shared.clone())?
        }
        PolicySource::Xds(xds) => drop(tokio::spawn(
            xds.clone().follow(settings.compile.unwrap_or(compile), shared.clone()),
        )),
    }
    Ok(shared)
}

async fn start_maintenance(
    context: &WorkerContext,
    publishes_summaries: bool,
) -> (Arc<Limiter>, Maintenance) {
    let (shared, mut maintenance) = (&context.shared, Maintenance::start());
    let limiter = Limiter::connect(shared.clone()).await;
    limiter.start_maintenance(&mut maintenance).await;
    context.fleet.start_maintenance(&limiter, publishes_summaries, &mut maintenance);
    maintenance.every(READINESS_INTERVAL, &Arc::new(context.clone()), |context| async move {
        context.readiness.update(&context.shared).await;
    });
    maintenance.every(Top::ROTATION, shared, |shared| async move { shared.rotate_top() });
    maintenance.every_second(shared, |shared| shared.metrics.maintenance());
    (limiter, maintenance)
}

struct HttpListener {
    /// What the startup log calls it.
    name: &'static str,
    listener: Listener,
    protocol: Protocol,
    uses_tls: bool,
}

async fn bind_http_listeners(settings: &Settings, access: &Access) -> Result<Vec<HttpListener>> {
    let (TlsListeners { http, metrics, admin }, mut all) = (settings.tls_listeners, Vec::new());
    ensure!(
        settings.tls.is_some() || !(http || metrics || admin),
        "--http-tls, --metrics-tls and --admin-tls need --tls-cert-file and --tls-key-file"
    );
    if !settings.http_addr.is_empty() {
        let listener = Listener::bind("--http-addr", &settings.http_addr).await?;
        let access = match access {
            // Otherwise this listener would be a way round the certificates that the others ask for.
            Access::Everyone if settings.checks_clients() && !http => Access::Nobody,
            access => access.clone(),
        };
        let protocol = Protocol::Http { on_loopback: listener.is_on_loopback(), access };
        all.push(HttpListener { name: "http", listener, protocol, uses_tls: http });
    }
    if let Some(address) = &settings.metrics_addr {
        let listener = Listener::bind("--metrics-addr", address).await?;
        all.push(HttpListener {
            name: "metrics",
            listener,
            protocol: Protocol::Metrics,
            uses_tls: metrics,
        });
    }
    if let Some(address) = &settings.admin_addr {
        let listener = Listener::bind("--admin-addr", address).await?;
        let auth = AdminAuth::new(
            settings.admin_token_file.clone(),
            settings.admin_users_file.clone(),
            listener.is_on_loopback(),
        )?;
        all.push(HttpListener {
            name: "admin",
            listener,
            protocol: Protocol::Admin(auth),
            uses_tls: admin,
        });
    }
    for PageListener { setting, address, pages } in &settings.pages {
        let listener = Listener::bind(setting, address).await?;
        let protocol = Protocol::Pages(pages.clone());
        all.push(HttpListener { name: setting, listener, protocol, uses_tls: false });
    }
    Ok(all)
}

async fn build_context(
    settings: &Settings,
    shared: Arc<Shared>,
    grpc_address: &str,
) -> Result<WorkerContext> {
    let tls =
        settings.tls.clone().map(|tls| Certificates::follow(tls, shared.clone())).transpose()?;
    shared.catalog.start().await;
    let connections = ConnectionTable::new(settings.max_connections);
    let scaling = Arc::new(Scaling::new(settings.threads.clone(), time::now()));
    let scrape = Arc::new({
        let (shared, connections, scaling) = (shared.clone(), connections.clone(), scaling.clone());
        move |page: &mut dyn io::Write| {
            let record = || {
                gauge!("penstock_connections").set(connections.len() as f64);
                gauge!("penstock_active_threads").set(scaling.active() as f64);
            };
            shared.write_metrics(page, record)
        }
    });
    let readiness = Readiness::new(settings.health).await;
    let own_readiness = readiness.clone();
    Ok(WorkerContext {
        fleet: Fleet::new(shared.clone(), grpc_address, move || own_readiness.is_ready()),
        shared,
        readiness,
        scrape,
        response_hook: settings.response_hook.clone(),
        tls,
        lifetime: settings.lifetime,
        connections,
        scaling,
    })
}
