//! `/v1/status`, which feeds the status page.

pub(super) mod allowances;
mod rules;
mod search;

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use foldhash::HashMap;
use serde_json::{Value as Json, json};
use tonic::Status;

use self::search::{Listed, Search};
use super::{JSON_TYPE, report, rules::describe_policy};
use crate::{
    access::Domains,
    api::{
        listing::{self, STATUS_LISTINGS},
        reply::Reply,
    },
    features::adaptive::AdaptiveLimit,
    fleet::{Fleet, FleetReport, Overview},
    limiter::{Limiter, Rules, Shared},
    policy::Limit,
    store::StoreId,
    telemetry::{TopCaller, TopReport},
    time,
};

const LOSS_SHOWN_FOR: Duration = Duration::from_mins(15);

pub async fn status(
    limiter: &Arc<Limiter>,
    fleet: &Arc<Fleet>,
    domains: Domains,
    query: &str,
) -> Result<Reply, Status> {
    let (search, report, task_limiter) =
        (Search::text_in(query)?, fleet.report(limiter, &domains).await, limiter.clone());
    let write = move |out: &mut dyn io::Write, _: &Shared| {
        writeln!(out, "{}", describe(&task_limiter, report, &domains, &search))
    };
    listing::write(&limiter.shared, &STATUS_LISTINGS, JSON_TYPE, write).await
}

fn describe(limiter: &Limiter, report: FleetReport, domains: &Domains, search: &str) -> Json {
    let (shared, rules) = (&*limiter.shared, limiter.shared.rules());
    let real_values = search::real_values(search, &rules.policy);
    let search = &Search::new(search, &rules.policy);
    let FleetReport { summaries, sharing, error } = report;
    let own_id = summaries.first().map(|summary| summary.replica.id.clone());
    let Overview { replicas, rules: busy, callers, adaptive } = Overview::of(summaries);
    let [overrides, grants] = allowances::list(limiter, &rules.policy, |row| {
        domains.has(&row.domain) && search.matches([&*row.domain, &row.descriptor, &row.name])
    });
    let is_wanted = |limit: &AdaptiveLimit| {
        search.matches([&*limit.domain, &limit.rule, &limit.name, &limit.owner])
    };
    let stores = (0..shared.catalog.stores.len())
        .map(|at| describe_store(shared, &rules, StoreId::at(at), domains));
    json!({
        "now": shared.clock.now(),
        "policy": describe_policy(shared, &rules, domains),
        "stores": stores.collect::<Json>(),
        "fleet": { "ownId": own_id, "replicas": replicas, "sharing": sharing, "error": error },
        "rules": rules::list(shared, &rules, &busy, domains, search),
        "callers": describe_callers(callers, shared, search),
        "realValues": real_values,
        "hasAllDomains": domains.is_all(),
        "unreadOverrides": Vec::from_iter(limiter.overrides.unread_stores().into_iter().map(|id| &shared.catalog.get(id).name)),
        "overrides": overrides,
        "grants": grants,
        "adaptive": Listed::of(adaptive.into_iter().filter(is_wanted)),
        "hasWatchedQuotas": rules.policy.rules.iter().filter(|rule| domains.has(&*rule.domain))
            .flat_map(|rule| &*rule.limits).any(|limit| is_watched_quota(shared, &rules, limit)),
        "usageDomains": report::domains(&rules, &shared.catalog).into_iter().filter(|domain| domains.has(domain)).collect::<Json>(),
    })
}

fn describe_callers(callers: TopReport, shared: &Shared, search: &Search) -> Json {
    let TopReport { denied, waived, busiest, unmatched, mut blocked, tenants, .. } = callers;
    let now = shared.clock.now();
    blocked.retain(|caller| {
        caller.counts.standing.is_some_and(|standing| now < standing.blocked_until)
    });
    // A click on a caller explains its latest denied call, whichever list it is in.
    let last_denials: HashMap<_, _> = (denied.iter())
        .map(|caller| ((&*caller.domain, &*caller.descriptor), &caller.counts.last_denial))
        .collect();
    let listed = |all: &[TopCaller]| {
        let wanted = all.iter().filter(|own| search.matches([&*own.domain, &own.descriptor]));
        Listed::of(wanted).map(|caller| {
            let last_denial = last_denials.get(&(&*caller.domain, &*caller.descriptor));
            let mut caller = caller.clone();
            caller.counts.last_denial = last_denial.and_then(|&denial| denial.clone());
            caller
        })
    };
    let limits = callers.limits.iter().filter(|own| search.matches([&*own.domain, &own.name]));
    let near_quota = callers.near_quota.iter().filter(|own| {
        now < own.full_at && search.matches([&*own.domain, &own.descriptor, &own.name])
    });
    json!({
        "denied": listed(&denied), "waived": listed(&waived), "busiest": listed(&busiest),
        "unmatched": listed(&unmatched), "blocked": listed(&blocked), "tenants": listed(&tenants),
        "limits": Listed::of(limits), "nearQuota": Listed::of(near_quota),
        "omitsBlocked": callers.omits_blocked, "omitsNearQuota": callers.omits_near_quota,
    })
}

/// Whether only the replicas, and no ledger, can say who is near this limit.
fn is_watched_quota(shared: &Shared, rules: &Rules, limit: &Limit) -> bool {
    limit.is_quota() && !limit.shadow && !report::is_kept(rules, &shared.catalog, limit)
}

fn describe_store(shared: &Shared, rules: &Rules, id: StoreId, domains: &Domains) -> Json {
    let store = shared.catalog.get(id);
    let (down, full) = (store.metrics.why_down(), store.metrics.why_full());
    let trouble = down.as_ref().or(full.as_ref()).map(|trouble| {
        let mut limits_by_answer = BTreeMap::<_, u64>::new();
        let own = rules.policy.rules.iter().filter(|rule| domains.has(&*rule.domain));
        let limits = own.flat_map(|rule| &*rule.limits);
        for limit in limits.filter(|limit| !limit.shadow && rules.store_of(limit) == id) {
            *limits_by_answer.entry(rules::on_failure(shared, rules, limit)).or_default() += 1;
        }
        json!({
            "state": if down.is_some() { "down" } else { "full" },
            "cause": trouble.cause, "remedy": trouble.remedy,
            "seconds": (time::now() - trouble.since).as_secs(), "limits": limits_by_answer,
        })
    });
    let since_loss = store.metrics.since_last_loss().filter(|span| *span < LOSS_SHOWN_FOR);
    json!({
        "name": store.name, "kind": store.backend.kind(), "trouble": trouble,
        "secondsSinceLoss": since_loss.map(|span| span.as_secs()),
    })
}
