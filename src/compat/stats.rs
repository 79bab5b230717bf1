//! Keeps the Go service's statistics, under its names and counted as it counts them.

use std::{
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::RwLock;
use regex::Regex;
use tonic::{Code, Status};

use crate::{
    limiter::{Applied, Decision, Descriptor, Request, RuleCounters, Rules},
    policy::{Entry, PolicySet, Rule},
    telemetry::shown,
};

/// The most names made from callers' values. Further ones are counted under their rule, or under `other`.
const MAX_NAMED_BY_CALLERS: usize = 10_000;
const MAX_MILLISECONDS: usize = 10_000;

/// The counters of a rule, in the order in which `add_hits` fills them.
const OF_RULES: &[&str] =
    &["total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode"];
/// The one counter of a domain that is not in the policy.
const OF_DOMAINS: &[&str] = &["domain_not_found"];

/// The counters that belong to no rule or domain.
struct ServiceCounters {
    requests: Counter,
    policy_loaded: Counter,
    policy_refused: Counter,
    global_shadow: Counter,
    store_errors: Counter,
    service_errors: Counter,
}

impl ServiceCounters {
    fn new(tags: &str) -> Self {
        let counter = |name: &str| Counter::new(format!("{name}{tags}"));
        Self {
            requests: counter("ratelimit_server.ShouldRateLimit.total_requests"),
            policy_loaded: counter("ratelimit.service.config_load_success"),
            policy_refused: counter("ratelimit.service.config_load_error"),
            global_shadow: counter("ratelimit.service.global_shadow_mode"),
            store_errors: counter("ratelimit.service.call.should_rate_limit.redis_error"),
            service_errors: counter("ratelimit.service.call.should_rate_limit.service_error"),
        }
    }

    fn all(&self) -> [&Counter; 6] {
        [
            &self.requests,
            &self.policy_loaded,
            &self.policy_refused,
            &self.global_shadow,
            &self.store_errors,
            &self.service_errors,
        ]
    }
}

pub struct Counter {
    pub name: String,
    pub count: AtomicU64,
    /// The counter's Prometheus series, computed on first use. None inside if the mapping drops it.
    pub series: OnceLock<Option<Box<Exposed>>>,
}

/// A counter's series, as the Prometheus page writes it.
pub struct Exposed {
    /// The name, and then any labels in braces.
    pub text: Box<str>,
    pub scale: f64,
}

impl Counter {
    fn new(name: String) -> Self {
        Self { name, count: AtomicU64::new(0), series: OnceLock::new() }
    }

    fn has_counted(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    fn add(&self, amount: u64) {
        self.count.fetch_add(amount, Relaxed);
    }
}

/// Counters whose names differ only in their endings: [`OF_RULES`] or [`OF_DOMAINS`].
type Family = Arc<[Counter]>;

/// The counters that are above zero. It holds no lock, so a slow reader delays no call.
pub struct Counted<'s> {
    families: Vec<Family>,
    service: &'s ServiceCounters,
}

impl Counted<'_> {
    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Counter> {
        let of_families = self.families.iter().flat_map(|family| family.iter());
        of_families.chain(self.service.all()).filter(|counter| counter.has_counted())
    }
}

pub struct PolicyCounters {
    stats: Arc<Stats>,
    /// By the rule's id.
    by_rule: Vec<Family>,
}

impl RuleCounters for PolicyCounters {
    fn count(&self, request: &Request, decision: &Decision) {
        let (Some(domain), stats) = (decision.domain, &self.stats) else { return };
        for (descriptor, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            let Some(applied) =
                decision.tightest_of(matched).filter(|limit| limit.is_measured() && !limit.refund)
            else {
                continue;
            };
            let named = caller_key(&domain.name, matched.rule, descriptor)
                .and_then(|key| stats.named_by_caller(&key, OF_RULES));
            match named.as_ref().or(matched.rule.map(|rule| &self.by_rule[rule.id])) {
                Some(counters) => stats.add_hits(counters, applied),
                None => {
                    let other = format!("{}.other", sanitize(&domain.name));
                    let counters =
                        stats.get_or_create(&mut stats.families.write(), other, OF_RULES);
                    stats.add_hits(&counters, applied);
                }
            }
        }
    }
}

