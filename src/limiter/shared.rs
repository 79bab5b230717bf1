//! What every thread's limiter has in common.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use metrics::{counter, gauge};
use parking_lot::Mutex;

use super::{
    Decision, Request, arrears::Arrears, denial_cache::DenialCache, leases::Leases,
    overrides::Overrides, queueing::Queueing,
};
use crate::{
    policy::{FailureAnswer, PolicySet},
    store::{Call, MemoryStore},
    telemetry::{Metrics, PolicyStats, Top, Tracer},
    time::{self, Clock, Instant},
};

/// The seam through which drop-in mode decides otherwise.
pub trait Quirks: Send + Sync {
    /// Gives what is kept beside a policy that has loaded.
    fn loaded(&self, policy: &PolicySet) -> Box<dyn Any + Send + Sync>;
    fn refused(&self);
    /// Has the last word on a planned call.
    fn plan(&self, request: &Request, decision: &Decision, call: &mut Call);
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub on_store_failure: FailureAnswer,
    /// Decide and count as usual, but deny and delay nothing.
    pub shadow: bool,
    /// Lines a second for each rule.
    pub denial_log_rate: u64,
    /// Budgets in memory.
    pub max_keys: usize,
    pub max_reservations: usize,
    /// Calls waiting in leaky buckets.
    pub max_held: usize,
    /// Calls in the denial cache; 0 turns it off.
    pub denial_cache_size: usize,
    /// Callers that each thread tracks in each of its lists, each minute; 0 turns that off.
    pub top_size: usize,
}

impl Settings {
    /// With no bounds and no extras.
    pub const OFFLINE: Self = Self {
        on_store_failure: FailureAnswer::Open,
        shadow: false,
        denial_log_rate: 0,
        max_keys: usize::MAX,
        max_reservations: usize::MAX,
        max_held: usize::MAX,
        denial_cache_size: 0,
        top_size: 0,
    };
}

/// A policy and its counts. A decision sees one of these from start to finish.
pub struct Rules {
    pub policy: PolicySet,
    pub stats: PolicyStats,
    /// None until the first policy arrives.
    pub loaded_at: Option<Instant>,
    pub annex: Box<dyn Any + Send + Sync>,
}

pub struct Shared {
    rules: ArcSwap<Rules>,
    pub(super) settings: Settings,
    pub(super) clock: Clock,
    pub metrics: Metrics,
    pub top: Top,
    /// Why the policy as last given is not in force.
    pub reload_error: Mutex<Option<String>>,
    pub tracer: Option<Tracer>,
    pub quirks: Option<Arc<dyn Quirks>>,
    /// The store when there is no Redis, and otherwise where `local` answers are decided.
    pub memory: Arc<MemoryStore>,
    /// How many replicas were last known to share the store.
    pub replicas: AtomicU64,
    pub queueing: Queueing,
    pub overrides: Overrides,
    pub(super) leases: Leases,
    pub(super) denials: DenialCache,
    pub(super) arrears: Arrears,
}

impl Shared {
    /// With no policy yet.
    pub fn new(settings: Settings, clock: Clock, metrics: Metrics) -> Self {
        let policy = PolicySet::default();
        let stats = PolicyStats::new(&policy, None);
        Self {
            rules: ArcSwap::from_pointee(Rules {
                policy,
                stats,
                loaded_at: None,
                annex: Box::new(()),
            }),
            top: Top::default(),
            reload_error: Mutex::default(),
            tracer: None,
            quirks: None,
            memory: Arc::new(MemoryStore::new(
                settings.max_keys,
                settings.max_reservations,
                clock.clone(),
            )),
            replicas: AtomicU64::new(1),
            queueing: Queueing::new(settings.max_held),
            overrides: Overrides::default(),
            leases: Leases::default(),
            denials: DenialCache::new(settings.denial_cache_size),
            arrears: Arrears::default(),
            settings,
            clock,
            metrics,
        }
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// Budgets are untouched, since they are named by what they are and not by their rule.
    pub fn replace_policy(&self, policy: PolicySet) -> Arc<Rules> {
        let earlier = self.rules();
        let stats = PolicyStats::new(&policy, Some((&earlier.policy, &earlier.stats)));
        let annex = self.quirks.as_ref().map_or(Box::new(()) as _, |quirks| quirks.loaded(&policy));
        self.rules.swap(Arc::new(Rules { policy, stats, loaded_at: Some(time::now()), annex }))
    }

    /// Drops what has lapsed from memory.
    pub fn sweep(&self) {
        self.memory.sweep();
        self.denials.sweep(self.clock.now());
    }

    /// The metrics page. `more` may record further series.
    pub fn render_metrics(&self, more: impl FnOnce()) -> String {
        let rules = self.rules();
        rules.stats.render(&rules.policy)
            + &self.metrics.render(|| {
                gauge!("penstock_replicas").set(self.replicas.load(Relaxed) as f64);
                gauge!("penstock_overrides").set(self.overrides.len() as f64);
                gauge!("penstock_leased_units").set(self.leases.units() as f64);
                gauge!("penstock_held_calls").set(self.queueing.held() as f64);
                gauge!("penstock_memory_keys").set(self.memory.keys() as f64);
                counter!("penstock_memory_evictions_total").absolute(self.memory.evicted());
                more();
            })
    }
}
