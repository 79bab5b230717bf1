//! Made-up tenants for the fair pools of a policy.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::{Arrival, sample};
use crate::policy::PolicySet;

/// The cost of a call is chosen so that about this many calls use up the limit.
const CALLS_PER_PERIOD: u64 = 1_000;
const MOST_PERMITS: u64 = 10_000;
/// Under a concurrency limit, the average call lasts `hold` divided by this.
const CALLS_PER_HOLD: u64 = 10;

/// Each tenant's name, its demand as a multiple of the pool's limit, and the periods in which it calls.
const TENANTS: [(&str, f64, Range<u64>); 3] =
    [("greedy", 2.0, 0..12), ("modest", 0.1, 0..12), ("late", 1.5, 4..8)];

pub fn traffic(policy: &PolicySet, only: Option<&str>) -> Result<Vec<Arrival>> {
    let (rng, mut arrivals) = (&mut Rng::with_seed(1), Vec::new());
    for rule in sample::rules(policy, only, "`fair`", |limit| limit.features.fair.is_some())? {
        let Some((limit, fair)) =
            rule.limits.iter().find_map(|limit| Some((limit, limit.features.fair.as_ref()?)))
        else {
            continue;
        };
        let has_permits = limit.rate.algorithm.kind().has_permits();
        let period = limit.rate.period / if has_permits { CALLS_PER_HOLD } else { 1 };
        let cost = limit
            .cost
            .filter(|&cost| cost > 0)
            .unwrap_or(limit.rate.limit.div_ceil(CALLS_PER_PERIOD).max(1));
        let calls = (limit.rate.limit / cost).clamp(1, MOST_PERMITS) as f64;
        let mut named = Vec::new();
        for (name, demand, periods) in TENANTS {
            let name_of =
                |key: &str| fair.keys.iter().any(|fair_key| **fair_key == *key).then_some(name);
            // A rule that matches a single value can have only one tenant, so it gets the greedy one.
            let Some(entries) =
                sample::caller(policy, rule, name_of).filter(|entries| !named.contains(entries))
            else {
                break;
            };
            let mut request = sample::request(rule, &entries, cost);
            request.amounts = limit
                .features
                .prices
                .as_ref()
                .map(|prices| prices.amounts_costing(cost))
                .unwrap_or_default();
            let mut at = periods.start * period;
            while at < periods.end * period {
                let duration = has_permits.then(|| rng.u64(period / 2..=period * 3 / 2));
                arrivals.push(Arrival { at, duration, request: request.clone() });
                at += sample::gap(rng, (period as f64 / (calls * demand)).max(1.0));
            }
            named.push(entries);
        }
    }
    Ok(arrivals)
}
