//! Plans an adaptive item, and remembers the limits that the stores have given this replica.

use std::io::{self, Write};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::store::AdaptiveCheck;
use crate::{
    algorithm::Reading,
    limiter::owner,
    policy::{Limit, Owners, Rule},
    store::{BudgetId, Item},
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

    /// None unless the limit is adaptive.
    pub fn plan(
        &self,
        item: &Item,
        limit: &Limit,
        rule: &Rule,
        owners: &Owners,
    ) -> Option<AdaptiveCheck> {
        let mut settings = limit.features.adaptive.filter(|_| limit.rate.limit > 0)?;
        // An override is one descriptor's, and must not cap a budget for the others that share it.
        if !limit.has_plain_budget() {
            settings.limit = limit.rate.limit;
        }
        let new = || AdaptiveLimit {
            domain: rule.domain.to_string(),
            rule: rule.label.to_string(),
            name: limit.public_name.to_string(),
            owner: owner::name(owners, limit, &rule.secrets),
            ..AdaptiveLimit::default()
        };
        let last_limit = self.recall((item.budget(), settings.limit), limit.rate.limit, new);
        Some(AdaptiveCheck { settings, sample: None, last_limit })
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
        if let Some((adaptive, limit)) = item.features.adaptive().zip(reading.adapted_limit)
            && let Some(own) = self.known.lock().get_mut(&(item.budget(), adaptive.settings.limit))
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