pub struct Stats {
    near_limit_ratio: f32,
    /// `EXTRA_TAGS`, formatted as the suffix of every name.
    tags: String,
    service: ServiceCounters,
    families: RwLock<HashMap<String, Family>>,
    named_by_callers: AtomicUsize,
    /// Calls, by the whole milliseconds that they took.
    pub response_times: Box<[AtomicU64]>,
}

impl Stats {
    pub fn new(near_limit_ratio: f32, mut tags: Vec<(String, String)>) -> Self {
        tags.sort();
        let tags: String = tags
            .iter()
            .map(|(key, value)| format!(".__{key}={}", value.replace(['.', ':', '|'], "_")))
            .collect();
        Self {
            near_limit_ratio,
            service: ServiceCounters::new(&tags),
            tags,
            families: RwLock::default(),
            named_by_callers: AtomicUsize::new(0),
            response_times: (0..=MAX_MILLISECONDS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    pub fn response_time_name(&self) -> String {
        format!("ratelimit_server.ShouldRateLimit.response_time{}", self.tags)
    }

    /// Returns a new policy's counters. Surviving rules, and names from callers' values, keep their counts.
    pub fn of_policy(self: &Arc<Self>, policy: &PolicySet) -> PolicyCounters {
        self.service.policy_loaded.add(1);
        let keys: Vec<_> = policy.rules.iter().map(|rule| sanitize(&key_of(rule, None))).collect();
        let mut families = self.families.write();
        // Drop the counters that no policy in use holds, unless they have counted something.
        families
            .retain(|_, all| Arc::strong_count(all) > 1 || all.iter().any(Counter::has_counted));
        let by_rule = keys.into_iter().map(|key| self.get_or_create(&mut families, key, OF_RULES));
        PolicyCounters { stats: self.clone(), by_rule: by_rule.collect() }
    }

    pub fn refused_policy(&self) {
        self.service.policy_refused.add(1);
    }

    /// Calls `show` with each counter that is above zero, and its count.
    pub fn each(&self, mut show: impl FnMut(&Counter, u64)) {
        self.counted().iter().for_each(|counter| show(counter, counter.count.load(Relaxed)));
    }

    pub fn counted(&self) -> Counted<'_> {
        let has_counted = |family: &&Family| family.iter().any(Counter::has_counted);
        let mut families: Vec<_> =
            self.families.read().values().filter(has_counted).cloned().collect();
        families.sort_unstable_by(|a, b| self.stem_of(a).cmp(self.stem_of(b)));
        Counted { families, service: &self.service }
    }

    /// What the names of a family's counters start with.
    fn stem_of<'f>(&self, family: &'f Family) -> &'f [u8] {
        let name = family[0].name.as_bytes();
        let untagged = &name[..name.len() - self.tags.len()];
        &untagged[..memchr::memrchr(b'.', untagged).unwrap_or(0)]
    }

    pub fn count(
        &self,
        rules: &Rules,
        request: &Request,
        decision: Result<&Decision, &Status>,
        took: Duration,
    ) {
        self.service.requests.add(1);
        self.response_times[(took.as_millis() as usize).min(MAX_MILLISECONDS)]
            .fetch_add(1, Relaxed);
        let decision = match decision {
            Ok(decision) => decision,
            Err(status) if status.code() == Code::Unavailable && rules.loaded_at.is_some() => {
                return self.service.store_errors.add(1);
            }
            Err(_) => return self.service.service_errors.add(1),
        };
        if decision.waived {
            self.service.global_shadow.add(1);
        }
        if decision.domain.is_none() {
            let other =
                || self.get_or_create(&mut self.families.write(), "other".into(), OF_DOMAINS);
            let counters = self
                .named_by_caller(&shown(&request.domain, false), OF_DOMAINS)
                .unwrap_or_else(other);
            counters.iter().for_each(|counter| counter.add(request.descriptors.len() as u64));
        }
        rules.drop_in_counters.as_ref().inspect(|counters| counters.count(request, decision));
    }

