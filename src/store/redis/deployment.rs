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
    topology::{Scout, Topology},
    url::{Address, Layout},
};
use crate::{
    telemetry::{Outage, StoreMetrics},
    time::{self, Clock, Micros},
};

const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// However often the topology is doubted.
const SURVEY_PAUSE: Duration = Duration::from_millis(50);

pub struct Deployment {
    pub(super) settings: RedisSettings,
    pub(super) keys: KeyFormat,
    pub(super) metrics: StoreMetrics,
    pub(super) topology: watch::Sender<Topology>,
    doubts: Notify,
    /// Follows Redis's, which may be days from this machine's.
    clock: Mutex<Clock>,
    /// The nodes whose settings have been warned of.
    warned: Mutex<Vec<Address>>,
}

impl Deployment {
    /// Returns once the first attempt to learn the topology has ended, either way.
    pub async fn start(settings: RedisSettings, metrics: StoreMetrics) -> Arc<Self> {
        let is_fixed = settings.url.layout == Layout::Single;
        let fixed = settings.url.seeds.first().filter(|_| is_fixed).cloned();
        let deployment = Arc::new(Self {
            topology: watch::Sender::new(fixed.map(Topology::single).unwrap_or_default()),
            keys: KeyFormat::new(&settings.key_prefix),
            doubts: Notify::new(),
            clock: Mutex::new(Clock::anchored()),
            warned: Mutex::default(),
            settings,
            metrics,
        });
        if !is_fixed {
            let mut survey = Survey { scout: Scout::new(deployment.settings.clone()), lost: None };
            survey.run(&deployment, false).await;
            let own = deployment.clone();
            tokio::spawn(async move {
                loop {
                    sleep(SURVEY_PAUSE).await;
                    let doubted = timeout(SURVEY_INTERVAL, own.doubts.notified()).await.is_ok();
                    survey.run(&own, doubted).await;
                }
            });
        }
        deployment
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.settings.url.layout == Layout::Cluster
    }

    pub(super) fn set_clock(&self, wall: Micros) {
        *self.clock.lock() = Clock::Anchored { wall, at: time::now() };
    }

    pub(super) fn now(&self) -> Micros {
        #[cfg(test)]
        self.clock.lock().clone_from(&self.settings.clock);
        self.clock.lock().now()
    }

    /// Asks for the topology to be looked at now.
    pub(super) fn doubt(&self) {
        self.doubts.notify_one();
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

struct Survey {
    scout: Scout,
    /// Held while no node is known.
    lost: Option<Outage>,
}

impl Survey {
    async fn run(&mut self, deployment: &Deployment, doubted: bool) {
        let known = deployment.topology.borrow().clone();
        match self.scout.look(&known, doubted).await {
            Ok(found) if found != known => {
                let nodes: Vec<_> = found.nodes().into_iter().map(Address::to_string).collect();
                tracing::info!(primaries = nodes.join(","), "Redis has a new layout");
                deployment.topology.send_replace(found);
                self.lost = None;
            }
            Err(error) if known.0.is_empty() && self.lost.is_none() => {
                tracing::warn!(error = format!("{error:#}"), "Redis is unavailable");
                self.lost = Some(deployment.metrics.outage());
            }
            Err(error) => tracing::debug!(error = format!("{error:#}"), "cannot survey Redis"),
            Ok(_) => {}
        }
    }
}
