//! The worker threads. Each has a single-threaded runtime and its own connections to Redis. A call stays on
//! one thread, which costs less than half of what work stealing does. A caller's connection moves to another
//! thread when [`Scaling`] deals the connections out again.

use std::{future::poll_fn, sync::Arc, task::Poll, thread, time::Duration};

use anyhow::Result;
use futures_util::future::{BoxFuture, join_all, try_join_all};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::{runtime::Handle, sync::oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    allocator,
    certificates::Certificates,
    connection::{APIS, Apis, ConnectionHandler, Lifetime, Protocol},
    connection_table::ConnectionTable,
    scaling::{REPORT_INTERVAL, Scaling},
    socket::Socket,
};
use crate::{
    api::{AdminApi, GrpcApi, HttpApi, Readiness, ResponseHook, Scrape, envoy::EnvoyService},
    fleet::Fleet,
    limiter::{Limiter, Shared},
    time::{self, Instant},
};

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
    pub scaling: Arc<Scaling>,
}

pub struct Workers {
    all: Vec<Worker>,
    context: WorkerContext,
    closing: CancellationToken,
    open: TaskTracker,
}

/// Aligned so that no two threads write to one cache line.
#[repr(align(128))]
struct Worker {
    runtime: Handle,
    limiter: Arc<Limiter>,
    apis: Arc<Apis>,
    /// The time of its latest report, and the CPU time that it had used by then.
    reported: Mutex<(Instant, Duration)>,
}

struct Connection {
    serving: BoxFuture<'static, ()>,
    is_grpc: bool,
    /// The deal that gave the connection its worker. None if it never moves.
    deal: Option<usize>,
}

impl Workers {
    /// Starts the worker threads, and returns when all of them are ready for calls.
    pub async fn start(context: WorkerContext) -> Result<Self> {
        let starting =
            (0..context.scaling.most()).map(|number| Worker::start(number, context.clone()));
        let all = try_join_all(starting).await?;
        Ok(Self { all, context, closing: CancellationToken::new(), open: TaskTracker::new() })
    }

    pub fn assign(self: &Arc<Self>, socket: Socket, protocol: Protocol, uses_tls: bool) {
        let WorkerContext { shared, tls, lifetime, connections, scaling, .. } = &self.context;
        let Some(registration) = connections.register(&shared.metrics) else { return };
        let is_grpc = protocol.is_grpc();
        let (deal, worker) = match protocol {
            Protocol::Grpc(_) | Protocol::Http { .. } => {
                (Some(scaling.deal()), scaling.next_worker(is_grpc))
            }
            // Reports and scrapes go to the worker that is least likely to be deciding calls.
            Protocol::Metrics | Protocol::Admin(_) | Protocol::Pages(_) => {
                (None, self.all.len() - 1)
            }
        };
        let handler = ConnectionHandler {
            tls: tls.clone().filter(|_| uses_tls),
            lifetime: *lifetime,
            closing: self.closing.child_token(),
            shared: shared.clone(),
            registration,
        };
        let serving = Box::pin(self.open.track_future(handler.serve(socket, protocol)));
        self.clone().run_on(worker, Connection { serving, is_grpc, deal });
    }

    /// Runs a connection on a worker, until it ends or is dealt to another.
    fn run_on(self: Arc<Self>, number: usize, mut connection: Connection) {
        let (runtime, apis) = (self.all[number].runtime.clone(), self.all[number].apis.clone());
        runtime.spawn(APIS.scope(apis, async move {
            let next_worker = poll_fn(|context| match self.next_worker(number, &mut connection) {
                None => connection.serving.as_mut().poll(context).map(|()| None),
                next => Poll::Ready(next),
            });
            if let Some(next) = next_worker.await {
                self.run_on(next, connection);
            }
        }));
    }

    /// Reports the worker's load if that is due, and returns the worker that the connection must move to.
    fn next_worker(&self, number: usize, connection: &mut Connection) -> Option<usize> {
        let (scaling, own_deal) = (&self.context.scaling, connection.deal.as_mut()?);
        if let Some((load, now)) = self.all[number].load_to_report() {
            scaling.report(number, load, now);
        }
        let deal = scaling.deal();
        let is_new = std::mem::replace(own_deal, deal) != deal;
        is_new.then(|| scaling.next_worker(connection.is_grpc)).filter(|&next| next != number)
    }

    /// Asks every connection to close. Returns when they have, and the limiters have finished.
    pub async fn close(&self) {
        self.closing.cancel();
        self.open.close();
        self.open.wait().await;
        let finishing = self.all.iter().map(|Worker { runtime, limiter, .. }| {
            let limiter = limiter.clone();
            runtime.spawn(async move { limiter.finish().await })
        });
        join_all(finishing).await;
    }
}

impl Worker {
    /// The thread runs until the process ends, since a connection that has left may still use its timers.
    async fn start(number: usize, context: WorkerContext) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (ready, started) = oneshot::channel();
        let work = async move {
            ready.send(Self::connect(context).await).ok();
            allocator::release_own_pages().await;
        };
        thread::Builder::new()
            .name(format!("worker-{number}"))
            .spawn(move || runtime.block_on(work))?;
        Ok(started.await?)
    }

    async fn connect(context: WorkerContext) -> Self {
        let WorkerContext { shared, fleet, readiness, scrape, response_hook, .. } = context;
        let limiter = Limiter::connect(shared).await;
        let envoy = EnvoyService { limiter: limiter.clone(), response_hook };
        let apis = Arc::new(Apis {
            grpc: GrpcApi::new(envoy.clone(), &readiness),
            http: HttpApi::new(envoy, readiness, scrape),
            admin: AdminApi::new(limiter.clone(), fleet),
        });
        let reported = Mutex::new((time::now(), thread_cpu_time()));
        Self { runtime: Handle::current(), limiter, apis, reported }
    }

    /// Returns the share of one core that this worker has used since its last report, if another report is
    /// due. It must be called on the worker's thread.
    fn load_to_report(&self) -> Option<(f64, Instant)> {
        let (mut reported, now) = (self.reported.lock(), time::now());
        let (elapsed, used_before) = (now - reported.0, reported.1);
        if elapsed < REPORT_INTERVAL {
            return None;
        }
        *reported = (now, thread_cpu_time());
        Some((reported.1.saturating_sub(used_before).div_duration_f64(elapsed), now))
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
