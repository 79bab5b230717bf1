//! One single-threaded runtime for each core, each with its own connections to callers and to
//! Redis. A call never changes thread, which costs less than half of what work stealing does.

use std::{num::NonZeroUsize, sync::Arc, thread};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    connection::{Host, Lifetime, Protocol, Socket},
    reload::Certificates,
    roster::{Roster, Seat},
};
use crate::{
    api::{AdminApi, GrpcApi, HttpApi, Manner, Readiness, Scrape, envoy::EnvoyService},
    limiter::{Limiter, Shared},
    store::{Deployment, RedisStore, Store},
};

const HANDOVER_QUEUE: usize = 256;

type Arrival = (Socket, Protocol, Seat);

/// What each worker starts from.
#[derive(Clone)]
pub struct Workplace {
    pub shared: Arc<Shared>,
    pub redis: Vec<Arc<Deployment>>,
    pub readiness: Readiness,
    pub scrape: Scrape,
    pub manner: Option<Arc<dyn Manner>>,
    pub tls: Option<Arc<Certificates>>,
    pub lifetime: Lifetime,
    pub roster: Arc<Roster>,
}

impl Workplace {
    /// A limiter for the current thread.
    pub async fn limiter(&self) -> Arc<Limiter> {
        let store = match &self.redis[..] {
            [] => Store::Memory(self.shared.memory.clone()),
            deployments => Store::Redis(RedisStore::start(deployments).await),
        };
        Limiter::new(self.shared.clone(), store)
    }
}

pub struct Workers {
    all: Vec<Worker>,
    workplace: Workplace,
    closing: CancellationToken,
    running: TaskTracker,
}

struct Worker {
    arrivals: mpsc::Sender<Arrival>,
    /// gRPC connections, which carry the load, and then the others.
    connections: [TaskTracker; 2],
}

impl Workers {
    /// Returns when all of them can decide.
    pub async fn start(count: NonZeroUsize, workplace: Workplace) -> Result<Self> {
        let (closing, running) = (CancellationToken::new(), TaskTracker::new());
        let (mut all, mut starting) = (Vec::new(), Vec::new());
        for number in 0..count.get() {
            let (arrivals, arriving) = mpsc::channel(HANDOVER_QUEUE);
            let (ready, started) = oneshot::channel();
            let connections = [TaskTracker::new(), TaskTracker::new()];
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let work = work(
                workplace.clone(),
                arriving,
                connections.clone(),
                closing.child_token(),
                ready,
            );
            let work = running.track_future(work);
            thread::Builder::new()
                .name(format!("worker-{number}"))
                .spawn(move || runtime.block_on(work))?;
            all.push(Worker { arrivals, connections });
            starting.push(started);
        }
        for started in starting {
            started.await?;
        }
        running.close();
        Ok(Self { all, workplace, closing, running })
    }

    /// Gives a connection to the worker that has fewest of its kind.
    pub async fn assign(&self, socket: Socket, protocol: Protocol) {
        let load = |worker: &&Worker| {
            let waiting = HANDOVER_QUEUE - worker.arrivals.capacity();
            worker.connections[usize::from(!protocol.is_grpc())].len() + waiting
        };
        if let Some(worker) = self.all.iter().min_by_key(load)
            && let Some(seat) = self.workplace.roster.seat(&self.workplace.shared.metrics)
        {
            worker.arrivals.send((socket, protocol, seat)).await.ok();
        }
    }

    /// Gives every connection notice, and ends when they have closed and the store has heard all.
    pub async fn close(&self) {
        self.closing.cancel();
        self.running.wait().await;
    }
}

async fn work(
    workplace: Workplace,
    mut arriving: mpsc::Receiver<Arrival>,
    connections: [TaskTracker; 2],
    closing: CancellationToken,
    ready: oneshot::Sender<()>,
) {
    let limiter = workplace.limiter().await;
    let Workplace { readiness, scrape, manner, tls, lifetime, .. } = workplace;
    let envoy = EnvoyService { limiter: limiter.clone(), manner };
    let host = Arc::new(Host {
        grpc: GrpcApi::new(envoy.clone(), &readiness),
        http: HttpApi { envoy, readiness, scrape },
        admin: AdminApi { limiter: limiter.clone() },
        tls,
        lifetime,
        closing: closing.clone(),
    });
    ready.send(()).ok();

    let mut closed = std::pin::pin!(async {
        closing.cancelled().await;
        for kind in &connections {
            kind.close();
            kind.wait().await;
        }
    });
    loop {
        let (socket, protocol, seat) = tokio::select! {
            biased;
            Some(arrival) = arriving.recv() => arrival,
            () = &mut closed => break,
        };
        let host = host.clone();
        connections[usize::from(!protocol.is_grpc())].spawn(async move {
            let seat = seat;
            tokio::select! {
                served = host.serve(socket, protocol, &seat.activity) => {
                    served.unwrap_or_else(|error| tracing::debug!(%error, "a connection ended badly"));
                }
                () = seat.activity.evicted.notified() => {}
            }
        });
    }
    limiter.finish().await;
}
