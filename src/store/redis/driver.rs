//! The task behind a lane: it connects, probes the node, and sends it rounds.
//!
//! An error in a reply fails only its own jobs. It brings on a probe, and the probe says whether the
//! node works, works for some keys, or must have its breaker opened.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use redis::{InfoDict, Value};
use tokio::{
    sync::mpsc,
    time::{sleep, sleep_until},
};

use super::{
    connection::Connection,
    deployment::Deployment,
    health::Health,
    mode::{self, Mode},
    probe::Probe,
    request::Request,
    round::{Redirect, Round},
    url::{Address, Layout},
};
use crate::{
    store::{Cause, PolicyNeeds},
    telemetry::Condition,
    time::{self, Instant},
};

/// For each step of connecting, and for a probe.
const STEP_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const PROBE_PAUSE: Duration = Duration::from_millis(500);
const MULTI_SLOT_PROBE_PAUSE: Duration = Duration::from_secs(10);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

pub type Reroute = Box<dyn Fn(Request, Redirect) + Send + Sync>;

pub struct Driver {
    deployment: Arc<Deployment>,
    node: Address,
    health: Arc<Health>,
    reroute: Reroute,
    queue: mpsc::Receiver<Request>,
    /// Held while any part of the probe fails.
    outage: Option<Condition>,
    logged_remedy: Option<&'static str>,
    full: Option<Condition>,
    /// What the latest probe tried.
    probed_needs: Arc<PolicyNeeds>,
    probed_at: Instant,
    next_probe: Option<Instant>,
    last_warning: Option<Instant>,
}

