//! `/v1/rules`: lists the policy's rules, with this replica's decision counts.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

use serde_json::{Value as Json, json};

use super::bounds;
use crate::{
    access::Domains,
    limiter::{Rules, Shared},
    policy::Rule,
    store::{NamedStore, StoreId},
    telemetry::Decisions,
    time::{self, SECOND},
};

/// Writes the rules as JSON. If there are more than `most`, it writes only the busiest.
pub fn write_rules(
    out: &mut dyn Write,
    shared: &Shared,
    domains: &Domains,
    most: usize,
) -> io::Result<()> {
    let rules = shared.rules();
    let policy = describe_policy(shared, &rules, domains);
    write!(out, r#"{{"policy":{policy},"rules":["#)?;
    let mut all: Vec<_> =
        rules.policy.rules.iter().filter(|rule| domains.has(&*rule.domain)).collect();
    if all.len() > most {
        all.sort_by_cached_key(|rule| Reverse(rules.stats.decisions(rule).total()));
    }
    for (place, rule) in all.into_iter().take(most).enumerate() {
        let comma = if place == 0 { "" } else { "," };
        write!(out, "{comma}{}", describe_rule(rule, rules.stats.decisions(rule)))?;
    }
    let store = describe_store(shared.catalog.get(StoreId::DEFAULT));
    let stores: Json = shared.catalog.stores.iter().map(describe_store).collect();
    let version = json!(env!("CARGO_PKG_VERSION"));
    writeln!(out, r#"],"store":{store},"stores":{stores},"version":{version}}}"#)
}

pub fn describe_policy(shared: &Shared, rules: &Rules, domains: &Domains) -> Json {
    json!({
        "ageSeconds": rules.loaded_at.map(|at| time::micros(time::now() - at) / SECOND),
        "hash": rules.loaded_at.map(|_| &rules.policy.hash),
        "reloadError": bounds::reload_errors(shared, domains),
        "callersError": shared.callers_error.lock().as_ref().filter(|_| domains.is_all()),
        "rules": rules.policy.rules.iter().filter(|rule| domains.has(&*rule.domain)).count(),
    })
}

fn describe_rule(rule: &Rule, decisions: Decisions) -> Json {
    let Decisions { allowed, denied, shadow_denied, degraded } = decisions;
    let limits = rule.limits.iter().map(|limit| {
        json!({ "name": &*limit.public_name, "algorithm": limit.rate.algorithm.name(), "words": limit.in_words() })
    });
    json!({
        "domain": &*rule.domain, "rule": &*rule.label, "limits": limits.collect::<Json>(),
        "at": rule.path.last().map(|step| step.origin.to_string()),
        "allowed": allowed, "denied": denied, "shadowDenied": shadow_denied, "degraded": degraded,
    })
}

fn describe_store(store: &NamedStore) -> Json {
    json!({
        "name": store.name,
        "kind": store.backend.kind(),
        "up": store.metrics.is_up(),
        "replicas": store.replicas(),
    })
}
