//! One Redis node behind the batcher: how to connect to it, probe it and send it a batch.
//!
//! An error in a reply fails only the requests that it answers, and triggers a probe. The probe finds out
//! whether the node works, works only for some keys, or must have its breaker opened.

pub mod connection;
pub mod pipeline;
mod probe;
pub mod request;
mod session;

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use redis::{Cmd, InfoDict, RedisResult, Value};
use tokio::{sync::watch, time::sleep_until};

use self::{
    connection::Connection,
    pipeline::{Pipeline, Redirect},
    probe::Probe,
    request::Request,
    session::{Answered, Session},
};
use super::{
    deployment::{
        Deployment,
        mode::{self, Mode},
    },
    settings::url::{Address, Layout},
};
use crate::{
    store::{
        PolicyNeeds,
        batcher::{Batcher, Breaker, Client, Room, Wakeup},
        call::MAX_WEIGHT,
    },
    telemetry::Condition,
    time::{self, Instant},
};

/// The timeout for each step of connecting, and for a probe.
const STEP_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_PAUSE: Duration = Duration::from_millis(500);
const MULTI_SLOT_PROBE_PAUSE: Duration = Duration::from_secs(10);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

pub type Reroute = Box<dyn Fn(Request, Redirect) + Send + Sync>;

/// One thread's queue for one node.
pub struct Node {
    pub batcher: Batcher<Request>,
    allows_multi_slot: Arc<AtomicBool>,
}

impl Node {
    pub fn start(deployment: Arc<Deployment>, node: Address, reroute: Reroute) -> Arc<Self> {
        let (breaker, allows_multi_slot) =
            (Arc::<Breaker>::default(), Arc::<AtomicBool>::default());
        let client = NodeClient {
            failures: deployment.watch_failures(&node),
            deployment,
            node,
            breaker: breaker.clone(),
            allows_multi_slot: allows_multi_slot.clone(),
            reroute,
            outage: None,
            full: None,
            logged_remedy: None,
            probed_needs: Arc::default(),
            probed_at: time::now(),
            next_probe: None,
            last_warning: None,
        };
        let (batcher, connection_task) = Batcher::new(client, breaker);
        tokio::spawn(connection_task);
        Arc::new(Self { batcher, allows_multi_slot })
    }

    /// Whether this is a Cluster node that lets one script use keys from all its slots.
    pub fn allows_multi_slot(&self) -> bool {
        self.allows_multi_slot.load(Relaxed)
    }
}

struct NodeClient {
    deployment: Arc<Deployment>,
    node: Address,
    breaker: Arc<Breaker>,
    allows_multi_slot: Arc<AtomicBool>,
    reroute: Reroute,
    /// When another thread's connection fails, this one probes the node before it sends anything more. Otherwise
    /// it would take the charges that wait for the node, and lose them on a connection that has hung too.
    failures: watch::Receiver<()>,
    /// Held while any part of the probe fails.
    outage: Option<Condition>,
    logged_remedy: Option<&'static str>,
    /// Held while the node is out of memory.
    full: Option<Condition>,
    /// The policy needs that the latest probe tested.
    probed_needs: Arc<PolicyNeeds>,
    probed_at: Instant,
    next_probe: Option<Instant>,
    last_warning: Option<Instant>,
}

impl Client for NodeClient {
    type Request = Request;
    type Connection = Session;

    const QUEUE_LENGTH: usize = 8192;
    /// Small enough that no batch holds Redis for long.
    const BATCH_WEIGHT: usize = MAX_WEIGHT;
    const RECONNECT_PAUSE: RangeInclusive<Duration> =
        Duration::from_millis(200)..=Duration::from_millis(200);

    async fn connect(&mut self) -> Result<Session> {
        match self.start_session().await {
            Err(error) => Err(self.deployment.diagnose(&self.node, error).await),
            session => session,
        }
    }

    fn add(&mut self, session: &mut Session, request: Request) -> usize {
        session.next.is_multi_slot = self.allows_multi_slot.load(Relaxed);
        session.next.push(request)
    }

    async fn send(&mut self, session: &mut Session) -> Result<()> {
        if !session.next.is_empty() {
            session.next.may_be_full = self.full.is_some();
            session.send_next();
        } else if self.is_probe_due() && session.room() == Room::Idle {
            let probed = Box::pin(self.probe(&mut session.connection, session.next.mode)).await;
            probed.inspect_err(|_| self.deployment.note_failure(&self.node))?;
        }
        Ok(())
    }

