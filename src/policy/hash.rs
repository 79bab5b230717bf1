//! Hashes a policy's behaviour, independently of the files or xDS resources that it came from.
//!
//! The structs are destructured without `..`, so that the compiler points out any new field.

use std::fmt::Debug;

use foldhash::HashMap;
use serde_json::Value as Json;

use super::{
    Domain, Limit, Pattern, PolicySet, Rule, Step,
    keys::KeyType,
    matching::{Branch, Level},
};

/// Returns the hash as sixteen hex digits.
pub fn hash(policy: &PolicySet) -> String {
    let of_domain = |domain: &Domain| {
        let Domain {
            name,
            headers,
            denial,
            denial_headers,
            refunds,
            keys,
            secrets,
            requests,
            root,
            live_root: _,
            id: _,
            origins: _,
        } = domain;
        let plain = digest((name, headers, denial, refunds, keys, of_level(policy, root)));
        let requests = requests.iter().map(|item| digest((name, &item.entries)));
        let secrets = secrets.declarations().map(|declaration| digest((name, declaration)));
        let own_headers = denial_headers.0.iter().map(|header| digest((name, header)));
        plain.wrapping_add(unordered(requests.chain(secrets).chain(own_headers)))
    };
    format!("{:016x}", unordered(policy.domains().iter().map(of_domain)))
}

