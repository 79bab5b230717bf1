//! The state that all threads' limiters share.

use std::{io, sync::Arc};

use arc_swap::ArcSwap;
use metrics::{counter, gauge};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Decision, Request, chain, queueing::Queueing, watchlist::Watchlist};
use crate::{
    access::Domains,
    features::{adaptive::KnownLimits, overrides, reservations},
    policy::{FailureAnswer, Limit, PolicySet, Problem, StoreName},
    store::{Call, Catalog, ClassicKey, MemoryBounds, PolicyNeeds, StoreId},
    telemetry::{LogCap, Metrics, PolicyStats, Top, TopReport, Tracer, hide_secrets, shown},
    time::{self, Clock, Instant},
};

/// Hooks through which drop-in mode imitates envoyproxy/ratelimit.
pub trait Quirks: Send + Sync {
    fn policy_loaded(&self, policy: &PolicySet) -> Box<dyn RuleCounters>;
    fn policy_refused(&self);
    /// Returns samples of the keys that the policy's classic limits will use, with their stores.
    fn sample_keys(&self, policy: &PolicySet) -> Vec<(StoreId, ClassicKey)>;
    /// May change a call after it has been planned.
    fn plan(&self, request: &Request, decision: &Decision, call: &mut Call);
    /// May change the figures of a decision.
    fn conclude(&self, call: &Call, decision: &mut Decision);
}

/// Drop-in mode's counters for the rules of one policy.
pub trait RuleCounters: Send + Sync {
    fn count(&self, request: &Request, decision: &Decision);
}

#[derive(Clone, Copy)]
pub struct Settings {
    /// The default for limits that set none. If this is None too, the default depends on the store.
    pub on_store_failure: Option<FailureAnswer>,
    /// Decide and count as usual, but deny and delay nothing.
    pub shadow: bool,
    /// The most denials that are logged per second for each rule.
    pub denial_log_rate: u64,
    pub memory: MemoryBounds,
    /// The most calls that can wait in leaky buckets.
    pub max_held: usize,
    /// The most calls in the denial cache; 0 turns it off.
    pub denial_cache_size: usize,
    /// How many callers each thread tracks per list and per minute; 0 turns tracking off.
    pub top_size: usize,
}

impl Settings {
    /// Settings for offline tools: no bounds, and no denial cache, denial log or caller tracking.
    pub const OFFLINE: Self = Self {
        on_store_failure: None,
        shadow: false,
        denial_log_rate: 0,
        memory: MemoryBounds::NONE,
        max_held: usize::MAX,
        denial_cache_size: 0,
        top_size: 0,
    };
}

/// A policy and its counters. A decision uses the same one from start to finish.
// Aligned so that the policy shares no cache line with the `Arc`'s reference count, which every call changes.
#[repr(align(128))]
pub struct Rules {
    pub policy: PolicySet,
    pub stats: PolicyStats,
    /// None until the first policy arrives.
    pub loaded_at: Option<Instant>,
    pub drop_in_counters: Option<Box<dyn RuleCounters>>,
    /// The id of each of the policy's `stores`.
    store_ids: Vec<StoreId>,
}