    async fn idle(&mut self, session: &mut Session) -> Wakeup {
        match session.receive().await {
            Some(Ok(answered)) => {
                self.answer(session, answered);
                Wakeup::Answered
            }
            Some(Err(error)) => {
                self.deployment.note_failure(&self.node);
                Wakeup::Failed(error)
            }
            None => tokio::select! {
                biased;
                () = session.connection.closed() => Wakeup::Closed,
                () = until(self.next_probe) => Wakeup::WorkIsDue,
                Ok(()) = self.failures.changed() => {
                    self.next_probe = Some(time::now());
                    Wakeup::WorkIsDue
                }
            },
        }
    }

    fn room(&self, session: &Session) -> Room {
        match session.room() {
            // A probe needs the connection to itself.
            Room::ForBatchOf(_) if self.is_probe_due() => Room::Full,
            room => room,
        }
    }

    fn note_outage(&mut self, error: &anyhow::Error) -> bool {
        self.deployment.request_refresh();
        // A node outside the topology came from a redirection, so only a failure shows that it is gone.
        let is_known = self.deployment.topology.borrow().nodes().contains(&self.node);
        if is_known {
            self.full = None;
            self.begin_outage(error, "Redis is unavailable");
        }
        is_known
    }
}

impl NodeClient {
    async fn start_session(&mut self) -> Result<Session> {
        let (mut connection, mode) = self.open_connection().await?;
        if self.breaker.is_open() {
            // A node that is slower than the timeout would only open the breaker again.
            let mut ping = redis::pipe();
            ping.add_command(self.ping());
            self.breaker.wait(self.deployment.settings.timeout, connection.send(&ping)).await??;
        }
        self.probe(&mut connection, mode).await?;
        self.deployment.connected(mode);
        let next = Pipeline::new(self.deployment.clone(), self.node.clone(), mode);
        Ok(Session::new(connection, next, self.breaker.clone(), self.deployment.settings.timeout))
    }

    async fn open_connection(&self) -> Result<(Connection, Mode)> {
        let (deployment, breaker) = (&*self.deployment, &self.breaker);
        let open =
            || breaker.wait(STEP_TIMEOUT, Connection::to_node(&deployment.settings, &self.node));
        let mut connection = open().await??;
        if deployment.settings.url.layout == Layout::Proxy {
            return Ok((connection, Mode::Proxy));
        }
        // This uses `INFO` because hosted Redis often forbids `CONFIG`.
        let info = match self.ask(&mut connection, redis::cmd("INFO")).await? {
            Ok(Value::ServerError(error)) if error.code() == "BUSY" => bail!(error),
            Ok(info) => info,
            Err(_) => {
                // twemproxy hangs up on an unknown command, but so does a Redis that is shutting down, or a
                // load balancer in front of one. Only twemproxy answers another command first.
                connection = open().await??;
                self.ask(&mut connection, self.ping()).await??;
                if self.ask(&mut connection, redis::cmd("INFO")).await?.is_ok() {
                    bail!("the connection was closed");
                }
                connection = open().await??;
                Value::Nil
            }
        };
        let info = InfoDict::new(&redis::from_redis_value::<String>(info).unwrap_or_default());
        deployment.warn_of_settings(&self.node, &info);
        let mode = match deployment.settings.url.layout {
            Layout::Cluster => Mode::Cluster,
            Layout::Sentinel { .. } => Mode::Single,
            Layout::Single | Layout::Proxy => {
                let asking = mode::is_single(&mut connection, &info, &deployment.keys);
                if breaker.wait(STEP_TIMEOUT, asking).await?? { Mode::Single } else { Mode::Proxy }
            }
        };
        Ok((connection, mode))
    }

    /// The outer error is a timeout, and the inner one a broken connection. Redis's errors are replies.
    async fn ask(&self, connection: &mut Connection, command: Cmd) -> Result<RedisResult<Value>> {
        let mut pipeline = redis::pipe();
        pipeline.add_command(command);
        let replies = self.breaker.wait(STEP_TIMEOUT, connection.send(&pipeline)).await?;
        Ok(replies.map(|mut replies| replies.pop().unwrap_or(Value::Nil)))
    }