impl Driver {
    pub fn new(
        deployment: Arc<Deployment>,
        node: Address,
        health: Arc<Health>,
        reroute: Reroute,
        queue: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            deployment,
            node,
            health,
            reroute,
            queue,
            outage: None,
            full: None,
            logged_remedy: None,
            probed_needs: Arc::default(),
            probed_at: time::now(),
            next_probe: None,
            last_warning: None,
        }
    }

    pub async fn run(mut self) {
        while !self.queue.is_closed() {
            let started = time::now();
            if let Err(error) = self.connect_and_serve().await {
                self.health.set_up(false);
                self.fail_queue();
                self.deployment.request_refresh();
                // Only a redirection can have named it, and nothing will tell when it is gone for good.
                if !self.deployment.topology.borrow().nodes().contains(&self.node) {
                    self.queue.close();
                    break;
                }
                self.full = None;
                self.begin_outage(&error, "Redis is unavailable");
            }
            // A connection that has lasted is replaced at once.
            sleep(RECONNECT_PAUSE.saturating_sub(time::now() - started)).await;
        }
        self.fail_queue();
    }

    async fn connect_and_serve(&mut self) -> Result<()> {
        let (mut connection, mode) = self.connect().await?;
        if !self.health.is_up() {
            // A node that is slower than the timeout would only open the breaker again.
            let mut question = redis::pipe();
            question.exists(self.deployment.keys.routing_key(0));
            self.health
                .wait(self.deployment.settings.timeout, connection.send(&question))
                .await??;
        }
        self.probe(&mut connection, mode).await?;
        self.deployment.connected(mode);
        self.health.set_up(true);
        self.serve(connection, mode).await
    }

    async fn connect(&self) -> Result<(Connection, Mode)> {
        let (deployment, health) = (&*self.deployment, &self.health);
        let open =
            || health.wait(STEP_TIMEOUT, Connection::to_node(&deployment.settings, &self.node));
        let mut connection = open().await??;
        if deployment.settings.url.layout == Layout::Proxy {
            return Ok((connection, Mode::Proxy));
        }
        // `INFO`, because hosted Redis often forbids `CONFIG`.
        let info =
            match health.wait(STEP_TIMEOUT, connection.send(redis::pipe().cmd("INFO"))).await? {
                Ok(mut replies) => replies.pop().unwrap_or(Value::Nil),
                Err(_) => {
                    // twemproxy hangs up on a command that it does not know. So does a Redis that ends.
                    connection = open().await??;
                    if health
                        .wait(STEP_TIMEOUT, connection.send(redis::pipe().cmd("INFO")))
                        .await?
                        .is_ok()
                    {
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
                if health.wait(STEP_TIMEOUT, asking).await?? { Mode::Single } else { Mode::Proxy }
            }
        };
        Ok((connection, mode))
    }

    /// Fails if nothing works.
    async fn probe(&mut self, connection: &mut Connection, mode: Mode) -> Result<()> {
        let needs = self.deployment.needs.load_full();
        let probe = Probe { deployment: &self.deployment, node: &self.node, mode };
        let findings = self.health.wait(STEP_TIMEOUT, probe.run(connection, &needs)).await??;
        self.set_full(findings.is_full);
        self.health.set_spans_slots(findings.is_multi_slot);
        match findings.error {
            Some(error) if !findings.any_works => bail!(error),
            Some(error) => self.begin_outage(&error.into(), "Redis fails for some budgets"),
            None => {
                self.deployment.works_for(&needs);
                if self.outage.take().is_some() {
                    tracing::info!(redis = %self.node, "Redis is back");
                }
            }
        }
        self.probed_needs = needs;
        self.probed_at = time::now();
        self.next_probe = None;
        if self.outage.is_some() || self.full.is_some() {
            self.probe_soon();
        } else if mode == Mode::Cluster && !findings.is_multi_slot {
            // It may only be that the slots which were tried are moving.
            self.next_probe = Some(self.probed_at + MULTI_SLOT_PROBE_PAUSE);
        }
        Ok(())
    }

    fn probe_soon(&mut self) {
        self.next_probe = Some(self.probed_at + PROBE_PAUSE);
    }

    /// Returns without error if the node hangs up between rounds, when no call is lost.
    async fn serve(&mut self, mut connection: Connection, mode: Mode) -> Result<()> {
        let (deployment, node) = (self.deployment.clone(), self.node.clone());
        let (mut round, mut crowded) = (Round::new(&deployment, &node, mode), false);
        loop {
            let first = tokio::select! {
                biased;
                () = connection.closed() => return Ok(()),
                () = until(self.next_probe) => {
                    Box::pin(self.probe(&mut connection, mode)).await?;
                    continue;
                }
                request = self.queue.recv() => match request { Some(request) => request, None => return Ok(()) },
            };
            if crowded {
                // More calls are likely to be in the sockets, and a round costs as much as ten calls.
                tokio::task::yield_now().await;
            }
            round.is_multi_slot = self.health.is_multi_slot();
            self.fill(&mut round, first);
            crowded = round.is_crowded() && !round.is_full();
            round.may_be_full = self.full.is_some();
            while !round.is_empty() {
                let sent = self.send(&mut connection, &mut round).await;
                sent.inspect_err(|_| round.fail(Cause::Unavailable.in_doubt()))?;
            }
            self.review(&mut round);
        }
    }

    fn fill(&mut self, round: &mut Round, first: Request) {
        let (mut next, now) = (Some(first), time::now());
        while let Some(request) = next {
            if request.expires <= now || request.is_unwanted() {
                request.fail(Cause::Overloaded.not_run());
            } else {
                round.push(request);
            }
            next = if round.is_full() { None } else { self.queue.try_recv().ok() };
        }
    }

    async fn send(&self, connection: &mut Connection, round: &mut Round<'_>) -> Result<()> {
        let (started, pipeline, calls) = (time::now(), round.pipeline(), round.calls());
        let timeout = self.deployment.settings.timeout;
        let replies = self.health.wait(timeout, connection.send(&pipeline)).await??;
        round.finish(replies, &self.reroute);
        self.deployment.metrics.batch(calls - round.calls(), time::now() - started);
        Ok(())
    }

    /// Brings on a probe if the round, or a new policy, gives cause for one.
    fn review(&mut self, round: &mut Round) {
        if round.may_be_full || !Arc::ptr_eq(&self.probed_needs, &self.deployment.needs.load()) {
            self.set_full(round.may_be_full);
            self.probe_soon();
        }
        if !round.is_multi_slot && self.health.is_multi_slot() {
            self.health.set_spans_slots(false);
            self.probe_soon();
        }
        let Some(code) = round.suspicion.take() else { return };
        self.probe_soon();
        if self.last_warning.is_none_or(|at| at + WARNING_PAUSE <= time::now()) {
            self.last_warning = Some(time::now());
            // Only the code: the rest may name a key, and a classic key holds a caller's values.
            tracing::warn!(redis = %self.node, code, "Redis answered with an error");
        }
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
            tracing::warn!(redis = %self.node, error = format!("{error:#}"), remedy, "{message}");
        }
    }

    fn fail_queue(&mut self) {
        while let Ok(request) = self.queue.try_recv() {
            request.fail(Cause::Unavailable.not_run());
        }
    }
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => sleep_until(moment).await,
        None => std::future::pending().await,
    }
}
