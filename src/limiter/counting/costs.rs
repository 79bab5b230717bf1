//! Counts what a check charges and refunds.

use crate::{
    algorithm::MAX_LIMIT,
    limiter::decision::Applied,
    telemetry::{Flow, RuleStats},
};

/// Gives what a descriptor was charged: the most that any of its limits was.
pub fn count_check(stats: &RuleStats, limits: &[Applied]) -> u64 {
    let mut most = Flow::default();
    for applied in limits {
        let cost = applied.cost.min(MAX_LIMIT);
        let own = Flow {
            charged: if applied.pays { cost } else { 0 },
            returned: if applied.refund { cost } else { 0 },
        };
        if applied.limit.features.prices.is_some() {
            stats.count_priced(&applied.limit.public_name, own);
        }
        most = Flow {
            charged: most.charged.max(own.charged),
            returned: most.returned.max(own.returned),
        };
    }
    if most.returned > 0 {
        stats.count_correction(Flow { charged: 0, ..most });
    }
    most.charged
}
