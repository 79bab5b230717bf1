//! One thread's queue for one node, with its connection and its breaker. While a round is in flight,
//! the calls that arrive gather into the next, so a lone call waits for nothing and a crowd shares
//! one round trip.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use redis::Value;
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::{sleep, timeout},
};

use super::{
    connection::Connection,
    deployment::Deployment,
    job::Job,
    round::{Detour, Round, is_redirection},
    url::Address,
};
use crate::{
    store::Cause,
    telemetry::Outage,
    time::{self, Instant},
};

const QUEUE: usize = 8192;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// Timeouts are counted in slices, each of which takes a turn of the scheduler. So a flood that keeps
/// this thread from looking is not blamed on Redis, and does not open the breaker.
const SLICES_TO_STALL: u32 = 3;
const STALL_SLICE: Duration = Duration::from_millis(1);
const SLICES_TO_FAIL: u32 = 8;

/// Proves that the node runs scripts and takes writes, and leaves nothing behind.
const PROBE: &str = "redis.call('SET', KEYS[1], '', 'PX', 1000) return redis.call('DEL', KEYS[1])";

pub type Divert = Box<dyn Fn(Job, Detour) + Send + Sync>;

#[derive(Default)]
pub struct Health {
    /// The breaker is open: calls fail at once.
    down: AtomicBool,
    /// What was last sent has had time to be answered, and is not.
    stalled: AtomicBool,
    last_answer: Mutex<Option<Instant>>,
}

impl Health {
    pub fn is_up(&self) -> bool {
        !self.down.load(Relaxed)
    }

    /// A node that has answered others meanwhile is busy, not broken.
    pub fn why_late(&self, asked_at: Instant) -> Cause {
        let silent = self.stalled.load(Relaxed) && *self.last_answer.lock() <= Some(asked_at);
        if silent || !self.is_up() { Cause::TimedOut } else { Cause::Overloaded }
    }
}

#[derive(Clone)]
pub struct Lane {
    jobs: mpsc::Sender<Job>,
    pub health: Arc<Health>,
}

impl Lane {
    /// Calls queue while the first attempt to connect lasts.
    pub fn start(deployment: Arc<Deployment>, node: Address, divert: Divert) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let lane = Self { jobs, health: Arc::default() };
        let health = lane.health.clone();
        tokio::spawn(Driver { deployment, node, divert, queue, health, outage: None }.run());
        lane
    }

    pub fn submit(&self, job: Job) {
        if self.health.down.load(Relaxed) {
            return job.fail(Cause::Unavailable.not_run());
        }
        if let Err(TrySendError::Full(job) | TrySendError::Closed(job)) = self.jobs.try_send(job) {
            job.fail(Cause::Overloaded.not_run());
        }
    }
}

struct Driver {
    deployment: Arc<Deployment>,
    node: Address,
    divert: Divert,
    queue: mpsc::Receiver<Job>,
    health: Arc<Health>,
    outage: Option<Outage>,
}

impl Driver {
    async fn run(mut self) {
        while !self.queue.is_closed() {
            let started = time::now();
            let served = match self.wait(CONNECT_TIMEOUT, self.connect()).await.flatten() {
                Ok(connection) => self.serve(connection).await,
                Err(error) => Err(error),
            };
            if let Err(error) = served {
                self.open_breaker(&error);
            }
            // A connection that has lasted is replaced at once.
            sleep(RECONNECT_PAUSE.saturating_sub(time::now() - started)).await;
        }
        self.fail_queue();
    }

    async fn connect(&self) -> Result<Connection> {
        let mut connection = Connection::to_node(&self.deployment.settings, &self.node).await?;
        self.deployment.inspect(&self.node, &mut connection).await?;
        let (seconds, micros): (u64, u64) = connection.query(&redis::cmd("TIME")).await?;
        self.deployment.set_clock(seconds * time::SECOND + micros);
        let key = self.deployment.keys.special(0, "probe");
        let probe = connection.send(redis::pipe().cmd("EVAL").arg(PROBE).arg(1).arg(key)).await?;
        match probe.into_iter().next() {
            Some(Value::ServerError(error)) if !is_redirection(&error) => bail!(error),
            _ => Ok(connection),
        }
    }

    /// Returns without error if the node hangs up between rounds, when no call is lost.
    async fn serve(&mut self, mut connection: Connection) -> Result<()> {
        self.close_breaker();
        let (mut round, mut crowded) = (Round::default(), false);
        loop {
            let mut next = tokio::select! {
                biased;
                () = connection.closed() => return Ok(()),
                job = self.queue.recv() => Some(match job { Some(job) => job, None => return Ok(()) }),
            };
            if crowded {
                // More calls are likely to be in the sockets, and a round costs as much as ten calls.
                tokio::task::yield_now().await;
            }
            let now = time::now();
            while let Some(job) = next {
                if job.expires <= now || job.is_needless() {
                    job.fail(Cause::Overloaded.not_run());
                } else {
                    round.push(job);
                }
                next = if round.is_full() { None } else { self.queue.try_recv().ok() };
            }
            crowded = round.is_crowded() && !round.is_full();
            while !round.is_empty() {
                let sent = self.send(&mut connection, &mut round).await;
                sent.inspect_err(|_| round.fail(Cause::Unavailable.in_doubt()))?;
            }
        }
    }

    async fn send(&self, connection: &mut Connection, round: &mut Round) -> Result<()> {
        let (started, deployment) = (time::now(), &*self.deployment);
        let pipeline = round.pipeline(deployment);
        let replies = self.wait(deployment.settings.timeout, connection.send(&pipeline)).await??;
        let answered = time::now();
        *self.health.last_answer.lock() = Some(answered);
        let calls = round.calls();
        let health = round.finish(replies, deployment, &self.node, &self.divert);
        deployment.metrics.batch(calls - round.calls(), answered - started);
        health
    }

    async fn wait<T>(&self, patience: Duration, answer: impl Future<Output = T>) -> Result<T> {
        let mut answer = pin!(answer);
        for slice in 0..SLICES_TO_STALL + SLICES_TO_FAIL {
            self.health.stalled.store(slice >= SLICES_TO_STALL, Relaxed);
            let length =
                if slice < SLICES_TO_STALL { STALL_SLICE } else { patience / SLICES_TO_FAIL };
            if let Ok(answer) = timeout(length, &mut answer).await {
                self.health.stalled.store(false, Relaxed);
                return Ok(answer);
            }
        }
        Err(anyhow!("no answer in {patience:?}"))
    }

    fn open_breaker(&mut self, error: &anyhow::Error) {
        self.health.down.store(true, Relaxed);
        self.fail_queue();
        self.deployment.request_refresh();
        if self.outage.is_none() {
            self.outage = Some(self.deployment.metrics.outage());
            tracing::warn!(redis = %self.node, error = format!("{error:#}"), "Redis is unavailable");
        }
    }

    fn close_breaker(&mut self) {
        self.health.down.store(false, Relaxed);
        if self.outage.take().is_some() {
            tracing::info!(redis = %self.node, "Redis is back");
        }
    }

    fn fail_queue(&mut self) {
        while let Ok(job) = self.queue.try_recv() {
            job.fail(Cause::Unavailable.not_run());
        }
    }
}