    /// Unlike `PING`, it has a key, so every proxy passes it on.
    fn ping(&self) -> Cmd {
        Cmd::exists(self.deployment.keys.routing_key(0))
    }

    /// Probes the node and notes the findings. Returns an error only if the node works for no budget.
    async fn probe(&mut self, connection: &mut Connection, mode: Mode) -> Result<()> {
        self.failures.mark_unchanged();
        let needs = self.deployment.needs.load_full();
        let probe = Probe { deployment: &self.deployment, node: &self.node, mode };
        let findings = self.breaker.wait(STEP_TIMEOUT, probe.run(connection, &needs)).await??;
        self.set_full(findings.is_full);
        self.set_multi_slot(findings.allows_multi_slot);
        match findings.error {
            Some(error) if !findings.any_works => bail!(error),
            Some(error) => self.begin_outage(&error.into(), "Redis fails for some budgets"),
            None => {
                self.deployment.works_for(&needs);
                if self.outage.take().is_some() {
                    tracing::info!(store = self.deployment.metrics.name, redis = %self.node, "Redis is back");
                }
            }
        }
        self.probed_needs = needs;
        self.probed_at = time::now();
        self.next_probe = None;
        if self.outage.is_some() || self.full.is_some() {
            self.probe_soon();
        } else if mode == Mode::Cluster && !findings.allows_multi_slot {
            // The probe may only have tried slots that were moving, so it is repeated later.
            self.next_probe = Some(self.probed_at + MULTI_SLOT_PROBE_PAUSE);
        }
        Ok(())
    }

    fn answer(&mut self, session: &mut Session, answered: Answered) {
        let Answered { mut pipeline, replies, round_trip } = answered;
        let calls = pipeline.calls().count();
        pipeline.finish(replies, &self.reroute);
        self.deployment.metrics.batch(calls - pipeline.calls().count(), round_trip);
        // Requests stay in the pipeline if Redis has refused them in a way that a second try can fix.
        match pipeline.is_empty() {
            true => self.schedule_probe(&mut pipeline),
            false => session.resend(pipeline),
        }
    }

    fn is_probe_due(&self) -> bool {
        self.next_probe.is_some_and(|at| at <= time::now())
    }

    /// Schedules a probe if the replies showed a problem or the policy has changed.
    fn schedule_probe(&mut self, pipeline: &mut Pipeline) {
        if pipeline.may_be_full || !Arc::ptr_eq(&self.probed_needs, &self.deployment.needs.load()) {
            self.set_full(pipeline.may_be_full);
            self.probe_soon();
        }
        if !pipeline.is_multi_slot && self.allows_multi_slot.load(Relaxed) {
            self.set_multi_slot(false);
            self.probe_soon();
        }
        let Some(code) = pipeline.error_code.take() else { return };
        self.probe_soon();
        if self.last_warning.is_none_or(|at| at + WARNING_PAUSE <= time::now()) {
            self.last_warning = Some(time::now());
            // Only the code is logged. The rest may name a key, and a classic key holds a caller's values.
            tracing::warn!(store = self.deployment.metrics.name, redis = %self.node, code, "Redis answered with an error");
        }
    }

    fn set_multi_slot(&self, is_allowed: bool) {
        self.allows_multi_slot.store(is_allowed, Relaxed);
    }

    fn probe_soon(&mut self) {
        self.next_probe = Some(self.probed_at + PROBE_PAUSE);
    }

    fn set_full(&mut self, is_full: bool) {
        if !is_full {
            self.full = None;
        } else if self.full.is_none() {
            let cause = format!("{} has reached its maxmemory", self.node);
            self.full = Some(self.deployment.metrics.full(cause, "raise maxmemory, or add shards"));
            self.deployment.warn_of_no_room(&self.node);
        }
    }

    fn begin_outage(&mut self, error: &anyhow::Error, message: &str) {
        let remedy = self.deployment.note_error(error);
        if self.outage.is_none() || (remedy.is_some() && remedy != self.logged_remedy) {
            self.outage =
                Some(self.deployment.metrics.outage(format!("{}: {error:#}", self.node), remedy));
            self.logged_remedy = remedy;
            tracing::warn!(store = self.deployment.metrics.name, redis = %self.node, error = format!("{error:#}"), remedy, "{message}");
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
