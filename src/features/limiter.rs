//! What the features add to an item while its call is planned, and what they learn from its verdict.

use super::{
    blocks, fair,
    store::{FeatureChecks, ItemFeatures},
};
use crate::{
    limiter::Shared,
    policy::{Limit, Owners, Rule},
    store::{Call, Item, Verdict},
    time::Micros,
};

/// `origin` is None for a limit that the caller has set. `max_wait` is how long the caller can be queued.
pub fn plan(
    shared: &Shared,
    item: &Item,
    limit: &Limit,
    origin: Option<(&Rule, &Owners)>,
    max_wait: Micros,
) -> ItemFeatures {
    let checks = FeatureChecks {
        block: blocks::plan(limit, item.params(), max_wait),
        tenant: origin.and_then(|(_, owners)| fair::plan(limit, owners, item.key)),
        adaptive: origin
            .and_then(|(rule, owners)| shared.adaptive_limits.plan(item, limit, rule, owners)),
    };
    checks.into()
}

pub fn learn(shared: &Shared, call: &Call, verdict: &Verdict) {
    for (item, outcome) in verdict.with_items(call) {
        shared.adaptive_limits.learn(item, &outcome.reading);
    }
}
