//! Puts an item in its pool, and remembers the adaptive limits that the stores have given this replica.

use std::{
    io::{self, Write},
    sync::Arc,
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::owner;
use crate::{
    algorithm::{Adaptive, Reading},
    policy::{Limit, Owners, Rule},
    store::{BudgetId, Item, Pool, Tenant},
    telemetry::{Page, label},
    time::{Clock, MINUTE, Micros},
};

const MAX_KNOWN: usize = 4_096;
const EVICTION_SAMPLE: usize = 8;
/// A limit that no call has asked about for so long is not shown, since it may have moved.
const SHOWN_FOR: Micros = 5 * MINUTE;

/// By budget and [`Adaptive::limit`], which differs among the rules that share one.
pub struct KnownLimits {
    known: Mutex<IndexMap<(BudgetId, u64), AdaptiveLimit, RandomState>>,
    clock: Clock,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AdaptiveLimit {
    pub domain: String,
    pub rule: String,
    pub name: String,
    pub owner: String,
    /// None until the store has told it.
    pub limit: Option<u64>,
    pub used: u64,
    pub ceiling: u64,
    pub asked_at: Micros,
}

impl KnownLimits {
    pub fn new(clock: Clock) -> Self {
        Self { known: Mutex::default(), clock }
    }

    /// What an item under this limit asks of its pool. None if the limit has none.
    pub fn pool_for(
        &self,
        item: &Item,
        limit: &Limit,
        rule: &Rule,
        owners: &Owners,
    ) -> Option<Arc<Pool>> {
        let rules = limit.pool.as_ref()?;
        let tenant = (rules.fair.as_ref())
            .map(|fair| Tenant { key: owners.tenant_key(fair, item.key), weight: fair.weight });
        // An override is one descriptor's, and must not cap a budget for the others that share it.
        let adaptive = rules.adaptive.map(|own| match limit.has_plain_budget() {
            true => own,
            false => Adaptive { limit: limit.rate.limit, ..own },
        });
        let adaptive = adaptive.filter(|_| limit.rate.limit > 0);
        let last_limit = adaptive.and_then(|adaptive| {
            self.recall((item.budget(), adaptive.limit), limit.rate.limit, || AdaptiveLimit {
                domain: rule.domain.to_string(),
                rule: rule.label.to_string(),
                name: limit.public_name.to_string(),
                owner: owner::name(owners, limit, &rule.secrets),
                limit: None,
                used: 0,
                ceiling: 0,
                asked_at: 0,
            })
        });
        Some(Arc::new(Pool { tenant, adaptive, sample: None, last_limit }))
    }

    fn recall(
        &self,
        key: (BudgetId, u64),
        ceiling: u64,
        new: impl FnOnce() -> AdaptiveLimit,
    ) -> Option<u64> {
        let mut known = self.known.lock();
        if known.len() >= MAX_KNOWN && !known.contains_key(&key) {
            let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..MAX_KNOWN));
            let stalest = sample.min_by_key(|&index| known[index].asked_at)?;
            known.swap_remove_index(stalest);
        }
        let own = known.entry(key).or_insert_with(new);
        (own.asked_at, own.ceiling) = (self.clock.now(), ceiling);
        own.limit.map(|limit| limit.min(ceiling))
    }

    pub fn learn(&self, item: &Item, reading: &Reading) {
        if let Some((adaptive, limit)) = item.adaptive().zip(reading.adapted_limit)
            && let Some(own) = self.known.lock().get_mut(&(item.budget(), adaptive.limit))
        {
            (own.limit, own.used) = (Some(limit.get().into()), reading.used);
        }
    }

    /// Those in use.
    pub fn current(&self) -> Vec<AdaptiveLimit> {
        let since = self.clock.now().saturating_sub(SHOWN_FOR);
        let is_current = |own: &&AdaptiveLimit| own.asked_at >= since && own.limit.is_some();
        let all = self.known.lock().values().filter(is_current).cloned().collect();
        AdaptiveLimit::latest_of(all)
    }

    pub fn write_metrics(&self, page: &mut dyn Write) -> io::Result<()> {
        let series = self.current().into_iter().filter_map(|own| {
            let names = ["domain", "rule", "name", "owner"].into_iter().zip(own.names());
            let labels: Vec<_> = names.map(|(name, value)| label(name, value)).collect();
            Some((labels.join(","), own.limit?))
        });
        Page(page).add("penstock_adaptive_limit", "Where an adaptive limit stands.", series)
    }
}

impl AdaptiveLimit {
    /// In order of name. Of two that go by the same names, as after a reload, the later.
    pub fn latest_of(mut all: Vec<Self>) -> Vec<Self> {
        all.sort_by(|a, b| a.names().cmp(&b.names()).then(b.asked_at.cmp(&a.asked_at)));
        all.dedup_by(|a, b| a.names() == b.names());
        all
    }

    fn names(&self) -> [&str; 4] {
        [&self.domain, &self.rule, &self.name, &self.owner]
    }
}
