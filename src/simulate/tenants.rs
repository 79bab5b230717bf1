//! What each tenant of a fair pool has offered, and has had admitted.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::Serialize;

use super::timeline::Timeline;
use crate::{
    features::fair::Tenant,
    limiter::{Applied, Descriptor},
    policy::{BudgetKey, Owners, Rule},
    telemetry::shown,
    time::{Micros, SECOND},
};

/// Tenants beyond this many are summed in one row.
const MOST_TENANTS: usize = 100_000;
const MOST_PLOTTED: usize = 256;

#[derive(Default)]
pub struct Tenants(IndexMap<Option<BudgetKey>, TenantOutcome, RandomState>);

/// One tenant's results. `offered` and `admitted` are sums of cost, not counts of calls.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TenantOutcome {
    pub domain: String,
    /// The name of the first limit that the tenant called.
    pub name: String,
    pub tenant: String,
    pub weight: u16,
    pub offered: u64,
    pub admitted: u64,
    /// Over the whole simulation.
    pub offered_per_second: f64,
    pub admitted_per_second: f64,
    /// The indexes of the tenant's offered and admitted series in the timeline.
    #[serde(skip)]
    pub series: Option<[usize; 2]>,
}

/// One descriptor's call on a fair pool.
pub struct TenantCall<'a> {
    pub at: Micros,
    pub tenant: Tenant,
    pub rule: &'a Rule,
    pub descriptor: &'a Descriptor,
    pub applied: &'a Applied<'a>,
    pub is_admitted: bool,
}

impl Tenants {
    pub fn add(&mut self, call: &TenantCall, mut timeline: Option<&mut Timeline>) {
        let (count, key) = (self.0.len(), Some(call.tenant.key));
        let key = key.filter(|_| count < MOST_TENANTS || self.0.contains_key(&key));
        let outcome = self.0.entry(key).or_insert_with(|| match key {
            None => TenantOutcome { tenant: "(all others)".to_owned(), ..TenantOutcome::default() },
            Some(_) => TenantOutcome {
                domain: call.rule.domain.to_string(),
                name: call.applied.limit.public_name.to_string(),
                tenant: name_of(call),
                weight: call.tenant.weight,
                series: (timeline.as_mut().filter(|_| count < MOST_PLOTTED))
                    .map(|timeline| [timeline.add_series(), timeline.add_series()]),
                ..TenantOutcome::default()
            },
        });
        let (offered, admitted) =
            (call.applied.cost, if call.is_admitted { call.applied.cost } else { 0 });
        outcome.offered = outcome.offered.saturating_add(offered);
        outcome.admitted = outcome.admitted.saturating_add(admitted);
        if let Some((timeline, series)) = timeline.zip(outcome.series) {
            timeline.add(series[0], call.at, offered);
            timeline.add(series[1], call.at, admitted);
        }
    }

    /// Returns the tenants' results, with those that offered most first.
    pub fn finish(self, span: Micros) -> Vec<TenantOutcome> {
        let per_second = |cost: u64| cost as f64 * SECOND as f64 / span.max(SECOND) as f64;
        let with_rates = |outcome: TenantOutcome| TenantOutcome {
            offered_per_second: per_second(outcome.offered),
            admitted_per_second: per_second(outcome.admitted),
            ..outcome
        };
        let mut all: Vec<_> = self.0.into_values().map(with_rates).collect();
        all.sort_by_key(|outcome| std::cmp::Reverse(outcome.offered));
        all
    }
}

fn name_of(call: &TenantCall) -> String {
    let (rule, mut parts) = (call.rule, Vec::new());
    if let Some(fair) = call.applied.limit.features.fair.as_ref() {
        let owners = Owners::new(&rule.domain, &call.descriptor.entries, &rule.path);
        owners.describe_tenant(fair, |key, value| {
            parts.push(format!("{}={}", shown(key, false), shown(value, rule.secrets.covers(key))));
        });
    }
    parts.join(",")
}
