//! Counts what a check charges and refunds.

use crate::{
    algorithm::MAX_LIMIT,
    limiter::decision::Applied,
    telemetry::{Flow, RuleStats},
};

/// Returns what the descriptor was charged, which is the largest charge to any of its limits.
pub fn count_check(stats: &RuleStats, limits: &[Applied]) -> u64 {
    let mut most = Flow::default();
    for applied in limits {
        let cost = applied.cost.min(MAX_LIMIT);
        let flow = Flow {
            charged: if applied.pays { cost } else { 0 },
            returned: if applied.refund { cost } else { 0 },
        };
        if applied.limit.features.prices.is_some() {
            stats.count_priced(&applied.limit.public_name, flow);
        }
        most = Flow {
            charged: most.charged.max(flow.charged),
            returned: most.returned.max(flow.returned),
        };
    }
    if most.returned > 0 {
        stats.count_correction(Flow { charged: 0, ..most });
    }
    most.charged
}
