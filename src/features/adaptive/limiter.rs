//! Plans an adaptive item, and remembers the current limits that the stores have reported to this replica.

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
/// A limit that no call has used for this long is not shown, since it may have changed.
const SHOWN_FOR: Micros = 5 * MINUTE;

/// The last known limits, keyed by budget and by the policy's `limit`, which can differ among the rules that
/// share a budget.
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
    /// None until the store has reported it.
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
        // An override applies to one descriptor, so it must not cap a shared budget for the others.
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
        let entry = known.entry(key).or_insert_with(new);
        (entry.asked_at, entry.ceiling) = (self.clock.now(), ceiling);
        entry.limit.map(|limit| limit.min(ceiling))
    }

    pub fn learn(&self, item: &Item, reading: &Reading) {
        if let Some((adaptive, limit)) = item.features.adaptive().zip(reading.adapted_limit)
            && let Some(entry) =
                self.known.lock().get_mut(&(item.budget(), adaptive.settings.limit))
        {
            (entry.limit, entry.used) = (Some(limit.get().into()), reading.used);
        }
    }

    /// Returns the limits that calls have used recently.
    pub fn current(&self) -> Vec<AdaptiveLimit> {
        let since = self.clock.now().saturating_sub(SHOWN_FOR);
        let is_current = |entry: &&AdaptiveLimit| entry.asked_at >= since && entry.limit.is_some();
        let all = self.known.lock().values().filter(is_current).cloned().collect();
        AdaptiveLimit::latest_of(all)
    }

    pub fn write_metrics(&self, page: &mut dyn Write) -> io::Result<()> {
        let series = self.current().into_iter().filter_map(|entry| {
            let names = ["domain", "rule", "name", "owner"].into_iter().zip(entry.names());
            let labels: Vec<_> = names.map(|(name, value)| label(name, value)).collect();
            Some((labels.join(","), entry.limit?))
        });
        Page(page).add("penstock_adaptive_limit", "Where an adaptive limit stands.", series)
    }
}

impl AdaptiveLimit {
    /// Sorts limits by name. Where several have the same names, as after a reload, keeps the last one used.
    pub fn latest_of(mut all: Vec<Self>) -> Vec<Self> {
        all.sort_by(|a, b| a.names().cmp(&b.names()).then(b.asked_at.cmp(&a.asked_at)));
        all.dedup_by(|a, b| a.names() == b.names());
        all
    }

    fn names(&self) -> [&str; 4] {
        [&self.domain, &self.rule, &self.name, &self.owner]
    }
}