impl Rules {
    pub fn store_of(&self, limit: &Limit) -> StoreId {
        limit.store.map_or(StoreId::DEFAULT, |index| self.store_ids[index])
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReloadError {
    pub text: String,
    #[serde(skip)]
    pub file: Option<Arc<str>>,
    /// The domains that keep their last good limits. `None` if all do.
    pub domains: Option<Vec<String>>,
    /// The domains of the team that owns the file.
    pub team_domains: Vec<String>,
}

impl ReloadError {
    /// Returns what a user of these domains may see of it. Of an error that holds back every domain, a user
    /// who is bound to some is told only that.
    pub fn text_for(&self, domains: &Domains) -> Option<&str> {
        match &self.domains {
            _ if domains.is_all() => Some(&self.text),
            Some(held) => {
                let mut concerned = held.iter().chain(&self.team_domains);
                concerned.any(|domain| domains.has(domain)).then_some(&self.text)
            }
            None => Some("the whole policy is refused"),
        }
    }
}

pub struct Shared {
    rules: ArcSwap<Rules>,
    pub settings: Settings,
    pub clock: Clock,
    pub metrics: Metrics,
    pub top: Top,
    pub(super) watchlist: Watchlist,
    /// What the latest reload refused.
    pub reload_errors: Mutex<Vec<ReloadError>>,
    /// Why the latest callers file was refused, if it was.
    pub callers_error: Mutex<Option<String>>,
    pub tracer: Option<Tracer>,
    pub quirks: Option<Arc<dyn Quirks>>,
    pub catalog: Arc<Catalog>,
    pub queueing: Queueing,
    pub adaptive_limits: KnownLimits,
    pub unpriced_log_cap: LogCap,
    pub anchor_log_cap: LogCap,
    pub gate_log_cap: LogCap,
    pub refusal_log_cap: LogCap,
    // Each of the tables below is used only by its own module, on every thread.
    pub(super) chain: chain::Tables,
    /// One table for each store, in the catalog's order.
    pub overrides: Vec<overrides::Table>,
    pub reservations: Arc<reservations::Retries>,
}

impl Shared {
    /// Starts with an empty policy.
    pub fn new(settings: Settings, catalog: Catalog, clock: Clock, metrics: Metrics) -> Self {
        let policy = PolicySet::default();
        let stats = PolicyStats::new(&policy, None);
        let rules =
            Rules { policy, stats, loaded_at: None, drop_in_counters: None, store_ids: Vec::new() };
        Self {
            rules: ArcSwap::from_pointee(rules),
            top: Top::default(),
            watchlist: Watchlist::default(),
            reload_errors: Mutex::default(),
            callers_error: Mutex::default(),
            tracer: None,
            quirks: None,
            overrides: catalog.stores.iter().map(|_| overrides::Table::default()).collect(),
            chain: chain::Tables::new(catalog.stores.len(), settings.denial_cache_size, &clock),
            catalog: Arc::new(catalog),
            queueing: Queueing::new(settings.max_held),
            adaptive_limits: KnownLimits::new(clock.clone()),
            unpriced_log_cap: LogCap::default(),
            anchor_log_cap: LogCap::default(),
            gate_log_cap: LogCap::default(),
            refusal_log_cap: LogCap::default(),

            reservations: Arc::new(reservations::Retries::new(settings.memory.reservations)),
            settings,
            clock,
            metrics,
        }
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// Returns this replica's lists of callers and limits.
    pub fn top_report(&self) -> TopReport {
        let rules = self.rules();
        let mut report = TopReport { limits: rules.stats.limits.recent(), ..self.top.unranked() };
        // The lists outlast a reload, which may make a key secret.
        for caller in report.lists().into_iter().flatten() {
            let secrets = rules.policy.secrets_of(&caller.domain);
            hide_secrets(&mut caller.descriptor, |key| secrets.covers(key));
        }
        self.watchlist.add_to(&mut report, &rules.policy, self.clock.now());
        report.ranked()
    }

    /// Starts a new minute for those lists.
    pub fn rotate_top(&self) {
        self.top.rotate();
        self.rules().stats.limits.rotate();
        self.watchlist.remove_expired(self.clock.now());
    }

    /// What a limit answers when its store fails. Ledgers default to `closed`, so no usage goes unbilled.
    pub fn failure_answer(&self, limit: &Limit, store: StoreId) -> FailureAnswer {
        let is_billed = self.catalog.get(store).has_ledger;
        let usual = if is_billed { FailureAnswer::Closed } else { FailureAnswer::Open };
        limit.on_store_failure.or(self.settings.on_store_failure).unwrap_or(usual)
    }

    /// Installs a policy, and returns the previous rules. Budgets keep their state, since their keys do not
    /// depend on which rule uses them.
    pub fn replace_policy(&self, policy: PolicySet) -> Result<Arc<Rules>, Problem> {
        let store_ids = self.stores_of(&policy)?;
        self.announce_needs(&policy, &store_ids);
        let earlier = self.rules();
        Ok(self.rules.swap(Arc::new(Rules {
            stats: PolicyStats::new(&policy, Some((&earlier.policy, &earlier.stats))),
            drop_in_counters: self.quirks.as_ref().map(|quirks| quirks.policy_loaded(&policy)),
            loaded_at: Some(time::now()),
            store_ids,
            policy,
        })))
    }

    /// Returns the id of each of the policy's stores. Fails if this server lacks one, or one cannot keep its limits.
    pub fn stores_of(&self, policy: &PolicySet) -> Result<Vec<StoreId>, Problem> {
        let find = |StoreName { name, origin }: &StoreName| {
            self.catalog.id_of(name).ok_or_else(|| {
                origin.problem(format!("this server has no store {name:?}: add --store {name}=URL"))
            })
        };
        let store_ids: Vec<_> = policy.stores.iter().map(find).collect::<Result<_, _>>()?;
        if !self.catalog.is_offline() {
            self.check_stores(policy, &store_ids)?;
        }
        Ok(store_ids)
    }

    fn check_stores(&self, policy: &PolicySet, store_ids: &[StoreId]) -> Result<(), Problem> {
        for rule in &policy.rules {
            for limit in &*rule.limits {
                let store =
                    self.catalog.get(limit.store.map_or(StoreId::DEFAULT, |at| store_ids[at]));
                let unsupported = limit.supported_stores.why_unsupported(store.backend.kind());
                if let Some((cause, step)) = unsupported.zip(rule.path.last()) {
                    let (limit, store) = (&limit.public_name, &store.name);
                    return Err(step
                        .origin
                        .problem(format!("the store {store:?} cannot keep {limit}: {cause}")));
                }
            }
        }
        Ok(())
    }

    fn announce_needs(&self, policy: &PolicySet, store_ids: &[StoreId]) {
        let stores = &self.catalog.stores;
        let mut needs: Vec<_> = stores
            .iter()
            .map(|_| PolicyNeeds { has_policy: true, ..PolicyNeeds::default() })
            .collect();
        for limit in policy.rules.iter().flat_map(|rule| &*rule.limits) {
            let store = limit.store.map_or(StoreId::DEFAULT, |index| store_ids[index]);
            let (kinds, kind) = (&mut needs[store.position()].kinds, limit.rate.algorithm.kind());
            kinds.extend((!kinds.contains(&kind)).then_some(kind));
        }
        for (store, key) in self.quirks.iter().flat_map(|quirks| quirks.sample_keys(policy)) {
            needs[store.position()].classic_keys.push(key);
        }
        stores.iter().zip(needs).for_each(|(store, needs)| store.backend.prepare_for(needs));
    }

    /// Writes the metrics page. `more` may record further series.
    pub fn write_metrics(&self, page: &mut dyn io::Write, more: impl FnOnce()) -> io::Result<()> {
        let (rules, memory) = (self.rules(), &self.catalog.memory);
        rules.stats.write(page, &rules.policy)?;
        self.adaptive_limits.write_metrics(page)?;
        let of_process = self.metrics.render(|| {
            if rules.loaded_at.is_some() {
                gauge!("penstock_policy_info", "hash" => rules.policy.hash.clone()).set(1);
            }
            for file in self.reload_errors.lock().iter().filter_map(|error| error.file.as_deref()) {
                gauge!("penstock_config_broken_file", "file" => label_value(file)).set(1);
            }
            for store in &self.catalog.stores {
                store.metrics.record_gauges(store.replicas());
            }
            let overrides: usize = self.overrides.iter().map(overrides::Table::len).sum();
            gauge!("penstock_overrides").set(overrides as f64);
            gauge!("penstock_leased_units").set(self.chain.leased_units() as f64);
            gauge!("penstock_held_calls").set(self.queueing.held() as f64);
            gauge!("penstock_memory_keys").set(memory.keys() as f64);
            gauge!("penstock_waiting_writes").set(self.reservations.len() as f64);
            counter!("penstock_memory_evictions_total").absolute(memory.evicted());
            more();
        });
        page.write_all(of_process.as_bytes())
    }
}

/// The exporter does not escape a backslash that comes before a quote or another backslash.
fn label_value(text: &str) -> String {
    shown(text.as_bytes(), false).replace('\\', "\\\\")
}
