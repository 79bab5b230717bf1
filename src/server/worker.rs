//! One single-threaded runtime for each core, each with its own connections to callers and to
//! Redis. A call never changes thread, which costs less than half of what work stealing does.

use std::{num::NonZeroUsize, sync::Arc, thread};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    allocator,
    connection::{ConnectionHandler, Lifetime, Protocol, Socket},
    connection_table::{ConnectionTable, Registration},
    reload::Certificates,
};
use crate::{
    api::{AdminApi, GrpcApi, HttpApi, Readiness, ResponseHook, Scrape, envoy::EnvoyService},
    fleet::Fleet,
    limiter::{Limiter, Shared},
};

const HANDOVER_QUEUE: usize = 256;

/// A connection on its way from a listener to a worker.
struct Accepted {
    socket: Socket,
    protocol: Protocol,
    registration: Registration,
}

/// A worker's connections. gRPC connections carry the load, so they are balanced separately from HTTP.
#[derive(Clone, Default)]
struct ConnectionTasks {
    grpc: TaskTracker,
    http: TaskTracker,
}

impl ConnectionTasks {
    fn of(&self, protocol: &Protocol) -> &TaskTracker {
        if protocol.is_grpc() { &self.grpc } else { &self.http }
    }

    async fn wait(&self) {
        for tasks in [&self.grpc, &self.http] {
            tasks.close();
            tasks.wait().await;
        }
    }
}

/// What each worker starts from.
#[derive(Clone)]
pub struct WorkerContext {
    pub shared: Arc<Shared>,
    pub fleet: Arc<Fleet>,
    pub readiness: Readiness,
    pub scrape: Scrape,
    pub response_hook: Option<Arc<dyn ResponseHook>>,
    pub tls: Option<Arc<Certificates>>,
    pub lifetime: Lifetime,
    pub connections: Arc<ConnectionTable>,
}

pub struct Workers {
    all: Vec<Worker>,
    context: WorkerContext,
    closing: CancellationToken,
    running: TaskTracker,
}

struct Worker {
    handover: mpsc::Sender<Accepted>,
    connections: ConnectionTasks,
}

impl Workers {
    /// Starts the worker threads, and returns when all of them are ready for calls.
    pub async fn start(count: NonZeroUsize, context: WorkerContext) -> Result<Self> {
        let closing = CancellationToken::new();
        let running = TaskTracker::new();
        let mut all = Vec::new();
        let mut starting = Vec::new();
        for number in 0..count.get() {
            let (handover, incoming) = mpsc::channel(HANDOVER_QUEUE);
            let (ready, started) = oneshot::channel();
            let connections = ConnectionTasks::default();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let work =
                work(context.clone(), incoming, connections.clone(), closing.child_token(), ready);
            let work = running.track_future(work);
            thread::Builder::new()
                .name(format!("worker-{number}"))
                .spawn(move || runtime.block_on(work))?;
            all.push(Worker { handover, connections });
            starting.push(started);
        }
        for started in starting {
            started.await?;
        }
        running.close();
        Ok(Self { all, context, closing, running })
    }

    /// Gives a connection to the worker that has fewest of its kind.
    pub async fn assign(&self, socket: Socket, protocol: Protocol) {
        let load = |worker: &&Worker| {
            let waiting = HANDOVER_QUEUE - worker.handover.capacity();
            worker.connections.of(&protocol).len() + waiting
        };
        if let Some(worker) = self.all.iter().min_by_key(load)
            && let Some(registration) =
                self.context.connections.register(&self.context.shared.metrics)
        {
            worker.handover.send(Accepted { socket, protocol, registration }).await.ok();
        }
    }

    /// Asks every connection to close. Returns when they have, and the limiters have finished.
    pub async fn close(&self) {
        self.closing.cancel();
        self.running.wait().await;
    }
}

async fn work(
    context: WorkerContext,
    mut incoming: mpsc::Receiver<Accepted>,
    connections: ConnectionTasks,
    closing: CancellationToken,
    ready: oneshot::Sender<()>,
) {
    let limiter = Limiter::connect(context.shared.clone()).await;
    let WorkerContext { fleet, readiness, scrape, response_hook, tls, lifetime, .. } = context;
    let envoy = EnvoyService { limiter: limiter.clone(), response_hook };
    let handler = Arc::new(ConnectionHandler {
        grpc: GrpcApi::new(envoy.clone(), &readiness),
        http: HttpApi::new(envoy, readiness, scrape),
        admin: AdminApi::new(limiter.clone(), fleet),
        tls,
        lifetime,
        closing: closing.clone(),
        shared: limiter.shared.clone(),
    });
    tokio::spawn(allocator::release_own_pages());
    ready.send(()).ok();

    let mut closed = std::pin::pin!(async {
        closing.cancelled().await;
        connections.wait().await;
    });
    loop {
        let Accepted { socket, protocol, registration } = tokio::select! {
            biased;
            Some(accepted) = incoming.recv() => accepted,
            () = &mut closed => break,
        };
        let handler = handler.clone();
        connections.of(&protocol).spawn(async move {
            // Move the whole registration into the task, so its entry lasts as long as the connection.
            let registration = registration;
            tokio::select! {
                served = handler.serve(socket, protocol, &registration.activity) => {
                    served.unwrap_or_else(|error| tracing::debug!(%error, "a connection ended badly"));
                }
                () = registration.activity.evicted.notified() => {}
            }
        });
    }
    limiter.finish().await;
}
