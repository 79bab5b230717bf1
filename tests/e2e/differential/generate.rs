//! Seeded policies in the Go service's format, and calls that mostly meet their rules.

use fastrand::Rng;
use serde_json::{Value as Json, json};

use crate::support::client::{
    Entry, RateLimitDescriptor, RateLimitRequest,
    wire::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride,
};

const KEYS: [&str; 4] = ["user", "path", "remote_address", "x.plan"];
const VALUES: [&str; 9] = ["", "a", "ab", "axb", "/img/1", "/img/2", "10.0.0.1", "é:1|2", "A b"];
const PATTERNS: [&str; 4] = ["/img/*", "*", "a*b", "*b"];
const UNITS: [&str; 8] = ["second", "minute", "hour", "day", "week", "month", "year", "Hour"];
const NAMES: [&str; 3] = ["one", "two", "three"];

fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

fn one_in(rng: &mut Rng, times: u8) -> bool {
    rng.u8(..times) == 0
}

pub struct Policy {
    pub files: Vec<String>,
    /// The key and value at each level, for each rule.
    paths: Vec<Vec<(&'static str, &'static str)>>,
    /// Under `STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT` the services differ, on purpose, over shadow
    /// and quota limits and over a counter that one call names twice. So there are none.
    is_plain: bool,
}

impl Policy {
    pub fn new(rng: &mut Rng, variables: &str) -> Self {
        let is_plain = variables.contains("STOP_CACHE_KEY");
        let mut policy = Self { files: Vec::new(), paths: Vec::new(), is_plain };
        let rules = policy.rules(rng, &[], false);
        // A key's rules stay together, since the Go service merges files in no fixed order.
        let is_apart =
            |rule: &Json| variables.contains("MERGE_DOMAIN_CONFIG") && rule["key"] == "path";
        let (apart, rest): (Vec<_>, Vec<_>) = rules.into_iter().partition(is_apart);
        for rules in [rest, apart].into_iter().filter(|rules| !rules.is_empty()) {
            let file = json!({ "domain": "test", "descriptors": rules });
            policy.files.push(file.to_string());
        }
        policy
    }

    fn rules(
        &mut self,
        rng: &mut Rng,
        above: &[(&'static str, &'static str)],
        names_values: bool,
    ) -> Vec<Json> {
        let mut rules = Vec::new();
        for _ in 0..if above.is_empty() { rng.usize(4..10) } else { rng.usize(1..4) } {
            let value = [pick(rng, &VALUES), pick(rng, &PATTERNS), ""][rng.usize(..3)];
            let key = pick(rng, &KEYS);
            let path = [above, &[(key, value)]].concat();
            if self.paths.contains(&path) {
                continue;
            }
            self.paths.push(path.clone());
            let mut rule = json!({ "key": key, "value": value });
            for flag in ["shadow_mode", "quota_mode", "detailed_metric", "value_to_metric"] {
                if one_in(rng, 6) && !(self.is_plain && flag.ends_with("_mode")) {
                    rule[flag] = true.into();
                }
            }
            if value.contains('*') && rng.bool() && !self.is_plain {
                rule["share_threshold"] = true.into();
            }
            // The Go service loses the metadata of a rule whose statistics are named after values.
            let names_values = names_values || rule["value_to_metric"] == true;
            if one_in(rng, 2) && !names_values && rule["detailed_metric"] != true {
                rule["metadata"] =
                    json!({ key: rng.u8(..3), "nested": { "list": [value, rng.bool()] } });
            }
            if !one_in(rng, 6) {
                rule["rate_limit"] = limit(rng);
            }
            if path.len() < 3 && one_in(rng, 3) {
                rule["descriptors"] = self.rules(rng, &path, names_values).into();
            }
            rules.push(rule);
        }
        rules
    }

    pub fn call(&self, rng: &mut Rng) -> RateLimitRequest {
        let domain = match rng.u8(..100) {
            0 => "",
            1 | 2 => "other.domain",
            _ => "test",
        };
        let count = if one_in(rng, 100) { 0 } else { pick(rng, &[1, 1, 2, 2, 3, 5]) };
        let mut descriptors = Vec::<RateLimitDescriptor>::new();
        for new in (0..count).map(|_| self.descriptor(rng)) {
            // At the top of an hour, a limit of a minute and one of an hour have the same key.
            let clashes = |earlier: &RateLimitDescriptor| {
                earlier.entries == new.entries && (self.is_plain || earlier.limit != new.limit)
            };
            if !descriptors.iter().any(clashes) {
                descriptors.push(new);
            }
        }
        RateLimitRequest {
            domain: domain.into(),
            descriptors,
            hits_addend: pick(rng, &[0, 0, 0, 1, 2, 9]),
        }
    }

    fn descriptor(&self, rng: &mut Rng) -> RateLimitDescriptor {
        let mut path = self.paths[rng.usize(..self.paths.len())].clone();
        if one_in(rng, 20) {
            path.push((pick(rng, &KEYS), ""));
        }
        let mut entry = |(key, value): (&str, &str)| {
            let is_open = value.is_empty() || value.contains('*') || one_in(rng, 10);
            Entry {
                key: key.into(),
                value: if is_open { pick(rng, &VALUES) } else { value }.into(),
            }
        };
        RateLimitDescriptor {
            entries: path.into_iter().map(&mut entry).collect(),
            limit: one_in(rng, 15).then(|| RateLimitOverride {
                unit_multiplier: None,
                requests_per_unit: rng.u32(..20),
                unit: rng.i32(1..=6),
            }),
            hits_addend: one_in(rng, 8).then(|| pick(rng, &[0, 1, 3, 50])),
            is_negative_hits: false,
        }
    }
}

fn limit(rng: &mut Rng) -> Json {
    let mut limit = match one_in(rng, 10) {
        true => json!({ "unlimited": true }),
        false => json!({
            "unit": pick(rng, &UNITS),
            "requests_per_unit": pick(rng, &[0, 1, 3, 10, 30, 100, 1_000, u32::MAX]),
        }),
    };
    let name = rng.usize(..NAMES.len());
    if one_in(rng, 3) {
        limit["name"] = NAMES[name].into();
    }
    if one_in(rng, 6) {
        limit["replaces"] = json!([{ "name": NAMES[(name + 1) % NAMES.len()] }]);
    }
    if one_in(rng, 10) {
        limit["shadow_mode"] = true.into();
    }
    limit
}

/// Its keys and values are bytes, which `Debug` would print as numbers.
pub fn describe(call: &RateLimitRequest) -> String {
    let text = String::from_utf8_lossy;
    let mut lines = format!("{:?}, cost {}", text(&call.domain), call.hits_addend);
    for one in &call.descriptors {
        let entries =
            one.entries.iter().map(|entry| format!("{}={}", text(&entry.key), text(&entry.value)));
        lines += &format!(
            "\n  {:?}, cost {:?}, {:?}",
            entries.collect::<Vec<_>>(),
            one.hits_addend,
            one.limit
        );
    }
    lines
}
