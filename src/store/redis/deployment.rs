//! The state of one Redis deployment that all threads share: its topology, its clock and its health.

pub mod mode;
mod scheme;
pub mod topology;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use redis::InfoDict;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use self::{
    mode::Mode,
    topology::{Discovery, Topology},
};
use super::{
    RedisSettings, errors,
    keys::{self, KeyFormat},
    replicas::Replicas,
    settings::url::{Address, Layout},
};
use crate::{
    policy::PARTITIONS,
    store::PolicyNeeds,
    telemetry::{Condition, StoreMetrics},
    time::{self, Clock, Instant, Micros},
};

const FULL_WARNING_PAUSE: Duration = Duration::from_secs(60);
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest time between refreshes, however often one is requested.
const REFRESH_PAUSE: Duration = Duration::from_millis(50);

pub struct Deployment {
    pub(super) settings: RedisSettings,
    pub overrides_key: String,
    pub keys: KeyFormat,
    pub(super) metrics: StoreMetrics,
    pub(super) topology: watch::Sender<Topology>,
    pub(super) needs: ArcSwap<PolicyNeeds>,
    pub(super) replicas: Replicas,
    refresh_wanted: Notify,
    /// For a `redis://` URL, whether the latest connection found a single server rather than a proxy.
    is_single: AtomicBool,
    /// How many connections have been made. A new connection may reach a server that has different data.
    connections: AtomicU64,
    has_worked: AtomicBool,
    has_refused: AtomicBool,
    /// Set if Redis does not let scripts call `TIME`.
    uses_own_clock: AtomicBool,
    warned_of_no_room: Mutex<Option<Instant>>,
    /// Tracks Redis's clock, which may differ from the local one by days.
    clock: Mutex<Clock>,
    /// The nodes whose eviction policy has already caused a warning.
    warned: Mutex<Vec<Address>>,
    /// For each node, how a thread whose connection to it has failed tells the other threads.
    failures: Mutex<HashMap<Address, watch::Sender<()>>>,
}

impl Deployment {
    pub fn new(settings: RedisSettings, metrics: StoreMetrics) -> Result<Arc<Self>> {
        settings.check_files()?;
        let fixed = settings.url.seeds.first().filter(|_| settings.url.layout.is_one_address());
        let topology = fixed.cloned().map(Topology::single).unwrap_or_default();
        Ok(Arc::new(Self {
            topology: watch::Sender::new(topology),
            keys: KeyFormat::new(&settings.own_prefix()),
            overrides_key: KeyFormat::new(&settings.key_prefix).special(0, "overrides"),
            needs: ArcSwap::default(),
            replicas: Replicas::new(),
            refresh_wanted: Notify::new(),
            is_single: AtomicBool::new(true),
            connections: AtomicU64::new(0),
            has_worked: AtomicBool::new(false),
            has_refused: AtomicBool::new(false),
            uses_own_clock: AtomicBool::new(false),
            warned_of_no_room: Mutex::default(),
            clock: Mutex::new(Clock::anchored()),
            warned: Mutex::default(),
            failures: Mutex::default(),
            settings,
            metrics,
        }))
    }

