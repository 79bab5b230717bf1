//! Makes the limiter decide as the Go service does: with its Redis keys, calendar months and other options.

use std::{num::NonZeroU16, ops::Range, sync::Arc};

use anyhow::Result;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::{Environment, stats::Stats, stores::PER_SECOND};
use crate::{
    algorithm::Action,
    features::calendars::Calendar,
    limiter::{Decision, Matched, Quirks, Request, RuleCounters},
    policy::{Entry, Limit, PolicySet, Rule},
    store::{Call, ClassicKey, Item, Location, StoreId, StoreSettings},
    time::{Clock, Micros, SECOND},
};

/// The most keys that Redis is probed with. There is one for each domain and store.
const MAX_SAMPLE_KEYS: usize = 64;

pub struct GoQuirks {
    /// `CACHE_KEY_PREFIX`, unless the Go service's keys are turned off.
    key_prefix: Option<String>,
    per_second_store: Option<StoreId>,
    calendar_month: Option<Calendar>,
    stops_increment: bool,
    all_quota: bool,
    clock: Clock,
    stats: Arc<Stats>,
}

impl GoQuirks {
    pub fn new(env: &Environment, stats: Arc<Stats>, stores: &[StoreSettings]) -> Result<Self> {
        // `--shadow` must not charge the Go service's counters. `SHADOW_MODE` does charge them, as in Go.
        let has_redis = matches!(&stores[0].location, Location::Redis(redis) if !redis.is_shadow);
        let classic_keys = env.flag_or("PENSTOCK_CLASSIC_KEYS", true)? && has_redis;
        let calendar_month = env.flag("USE_CALENDAR_MONTH_RATE_LIMIT")?;
        Ok(Self {
            key_prefix: classic_keys.then(|| env.text("CACHE_KEY_PREFIX", "")),
            per_second_store: stores
                .iter()
                .position(|store| store.name == PER_SECOND)
                .map(StoreId::at),
            calendar_month: Calendar::parse("month in UTC").filter(|_| calendar_month),
            stops_increment: env.flag("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")?,
            all_quota: env.flag("QUOTA_MODE")?,
            clock: Clock::anchored(),
            stats,
        })
    }

    /// Applies the Go service's options to the item of a classic limit, and returns the item's window.
    fn plan_classic(&self, item: &mut Item) -> Range<Micros> {
        let (params, now) = (&mut item.check.params, self.clock.now());
        let mut window = now - now % params.period..now - now % params.period + params.period;
        if let Some(month) =
            self.calendar_month.as_ref().filter(|month| month.period() == params.period)
        {
            (params.boundaries, window) = (month.boundaries(now), month.window(now));
        }
        if self.stops_increment && params.action == Action::ChargeAlways {
            params.action = Action::ChargeOverrun;
        }
        if item.place.store == StoreId::DEFAULT {
            item.place.store = self.store_for(params.period);
        }
        window
    }

    fn store_for(&self, period: Micros) -> StoreId {
        self.per_second_store.filter(|_| period == SECOND).unwrap_or(StoreId::DEFAULT)
    }

    fn plan_quotas(&self, request: &Request, decision: &Decision, call: &mut Call) {
        // A descriptor with no limit counts as a quota that passed, so the call passes.
        let one_passes =
            decision.descriptors.iter().any(|one| one.limits.is_empty() && !one.unlimited);
        for ((number, matched), asked) in (1..).zip(&decision.descriptors).zip(&request.descriptors)
        {
            for Item { check, .. } in
                call.items[matched.limits.clone()].iter_mut().filter(|_| !asked.refund)
            {
                check.quota = NonZeroU16::new(number);
                check.params.shadow |= one_passes;
            }
        }
    }
}

impl Quirks for GoQuirks {
    fn policy_loaded(&self, policy: &PolicySet) -> Box<dyn RuleCounters> {
        Box::new(self.stats.of_policy(policy))
    }

    fn policy_refused(&self) {
        self.stats.refused_policy();
    }

    fn sample_keys(&self, policy: &PolicySet) -> Vec<(StoreId, ClassicKey)> {
        let Some(prefix) = &self.key_prefix else { return Vec::new() };
        let mut samples = IndexMap::new();
        for rule in &policy.rules {
            let [limit] = &*rule.limits else { continue };
            if limit.is_classic() && limit.store.is_none() && samples.len() < MAX_SAMPLE_KEYS {
                let store = self.store_for(limit.rate.period);
                samples.entry((store, &rule.domain)).or_insert_with(|| {
                    let parts = [rule.path[0].key.as_bytes(), b"penstock-probe"].into_iter();
                    (store, ClassicKey::new(prefix, rule.domain.as_bytes(), parts, 0..0))
                });
            }
        }
        samples.into_values().collect()
    }

    fn plan(&self, request: &Request, decision: &Decision, call: &mut Call) {
        for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            for index in matched.limits.clone() {
                let limit = &decision.limits[index].limit;
                if !limit.is_classic()
                    || limit.features.hold.is_some()
                    || limit.features.is_pausable
                {
                    continue;
                }
                let item = &mut call.items[index];
                let window = self.plan_classic(item);
                if let Some(prefix) =
                    self.key_prefix.as_ref().filter(|_| is_shared_with_go(limit, matched))
                {
                    let rule =
                        matched.rule.filter(|_| asked.rate.is_none() || matched.ignored_override);
                    let parts = keys_and_values(&asked.entries, rule);
                    item.use_classic_key(ClassicKey::new(prefix, &request.domain, parts, window));
                }
            }
        }
        if self.all_quota {
            self.plan_quotas(request, decision, call);
        }
    }

    /// Makes a descriptor that a call repeats show the count after its own hits, not after the whole call.
    fn conclude(&self, call: &Call, decision: &mut Decision) {
        if call.items.len() == 1 {
            return;
        }
        let mut charged_later = HashMap::<_, u64>::default();
        for (item, applied) in call.items.iter().zip(&mut decision.limits).rev() {
            if item.place.classic_key.is_none() || !applied.is_measured() {
                continue;
            }
            let (later, reading) =
                (charged_later.entry(item.key).or_default(), &mut applied.reading);
            if *later > 0 {
                reading.used = reading.used.saturating_sub(*later);
                reading.remaining = applied.limit.rate.limit.saturating_sub(reading.used);
            }
            *later = later.saturating_add(if reading.charged { applied.cost } else { 0 });
        }
    }
}

/// Whether a limit can use the Go service's Redis key. That key cannot tell a rule's several limits or named
/// budgets apart, and has no room for a block. The Go service loads no such rule anyway.
fn is_shared_with_go(limit: &Limit, matched: &Matched) -> bool {
    let is_alone = matched.parts().next().is_some_and(|(_, limits)| limits.len() == 1);
    is_alone && limit.has_plain_budget() && limit.features.block.is_none()
}

/// Returns the parts of the Go service's key. Under `share_threshold`, the pattern replaces the value.
fn keys_and_values<'a>(
    entries: &'a [Entry],
    rule: Option<&'a Rule>,
) -> impl Iterator<Item = &'a [u8]> {
    entries.iter().enumerate().flat_map(move |(position, entry)| {
        let pattern = rule.and_then(|rule| rule.path[position].shared_pattern());
        [&entry.key[..], pattern.map_or(&entry.value[..], str::as_bytes)]
    })
}
