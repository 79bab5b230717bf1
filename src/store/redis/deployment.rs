//! What every thread knows of one Redis deployment.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use redis::InfoDict;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{
    RedisSettings,
    connection::Connection,
    keys::KeyFormat,
    topology::{Discovery, Topology},
    url::{Address, Layout},
};
use crate::{
    telemetry::{Outage, StoreMetrics},
    time::{self, Clock, Micros},
};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// However often a refresh is asked for.
const REFRESH_PAUSE: Duration = Duration::from_millis(50);

pub struct Deployment {
    pub(super) settings: RedisSettings,
    pub(super) keys: KeyFormat,
    pub(super) metrics: StoreMetrics,
    pub(super) topology: watch::Sender<Topology>,
    refresh_wanted: Notify,
    /// Follows Redis's, which may be days from this machine's.
    clock: Mutex<Clock>,
    /// The nodes whose settings have been warned of.
    warned: Mutex<Vec<Address>>,
}

impl Deployment {
    pub fn new(settings: RedisSettings, metrics: StoreMetrics) -> Result<Arc<Self>> {
        settings.check_files()?;
        let fixed = settings.url.seeds.first().filter(|_| settings.url.layout == Layout::Single);
        let topology = fixed.cloned().map(Topology::single).unwrap_or_default();
        Ok(Arc::new(Self {
            topology: watch::Sender::new(topology),
            keys: KeyFormat::new(&settings.key_prefix),
            refresh_wanted: Notify::new(),
            clock: Mutex::new(Clock::anchored()),
            warned: Mutex::default(),
            settings,
            metrics,
        }))
    }

    /// Returns once the first attempt to learn the topology has ended, either way.
    pub(super) async fn follow_topology(self: Arc<Self>) {
        if self.settings.url.layout == Layout::Single {
            return;
        }
        let mut refresher =
            Refresher { discovery: Discovery::new(self.settings.clone()), outage: None };
        refresher.refresh(&self, false).await;
        tokio::spawn(async move {
            loop {
                sleep(REFRESH_PAUSE).await;
                let wanted = timeout(REFRESH_INTERVAL, self.refresh_wanted.notified()).await;
                refresher.refresh(&self, wanted.is_ok()).await;
            }
        });
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.settings.url.layout == Layout::Cluster
    }

    pub(super) fn set_clock(&self, wall: Micros) {
        *self.clock.lock() = Clock::Anchored { wall, at: time::now() };
    }

    pub(super) fn now(&self) -> Micros {
        self.settings.clock.as_ref().map_or_else(|| self.clock.lock().now(), Clock::now)
    }

    /// Appends a script's last argument: see `lua/clock.lua`.
    pub(super) fn write_clock(&self, command: &mut redis::Cmd) {
        command.arg(self.settings.clock.as_ref().map_or(0, Clock::now));
    }

    /// Says that the topology is not working, so that it is looked up again now.
    pub(super) fn request_refresh(&self) {
        self.refresh_wanted.notify_one();
    }

    /// Refuses a node that is not what the URL says, and warns of settings that undo a promise.
    pub(super) async fn inspect(&self, node: &Address, connection: &mut Connection) -> Result<()> {
        // `INFO`, because hosted Redis often forbids `CONFIG`.
        let Ok(info) = connection.query::<InfoDict>(&redis::cmd("INFO")).await else {
            return Ok(());
        };
        match info.get::<String>("redis_mode").or_else(|| info.get("server_mode")).as_deref() {
            Some("cluster") if !self.is_cluster() => {
                bail!("this is a Cluster node: use redis+cluster://")
            }
            Some("sentinel") => bail!("this is a sentinel: use redis+sentinel://"),
            _ => {}
        }
        let policy = info.get::<String>("maxmemory_policy").filter(|name| name != "noeviction");
        let (mut warned, topology) = (self.warned.lock(), self.topology.borrow());
        warned.retain(|address| topology.nodes().contains(address));
        if let Some(policy) = policy.filter(|_| !warned.contains(node)) {
            warned.push(node.clone());
            let cause = "at maxmemory this eviction policy silently resets budgets: use noeviction";
            tracing::warn!(redis = %node, policy, "{cause}");
        }
        Ok(())
    }
}

/// Keeps a deployment's topology up to date.
struct Refresher {
    discovery: Discovery,
    /// Held while no node is known.
    outage: Option<Outage>,
}

impl Refresher {
    async fn refresh(&mut self, deployment: &Deployment, after_error: bool) {
        let known = deployment.topology.borrow().clone();
        match self.discovery.look_up(&known, after_error).await {
            Ok(found) if found != known => {
                let nodes: Vec<_> = found.nodes().into_iter().map(Address::to_string).collect();
                tracing::info!(primaries = nodes.join(","), "Redis has a new layout");
                deployment.topology.send_replace(found);
                self.outage = None;
            }
            Err(error) if known.ranges.is_empty() && self.outage.is_none() => {
                tracing::warn!(error = format!("{error:#}"), "Redis is unavailable");
                self.outage = Some(deployment.metrics.outage());
            }
            Err(error) => {
                tracing::debug!(error = format!("{error:#}"), "cannot refresh Redis's layout")
            }
            Ok(_) => {}
        }
    }
}