    /// Keeps the topology up to date in the background. Returns after the first lookup, even if it fails.
    pub(super) async fn follow_topology(self: Arc<Self>) {
        if self.settings.url.layout.is_one_address() {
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

    pub(super) fn mode(&self) -> Mode {
        match self.settings.url.layout {
            Layout::Cluster => Mode::Cluster,
            Layout::Single | Layout::Sentinel { .. } if self.is_single.load(Relaxed) => {
                Mode::Single
            }
            _ => Mode::Proxy,
        }
    }

    pub(super) fn connected(&self, mode: Mode) {
        self.connections.fetch_add(1, Relaxed);
        let was_single = self.is_single.swap(mode == Mode::Single, Relaxed);
        if was_single && mode == Mode::Proxy && self.settings.url.layout == Layout::Single {
            tracing::warn!(
                store = self.metrics.name,
                "{} does not show itself to be a single server, so it is used as redis+proxy:// is, \
                 which batches less. If it is one, allow INFO",
                self.settings.url
            );
        }
    }

    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    /// Returns a partition whose keys are on the node, or 0 if there is none.
    pub(super) fn partition_on(&self, node: &Address) -> usize {
        self.partitions_on(node).next().unwrap_or(0)
    }

    pub(super) fn partitions_on(&self, node: &Address) -> impl Iterator<Item = usize> {
        (0..PARTITIONS).filter(move |&partition| {
            let (topology, slot) = (self.topology.borrow(), keys::slot_of_partition(partition));
            topology.ranges.iter().any(|(slots, owner)| owner == node && slots.contains(&slot))
        })
    }

    /// Notes a successful probe. One made before the first policy was loaded does not prove that Redis works.
    pub(super) fn works_for(&self, needs: &PolicyNeeds) {
        self.has_refused.store(false, Relaxed);
        self.has_worked.fetch_or(needs.has_policy, Relaxed);
    }

    /// Notes an error. If a retry cannot fix it, returns the advice for the operator.
    pub(super) fn note_error(&self, error: &anyhow::Error) -> Option<&'static str> {
        errors::remedy(error).inspect(|_| self.has_refused.store(true, Relaxed))
    }

    /// Returns a better error if the URL is wrong about TLS or names no Redis, which otherwise looks like an outage.
    pub(super) async fn diagnose(&self, node: &Address, error: anyhow::Error) -> anyhow::Error {
        if self.has_worked.load(Relaxed) || errors::remedy(&error).is_some() {
            return error;
        }
        scheme::mismatch(node, &self.settings).await.unwrap_or(error)
    }

    pub(super) fn is_misconfigured(&self) -> bool {
        self.has_refused.load(Relaxed) && !self.has_worked.load(Relaxed)
    }

    pub(super) fn set_clock(&self, wall: Micros) {
        *self.clock.lock() = Clock::Anchored { wall, at: time::now() };
    }

    pub(super) fn use_own_clock(&self) {
        if !self.uses_own_clock.swap(true, Relaxed) {
            tracing::warn!(
                store = self.metrics.name,
                "{} does not let scripts call TIME, so each replica's own clock is used: keep them \
                 within a second of each other and of Redis's",
                self.settings.url
            );
        }
    }

    /// Returns the time to use in place of Redis's, or `None` if scripts read Redis's clock.
    fn own_time(&self) -> Option<Micros> {
        // The system clock is read each time, so that corrections such as NTP's take effect.
        let wall = || self.uses_own_clock.load(Relaxed).then(|| Clock::anchored().now());
        self.settings.clock.as_ref().map(Clock::now).or_else(wall)
    }

    pub(super) fn now(&self) -> Micros {
        self.own_time().unwrap_or_else(|| self.clock.lock().now())
    }

    /// The time to pass to a script, or 0 if the script should read Redis's clock.
    pub(super) fn script_time(&self) -> Micros {
        self.own_time().unwrap_or(0)
    }

    /// Asks for the topology to be looked up again at once, because the known one is not working.
    pub(super) fn request_refresh(&self) {
        self.refresh_wanted.notify_one();
    }

    /// Returns a signal that changes whenever any thread's working connection to the node fails.
    pub(super) fn watch_failures(&self, node: &Address) -> watch::Receiver<()> {
        let mut signals = self.failures.lock();
        signals.retain(|_, signal| !signal.is_closed());
        signals.entry(node.clone()).or_default().subscribe()
    }

    pub(super) fn note_failure(&self, node: &Address) {
        if let Some(signal) = self.failures.lock().get(node) {
            signal.send_replace(());
        }
    }

    pub(super) fn warn_of_no_room(&self, node: &Address) {
        let mut warned = self.warned_of_no_room.lock();
        if warned.is_none_or(|at| at + FULL_WARNING_PAUSE <= time::now()) {
            *warned = Some(time::now());
            let remedy = "raise maxmemory, or add shards";
            tracing::warn!(store = self.metrics.name, redis = %node, remedy, "Redis is full: new budgets are decided locally");
        }
    }

    /// Warns once for each node whose eviction policy could silently reset budgets.
    pub(super) fn warn_of_settings(&self, node: &Address, info: &InfoDict) {
        let policy = info.get::<String>("maxmemory_policy").filter(|name| name != "noeviction");
        let (mut warned, topology) = (self.warned.lock(), self.topology.borrow());
        warned.retain(|address| topology.nodes().contains(address));
        if let Some(policy) = policy.filter(|_| !warned.contains(node)) {
            warned.push(node.clone());
            let cause = "at maxmemory this eviction policy silently resets budgets: use noeviction";
            tracing::warn!(store = self.metrics.name, redis = %node, policy, "{cause}");
        }
    }
}

/// Keeps a deployment's topology up to date.
struct Refresher {
    discovery: Discovery,
    /// Held while no node is known.
    outage: Option<Condition>,
}

impl Refresher {
    async fn refresh(&mut self, deployment: &Deployment, after_error: bool) {
        let known = deployment.topology.borrow().clone();
        match self.discovery.look_up(&known, after_error).await {
            Ok(found) if found != known => {
                let nodes: Vec<_> = found.nodes().into_iter().map(Address::to_string).collect();
                tracing::info!(
                    store = deployment.metrics.name,
                    primaries = nodes.join(","),
                    "Redis has a new layout"
                );
                deployment.topology.send_replace(found);
                self.outage = None;
            }
            Err(error) if known.ranges.is_empty() => {
                let error = deployment.diagnose(&deployment.settings.url.seeds[0], error).await;
                let was_misconfigured = deployment.is_misconfigured();
                let remedy = deployment.note_error(&error);
                if self.outage.is_none() || was_misconfigured != deployment.is_misconfigured() {
                    tracing::warn!(
                        store = deployment.metrics.name,
                        error = format!("{error:#}"),
                        remedy,
                        "Redis is unavailable"
                    );
                    self.outage = Some(deployment.metrics.outage(format!("{error:#}"), remedy));
                }
            }
            Err(error) => {
                tracing::debug!(error = format!("{error:#}"), "cannot refresh Redis's layout")
            }
            Ok(_) => {}
        }
    }
}
