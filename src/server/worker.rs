//! One single-threaded runtime for each core, each with its own connections to callers and to
//! Redis. A call never changes thread, which costs less than half of what work stealing does.

use std::{
    net::TcpStream,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};
use tonic_health::server::HealthReporter;

use super::connection::{self, Apis, Protocol};
use crate::{
    api::{GrpcApi, HttpApi, Scrape},
    limiter::{Limiter, Shared},
    store::{MemoryStore, RedisSettings, RedisStore, Store},
};

const HANDOVER_QUEUE: usize = 256;

/// What each worker starts from.
#[derive(Clone)]
pub struct Workplace {
    pub shared: Arc<Shared>,
    pub memory: Arc<MemoryStore>,
    pub redis: Option<RedisSettings>,
    pub health: HealthReporter,
    pub scrape: Scrape,
}

pub struct Workers(Vec<Worker>);

struct Worker {
    connections: mpsc::Sender<(TcpStream, Protocol)>,
    open: Arc<AtomicUsize>,
}

impl Workers {
    /// Returns when all of them can decide.
    pub async fn start(count: NonZeroUsize, workplace: Workplace) -> Result<Self> {
        let (mut workers, mut starting) = (Vec::new(), Vec::new());
        for number in 0..count.get() {
            let (connections, arriving) = mpsc::channel(HANDOVER_QUEUE);
            let (ready, started) = oneshot::channel();
            let open = Arc::<AtomicUsize>::default();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let work = work(workplace.clone(), arriving, open.clone(), ready);
            thread::Builder::new()
                .name(format!("worker-{number}"))
                .spawn(move || runtime.block_on(work))?;
            workers.push(Worker { connections, open });
            starting.push(started);
        }
        for started in starting {
            started.await?;
        }
        Ok(Self(workers))
    }

    /// Gives a connection to the worker that has fewest.
    pub async fn assign(&self, stream: TcpStream, protocol: Protocol) {
        if let Some(worker) = self.0.iter().min_by_key(|worker| worker.open.load(Relaxed)) {
            worker.open.fetch_add(1, Relaxed);
            worker.connections.send((stream, protocol)).await.ok();
        }
    }
}

async fn work(
    workplace: Workplace,
    mut arriving: mpsc::Receiver<(TcpStream, Protocol)>,
    open: Arc<AtomicUsize>,
    ready: oneshot::Sender<()>,
) {
    let Workplace { shared, memory, redis, health, scrape } = workplace;
    let store = match &redis {
        Some(redis) => Store::Redis(RedisStore::start(redis, shared.metrics.store.clone()).await),
        None => Store::Memory(memory),
    };
    let limiter = Arc::new(Limiter::new(shared, store));
    let grpc = GrpcApi::new(limiter.clone(), health);
    let apis = Arc::new(Apis { grpc, http: HttpApi { limiter, scrape } });
    ready.send(()).ok();

    while let Some((stream, protocol)) = arriving.recv().await {
        let (apis, open) = (apis.clone(), open.clone());
        tokio::spawn(async move {
            if let Err(error) = connection::serve(stream, protocol, apis).await {
                tracing::debug!(%error, "a connection ended badly");
            }
            open.fetch_sub(1, Relaxed);
        });
    }
}
