//! One connection and its queue. While a batch is in flight, the calls that arrive gather into
//! the next, so a lone call waits for nothing and a crowd shares one round trip.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, RedisResult, ServerErrorKind,
    aio::MultiplexedConnection, io::tcp::TcpSettings,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{RedisSettings, batch::Batch, keys::KeyFormat, script};
use crate::{
    store::{Call, Failure, Verdict},
    telemetry::StoreMetrics,
    time::{self, Instant},
};

const QUEUE: usize = 8192;
/// A batch closes at this many checks, so that Redis is never held for long.
const BATCH_CHECKS: usize = 512;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

type Answer = Result<Verdict, Failure>;

struct Job {
    call: Arc<Call>,
    expires: Instant,
    answer: oneshot::Sender<Answer>,
}

impl Job {
    /// Refunds and unconditional charges outlive their caller; a plain admission check does not.
    fn is_wanted(&self, now: Instant) -> bool {
        let matters = || self.call.checks.iter().any(|check| check.terms.is_unconditional());
        now < self.expires && (!self.answer.is_closed() || matters())
    }
}

#[derive(Clone)]
pub struct Lane {
    jobs: mpsc::Sender<Job>,
    up: Arc<AtomicBool>,
}

impl Lane {
    pub async fn start(settings: RedisSettings, keys: KeyFormat, metrics: StoreMetrics) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let up = Arc::new(AtomicBool::new(true));
        let mut driver = Driver { settings, keys, metrics, queue, up: up.clone() };
        let connection = driver.connect().await;
        tokio::spawn(driver.run(connection));
        Self { jobs, up }
    }

    pub fn submit(
        &self,
        call: Arc<Call>,
        expires: Instant,
    ) -> Result<oneshot::Receiver<Answer>, Failure> {
        if !self.up.load(Ordering::Relaxed) {
            return Err(Failure::Unavailable);
        }
        let (answer, receiver) = oneshot::channel();
        self.jobs.try_send(Job { call, expires, answer }).map_err(|_| Failure::Overloaded)?;
        Ok(receiver)
    }
}

struct Driver {
    settings: RedisSettings,
    keys: KeyFormat,
    metrics: StoreMetrics,
    queue: mpsc::Receiver<Job>,
    up: Arc<AtomicBool>,
}

impl Driver {
    async fn run(mut self, mut connection: Option<MultiplexedConnection>) {
        while !self.queue.is_closed() {
            match connection.take() {
                Some(connection) => {
                    if let Err(error) = self.serve(connection).await {
                        self.go_down(&error);
                    }
                }
                None => sleep(RECONNECT_PAUSE).await,
            }
            connection = self.connect().await;
        }
    }

    async fn connect(&mut self) -> Option<MultiplexedConnection> {
        let info = self.settings.url.info.clone();
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let attempt = async {
            let client = Client::open(info)?;
            let mut connection =
                client.get_multiplexed_async_connection_with_config(&config).await?;
            redis::cmd("PING").exec_async(&mut connection).await?;
            anyhow::Ok(connection)
        };
        match timeout(CONNECT_TIMEOUT, attempt).await.context("no answer").flatten() {
            Ok(connection) => {
                if !self.up.swap(true, Ordering::Relaxed) {
                    self.metrics.connection_restored();
                    tracing::info!(redis = %self.settings.url, "Redis is back");
                }
                Some(connection)
            }
            Err(error) => {
                self.go_down(&error);
                None
            }
        }
    }

    fn go_down(&mut self, error: &anyhow::Error) {
        if self.up.swap(false, Ordering::Relaxed) {
            self.metrics.connection_lost();
            tracing::warn!(redis = %self.settings.url, %error, "Redis is unavailable");
        }
        while self.queue.try_recv().is_ok() {}
    }

    async fn serve(&mut self, mut connection: MultiplexedConnection) -> anyhow::Result<()> {
        let mut jobs = Vec::new();
        while let Some(first) = self.queue.recv().await {
            let (started, mut checks, mut next) = (time::now(), 0, Some(first));
            let mut batch = Batch::default();
            while let Some(job) = next {
                if job.is_wanted(started) {
                    checks += job.call.checks.len();
                    batch.push(&job.call);
                    jobs.push(job);
                }
                next = if checks < BATCH_CHECKS { self.queue.try_recv().ok() } else { None };
            }
            if jobs.is_empty() {
                continue;
            }
            let reply = timeout(self.settings.timeout, self.send(&mut connection, &batch));
            let reply = reply.await.context("no answer within --store-timeout")??;
            self.metrics.batch(jobs.len(), time::now() - started);
            let answers = batch.answers(jobs.iter().map(|job| &*job.call), &reply)?;
            for (job, answer) in jobs.drain(..).zip(answers) {
                job.answer.send(answer).ok();
            }
        }
        Ok(())
    }

    /// `NOSCRIPT` proves that the batch did not run, so that alone sends it again.
    async fn send(
        &self,
        connection: &mut MultiplexedConnection,
        batch: &Batch,
    ) -> RedisResult<Vec<u8>> {
        match self.command("EVALSHA", &script::SHA, batch).query_async(connection).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.command("EVAL", script::SOURCE, batch).query_async(connection).await
            }
            reply => reply,
        }
    }

    fn command(&self, name: &str, script: &str, batch: &Batch) -> Cmd {
        let mut command = redis::cmd(name);
        batch.write(&self.keys, command.arg(script));
        #[cfg(test)]
        command.arg(self.settings.clock.now());
        command
    }
}