/// `Debug` quotes text and brackets lists, so different parts never give the same bytes.
fn digest(parts: impl Debug) -> u64 {
    let hash = blake3::hash(format!("{parts:?}").as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

fn unordered(digests: impl Iterator<Item = u64>) -> u64 {
    digests.fold(0, u64::wrapping_add)
}

/// Hashes a level. Order matters only among patterns that compete for a value: those with the same key, and
/// those whose key is itself a wildcard.
fn of_level(policy: &PolicySet, level: &Level) -> u64 {
    let mut patterns_by_key = HashMap::<&str, usize>::default();
    let mut wildcard_keys = 0;
    unordered(level.branches().iter().map(|Branch { step, rule, below }| {
        let Step {
            key,
            pattern,
            share_threshold,
            value_to_metric,
            key_type,
            written,
            is_secret: _,
            origin: _,
            case_sensitive: _,
        } = &**step;
        let place = if key.contains('*') {
            wildcard_keys += 1;
            Some((wildcard_keys, 0))
        } else if matches!(pattern, Pattern::Wildcard(_) | Pattern::Regex(..)) {
            let of_key = patterns_by_key.entry(key).or_default();
            *of_key += 1;
            Some((wildcard_keys, *of_key))
        } else {
            None
        };
        let kind = match pattern {
            Pattern::Any | Pattern::Exact(_) | Pattern::Wildcard(_) => "value",
            Pattern::Cidr(..) => "cidr",
            Pattern::Regex(..) => "regex",
        };
        let rule = rule.map(|id| of_rule(policy, &policy.rules[id]));
        let below = below.as_ref().map(|below| of_level(policy, below));
        let text = step.pattern_text();
        // A path's original spelling matters, because it decides which requests an exemption applies to.
        let written = written.as_ref().filter(|_| matches!(key_type, Some(KeyType::Path { .. })));
        let plain = digest((key, kind, text, place, share_threshold, value_to_metric, rule, below));
        written.map_or(plain, |written| digest((plain, written)))
    }))
}

fn of_rule(policy: &PolicySet, rule: &Rule) -> u64 {
    let Rule {
        limits,
        replaces,
        quota_mode,
        detailed_metric,
        secrets,
        headers,
        asks_for_headers,
        denial,
        denial_headers,
        metadata,
        path,
        // These follow from the rule's place in the tree.
        id: _,
        domain: _,
        label: _,
        tag: _,
        labels_values: _,
        shares_threshold: _,
        has_groups: _,
    } = rule;
    let shows_prices =
        *asks_for_headers && limits.iter().any(|limit| limit.features.prices.is_some());
    let limits: Vec<_> = limits.iter().map(|limit| of_limit(policy, limit)).collect();
    let replaces = unordered(replaces.iter().map(|replaced| digest(&replaced.name)));
    let metadata = metadata.as_ref().map(of_object);
    let redact = path.iter().any(|step| secrets.declaration(step.key.as_bytes()) == Some(true));
    digest((limits, replaces, quota_mode, detailed_metric, redact, headers, denial, metadata))
        .wrapping_add(shows_prices.into())
        .wrapping_add(unordered(denial_headers.0.iter().map(digest)))
}

fn of_limit(policy: &PolicySet, limit: &Limit) -> u64 {
    let Limit {
        name,
        rate,
        lease,
        overdraft,
        features,
        charge,
        cost,
        shadow,
        on_store_failure,
        store,
        scope,
        // These follow from the limit's other fields, and from its place.
        public_name: _,
        override_tag: _,
        supported_stores: _,
    } = limit;
    let store = store.map(|position| &policy.stores[position].name);
    digest((name, rate, lease, features, charge, cost, shadow, on_store_failure, store, scope))
        .wrapping_add((*overdraft).into())
}

fn of_object(object: &serde_json::Map<String, Json>) -> u64 {
    unordered(object.iter().map(|(key, value)| digest((key, of_json(value)))))
}

fn of_json(value: &Json) -> u64 {
    match value {
        // xDS has only doubles, so its 1.0 is a file's 1.
        Json::Number(number) => digest(number.as_f64()),
        Json::Array(items) => digest(items.iter().map(of_json).collect::<Vec<_>>()),
        Json::Object(object) => of_object(object),
        Json::Null | Json::Bool(_) | Json::String(_) => digest(value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::{PolicySet, Source, testing::rules};

    fn of_files(files: &[(&str, &str)]) -> String {
        let source = |&(name, text): &(&str, &str)| Source { name: name.into(), text: text.into() };
        PolicySet::compile(&files.iter().map(source).collect::<Vec<_>>()).unwrap().hash
    }

    #[test]
    fn the_way_a_policy_is_written_down_makes_no_difference() {
        let a = "domain: d\ndescriptors:\n- key: a\n  value: x*\n  metadata: { n: 1, m: [2] }\n  \
                 rate_limit: { unit: minute, requests_per_unit: 5, store: one }\n";
        let b = "domain: d\ndescriptors:\n- { key: b, regex: y+, rate_limit: \
                 { unit: day, requests_per_unit: 1, store: two } }\n";
        let other = "domain: e\n";
        let usual = of_files(&[("a", a), ("b", b), ("e", other)]);
        let from_windows = format!("\u{feff}# A comment\n{a}").replace('\n', "\r\n");
        assert_eq!(usual, of_files(&[("1", other), ("2", b), ("3", &from_windows)]));
        assert_eq!(usual, of_files(&[("all", &[b, other, a].join("---\n"))]));
        let as_from_xds = r#"{"domain": "d", "descriptors": [{"key": "a", "value": "x*",
            "rate_limit": {"requests_per_unit": 5, "unit": "MINUTE", "store": "one"},
            "metadata": {"m": [2.0], "n": 1.0}}]}"#;
        assert_eq!(usual, of_files(&[("resource 0", as_from_xds), ("b", b), ("e", other)]));
        assert_ne!(usual, of_files(&[("a", a), ("b", b)]));
    }

    #[test]
    fn whatever_changes_an_answer_changes_the_hash() {
        let limits = [
            "limit: 5, per: 1d",
            "limit: 6, per: 1d",
            "limit: 5, per: 2d",
            "limit: 5, calendar: day",
            "limit: 5, calendar: day, anchor: 2026-01-01T09:00",
            "limit: 5, calendar: day, timezone: Asia/Tokyo",
            "limit: 5, per: 1d, name: n",
            "limit: 5, per: 1d, budget: n",
            "limit: 5, per: 1d, store: n",
            "limit: 5, per: 1d, cost: 2",
            "limit: 5, per: 1d, cost: { a: 2 }",
            "limit: 5, per: 1d, block: 1h",
            "limit: 5, per: 1d, shadow_mode: true",
            "limit: 5, per: 1d, on_store_failure: closed",
        ];
        let limits = limits.map(|limit| {
            format!("- {{ key: k, rate_limit: {{ algorithm: fixed_window, {limit} }} }}")
        });
        let trees = [
            "- { key: k, rate_limit: { algorithm: concurrency, limit: 5, hold: 1m, fair: k } }",
            "- { key: k, rate_limit: { algorithm: concurrency, limit: 5, hold: 1m, fair: k, weight: 2 } }",
            "- { key: k, rate_limit: { algorithm: concurrency, limit: 5, hold: 1m, fair: k, adaptive: { latency: 1s } } }",
            "- { key: k, value: 10.0.0.0/8 }",
            "- { key: k, value: 10.0.0.0/8 }\nrequests: [{ k: $address }]",
            "- { key: k, cidr: 10.0.0.0/8 }",
            "- { key: k, regex: 10.0.0.0/8 }",
            "- { key: k, value: 'a*' }\n- { key: k, value: '*b' }",
            "- { key: k, value: '*b' }\n- { key: k, value: 'a*' }",
            "- { key: 'k*' }\n- { key: k, value: 'a*' }",
            "- { key: k, value: 'a*' }\n- { key: 'k*' }",
            "- { key: k }\n- { key: j }",
            "- { key: k }\n- { key: j }\nkeys: { k: { secret: true } }",
            "- { key: k, descriptors: [{ key: j }] }",
        ];
        let all = limits.iter().map(String::as_str).chain(trees);
        let hashes: foldhash::HashSet<_> = all.map(|text| rules(text).hash).collect();
        assert_eq!(hashes.len(), limits.len() + trees.len());
    }
}
