//! The Go service's statistics: its names, and its arithmetic.

use std::{
    collections::BTreeMap,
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

use super::mapper::Series;
use crate::{
    limiter::{Applied, Decision, Descriptor, Request, Rules},
    policy::{Entry, PolicySet, Rule},
    telemetry::shown,
};

/// Names made from callers' values. Later ones count under their rule, or under `other`.
const MAX_NAMED_BY_CALLERS: usize = 10_000;
const MAX_MILLISECONDS: usize = 10_000;

const OF_RULES: &[&str] =
    &["total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode"];
const OF_DOMAINS: &[&str] = &["domain_not_found"];
const OF_SERVICE: &[&str] = &[
    "ratelimit_server.ShouldRateLimit.total_requests",
    "ratelimit.service.config_load_success",
    "ratelimit.service.config_load_error",
    "ratelimit.service.global_shadow_mode",
    "ratelimit.service.call.should_rate_limit.redis_error",
    "ratelimit.service.call.should_rate_limit.service_error",
];

#[derive(Clone, Copy)]
enum Event {
    Request,
    PolicyLoaded,
    PolicyRefused,
    Waived,
    StoreError,
    ServiceError,
}

pub struct Counter {
    pub name: String,
    pub count: AtomicU64,
    /// What the Prometheus mapping makes of it, worked out once.
    pub series: OnceLock<Option<Series>>,
}

type Family = Arc<[Counter]>;

/// Each rule's counters, by its id.
pub struct RuleCounters(Vec<Family>);

pub struct Stats {
    near_limit_ratio: f32,
    /// `EXTRA_TAGS`, as they end each name.
    tags: String,
    service: Family,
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
            service: family("", OF_SERVICE, &tags),
            tags,
            families: RwLock::default(),
            named_by_callers: AtomicUsize::new(0),
            response_times: (0..=MAX_MILLISECONDS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    pub fn response_time_name(&self) -> String {
        format!("ratelimit_server.ShouldRateLimit.response_time{}", self.tags)
    }

    /// Rules that remain keep their counts, and so do the names that callers made under them.
    pub fn of_policy(&self, policy: &PolicySet) -> RuleCounters {
        self.note(Event::PolicyLoaded);
        let keys: Vec<_> = policy.rules.iter().map(|rule| sanitize(&key_of(rule, None))).collect();
        let mut families = self.families.write();
        // Those of the policy before last, if nothing holds or has used them.
        families.retain(|_, all| {
            Arc::strong_count(all) > 1 || all.iter().any(|one| one.count.load(Relaxed) > 0)
        });
        RuleCounters(keys.into_iter().map(|key| self.enter(&mut families, key, OF_RULES)).collect())
    }

    pub fn refused_policy(&self) {
        self.note(Event::PolicyRefused);
    }

    /// The counters that have counted, in order of name.
    pub fn each(&self, mut show: impl FnMut(&Counter, u64)) {
        let families: BTreeMap<_, _> =
            self.families.read().iter().map(|(key, all)| (key.clone(), all.clone())).collect();
        for counter in families.values().chain([&self.service]).flat_map(|all| all.iter()) {
            Some(counter.count.load(Relaxed))
                .filter(|&count| count > 0)
                .inspect(|&count| show(counter, count));
        }
    }

    pub fn count(
        &self,
        rules: &Rules,
        request: &Request,
        decision: Result<&Decision, &Status>,
        took: Duration,
    ) {
        self.note(Event::Request);
        self.response_times[(took.as_millis() as usize).min(MAX_MILLISECONDS)]
            .fetch_add(1, Relaxed);
        let decision = match decision {
            Ok(decision) => decision,
            Err(status) if status.code() == Code::Unavailable && rules.loaded_at.is_some() => {
                return self.note(Event::StoreError);
            }
            Err(_) => return self.note(Event::ServiceError),
        };
        if decision.waived {
            self.note(Event::Waived);
        }
        let Some(domain) = decision.domain else {
            let other = || self.enter(&mut self.families.write(), "other".into(), OF_DOMAINS);
            let counters = self
                .named_by_caller(&shown(&request.domain, false), OF_DOMAINS)
                .unwrap_or_else(other);
            counters[0].count.fetch_add(request.descriptors.len() as u64, Relaxed);
            return;
        };
        let by_rule = rules.annex.downcast_ref::<RuleCounters>();
        for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            let Some(applied) =
                decision.tightest_of(matched).filter(|one| one.is_measured() && !one.refund)
            else {
                continue;
            };
            let named = caller_key(&domain.name, matched.rule, asked)
                .and_then(|key| self.named_by_caller(&key, OF_RULES));
            match named.as_ref().or(matched.rule.zip(by_rule).map(|(rule, all)| &all.0[rule.id])) {
                Some(counters) => self.add_hits(counters, applied),
                None => {
                    let other = format!("{}.other", sanitize(&domain.name));
                    self.add_hits(
                        &self.enter(&mut self.families.write(), other, OF_RULES),
                        applied,
                    );
                }
            }
        }
    }

    fn add_hits(&self, counters: &[Counter], applied: &Applied) {
        let (limit, hits, reading) =
            (applied.limit.rate.quota(), applied.cost.min(1 << 40), &applied.reading);
        let near = (limit as f32 * self.near_limit_ratio).floor() as u64;
        let after = reading.used + if reading.charged || reading.fits { 0 } else { hits };
        let before = after.saturating_sub(hits);
        let over = if reading.fits { 0 } else { after.saturating_sub(limit.max(before)) };
        let near = after.min(limit).saturating_sub(near.max(before));
        let amounts = [
            hits,
            if reading.fits { hits } else { 0 },
            near,
            over,
            if applied.limit.shadow { over } else { 0 },
        ];
        for (counter, amount) in counters.iter().zip(amounts).filter(|(_, amount)| *amount > 0) {
            counter.count.fetch_add(amount, Relaxed);
        }
    }

    fn named_by_caller(&self, key: &str, endings: &[&str]) -> Option<Family> {
        let key = sanitize(key);
        if let Some(family) = self.families.read().get(&key) {
            return Some(family.clone());
        }
        let has_room = self.named_by_callers.fetch_add(1, Relaxed) < MAX_NAMED_BY_CALLERS;
        has_room.then(|| self.enter(&mut self.families.write(), key, endings))
    }

    fn enter(
        &self,
        families: &mut HashMap<String, Family>,
        key: String,
        endings: &[&str],
    ) -> Family {
        let make = |key: &String| {
            family(&format!("ratelimit.service.rate_limit.{key}."), endings, &self.tags)
        };
        families.entry(key).or_insert_with_key(make).clone()
    }

    fn note(&self, event: Event) {
        self.service[event as usize].count.fetch_add(1, Relaxed);
    }
}

fn family(start: &str, endings: &[&str], tags: &str) -> Family {
    let counter = |ending| Counter {
        name: format!("{start}{ending}{tags}"),
        count: AtomicU64::new(0),
        series: OnceLock::new(),
    };
    endings.iter().map(counter).collect()
}

/// `domain.key_value.key`, with a caller's values where the rule asks for them.
pub fn key_of(rule: &Rule, entries: Option<&[Entry]>) -> String {
    let mut key = rule.domain.to_string();
    for (position, step) in rule.path.iter().enumerate() {
        let own = entries
            .filter(|_| (rule.detailed_metric || step.value_to_metric) && !step.share_threshold);
        let value = own.map_or(step.pattern_text().into(), |entries| {
            shown(&entries[position].value, rule.redact)
        });
        let always_joined = own.is_some() && rule.detailed_metric && !rule.shares_threshold;
        key.extend([
            ".",
            &step.key,
            if value.is_empty() && !always_joined { "" } else { "_" },
            &value,
        ]);
    }
    key
}

fn caller_key(domain: &str, rule: Option<&Rule>, asked: &Descriptor) -> Option<String> {
    if asked.rate.is_none() {
        let rule = rule.filter(|rule| rule.labels_values)?;
        return Some(key_of(rule, Some(&asked.entries)));
    }
    let redact = rule.is_some_and(|rule| rule.redact);
    let part = |Entry { key, value }: &Entry| {
        format!(
            ".{}{}{}",
            shown(key, false),
            if value.is_empty() { "" } else { "_" },
            shown(value, redact)
        )
    };
    Some(domain.to_owned() + &asked.entries.iter().take(8).map(part).collect::<String>())
}

/// As the Go service does it; and a control character would start a StatsD line of the caller's own.
fn sanitize(key: &str) -> String {
    static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}").expect("the pattern is valid")
    });
    let key = key.replace(|c: char| c == ':' || c == '|' || c.is_control(), "_");
    ADDRESS.replace_all(&key, |found: &regex::Captures| found[0].replace('.', "_")).into_owned()
}