    fn add_hits(&self, counters: &[Counter], applied: &Applied) {
        let limit = applied.limit.rate.quota();
        let hits = applied.cost.min(1 << 40);
        let reading = &applied.reading;
        let near_threshold = (limit as f32 * self.near_limit_ratio).floor() as u64;
        // The Go service's count includes denied hits, so add any that were not charged here.
        let after = reading.used + if reading.charged || reading.fits { 0 } else { hits };
        let before = after.saturating_sub(hits);
        let within_limit = if reading.fits { hits } else { 0 };
        let near_limit = after.min(limit).saturating_sub(near_threshold.max(before));
        let over_limit = if reading.fits { 0 } else { after.saturating_sub(limit.max(before)) };
        let shadow_mode = if applied.limit.shadow { over_limit } else { 0 };
        let amounts = [hits, within_limit, near_limit, over_limit, shadow_mode];
        for (counter, amount) in counters.iter().zip(amounts).filter(|(_, amount)| *amount > 0) {
            counter.add(amount);
        }
    }

    /// The counters under a name that holds a caller's values. None once there are too many such names.
    fn named_by_caller(&self, key: &str, endings: &[&str]) -> Option<Family> {
        let key = sanitize(key);
        if let Some(family) = self.families.read().get(&key) {
            return Some(family.clone());
        }
        let has_room = self.named_by_callers.fetch_add(1, Relaxed) < MAX_NAMED_BY_CALLERS;
        has_room.then(|| self.get_or_create(&mut self.families.write(), key, endings))
    }

    fn get_or_create(
        &self,
        families: &mut HashMap<String, Family>,
        key: String,
        endings: &[&str],
    ) -> Family {
        let make = |key: &String| {
            let name = |ending| format!("ratelimit.service.rate_limit.{key}.{ending}{}", self.tags);
            endings.iter().map(name).map(Counter::new).collect()
        };
        families.entry(key).or_insert_with_key(make).clone()
    }
}

/// Returns a rule's name in statistics, `domain.key_value.key`, with a caller's values if it asks.
pub fn key_of(rule: &Rule, entries: Option<&[Entry]>) -> String {
    let mut key = rule.domain.to_string();
    for (position, step) in rule.path.iter().enumerate() {
        let caller_entries = entries
            .filter(|_| (rule.detailed_metric || step.value_to_metric) && !step.share_threshold);
        let value = match caller_entries {
            Some(entries) => {
                shown(&entries[position].value, is_declared(rule, &entries[position].key))
            }
            None if is_declared(rule, step.key.as_bytes()) => step.shown_pattern(),
            None => step.pattern_text().into(),
        };
        let always_joined =
            caller_entries.is_some() && rule.detailed_metric && !rule.shares_threshold;
        key.extend([
            ".",
            &step.key,
            if value.is_empty() && !always_joined { "" } else { "_" },
            &value,
        ]);
    }
    key
}

/// Whether the policy declares the key secret. One that is secret only by its name is shown, as in Go.
fn is_declared(rule: &Rule, key: &[u8]) -> bool {
    rule.secrets.declaration(key) == Some(true)
}

fn caller_key(domain: &str, rule: Option<&Rule>, descriptor: &Descriptor) -> Option<String> {
    if descriptor.rate.is_none() {
        let rule = rule.filter(|rule| rule.labels_values)?;
        return Some(key_of(rule, Some(&descriptor.entries)));
    }
    let part = |Entry { key, value, .. }: &Entry| {
        format!(
            ".{}{}{}",
            shown(key, false),
            if value.is_empty() { "" } else { "_" },
            shown(value, rule.is_some_and(|rule| is_declared(rule, key)))
        )
    };
    Some(domain.to_owned() + &descriptor.entries.iter().take(8).map(part).collect::<String>())
}

/// Replaces `:`, `|` and the dots of IPv4 addresses, as the Go service does. Control characters go
/// too: with a line feed, a caller could write a StatsD line of its own.
fn sanitize(key: &str) -> String {
    static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}").expect("the pattern is valid")
    });
    let key = key.replace(|c: char| c == ':' || c == '|' || c.is_control(), "_");
    ADDRESS.replace_all(&key, |found: &regex::Captures| found[0].replace('.', "_")).into_owned()
}
