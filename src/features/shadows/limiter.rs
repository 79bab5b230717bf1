//! What `--shadow` does to a decision.

use crate::{
    algorithm::Wait,
    limiter::{Decision, Settings},
};

/// Under `--shadow`, makes every limit a shadow after the call has been decided and counted.
pub fn apply_flag(settings: &Settings, decision: &mut Decision) {
    if settings.shadow {
        decision.waived = !decision.allowed;
        (decision.allowed, decision.retry, decision.delay) = (true, Wait::NONE, 0);
        decision.limits.iter_mut().for_each(|applied| applied.enforced = false);
    }
}
