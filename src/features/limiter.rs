//! What the features add to an item while its call is planned, and what they learn from its verdict.

use super::{
    blocks, fair, notify, pauses,
    store::{FeatureChecks, ItemFeatures},
};
use crate::{
    algorithm::Shortage,
    limiter::{Applied, Descriptor, Shared},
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
    descriptor: &Descriptor,
    max_wait: Micros,
) -> ItemFeatures {
    let checks = FeatureChecks {
        block: blocks::plan(limit, item.params(), max_wait),
        tenant: origin
            .and_then(|(_, owners)| fair::plan(limit, owners, item.key, descriptor.cost == 0)),
        adaptive: origin
            .and_then(|(rule, owners)| shared.adaptive_limits.plan(item, limit, rule, owners)),
        pause: pauses::plan(limit, descriptor),
        alerts_on_denial: notify::alerts_on_denial(shared, limit, descriptor),
    };
    checks.into()
}

pub fn learn(shared: &Shared, call: &Call, verdict: &Verdict) {
    for (item, outcome) in verdict.with_items(call) {
        shared.adaptive_limits.learn(item, &outcome.reading);
    }
}

impl Applied<'_> {
    /// What stops a call that does not fit, if the limit is paused, has `fair` or has no price for it.
    pub fn shortage(&self) -> Option<&'static str> {
        let is_short = self.limit.features.fair.is_some() && !self.reading.fits && !self.degraded;
        match self.reading.shortage {
            _ if self.has_no_price => Some("no_price"),
            Some(Shortage::Paused) => Some("paused"),
            Some(Shortage::Share) => Some("share"),
            None => is_short.then_some("pool"),
        }
    }
}
