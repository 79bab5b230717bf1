//! The answer when the store gives none.

use super::{Decision, Settings};
use crate::{
    algorithm::{self, Action, Reading, Readings, Wait},
    policy::FailureAnswer,
    store::{Call, Failure, Verdict},
    time::SECOND,
};

/// Nobody knows when the store will be back.
const CLOSED: Reading = Reading { fits: false, retry: Wait::For(SECOND), ..Reading::FITS };

pub fn answer(
    decision: &mut Decision,
    call: &Call,
    failure: Failure,
    settings: &Settings,
) -> Result<(), Failure> {
    let (mut readings, mut wants_error) = (Readings::new(), false);
    for (applied, check) in decision.limits.iter_mut().zip(&call.checks) {
        applied.degraded = true;
        let answer = match check.terms.action {
            Action::Refund => FailureAnswer::Open,
            _ => applied.limit.on_store_failure.unwrap_or(settings.on_store_failure),
        };
        wants_error |= answer == FailureAnswer::Error && applied.enforced && !settings.shadow;
        readings.push(if answer == FailureAnswer::Closed { CLOSED } else { Reading::FITS });
    }
    let allowed = algorithm::admits(&call.checks, &readings);
    decision.conclude(call, Verdict { allowed, readings });
    // A denial stands: an error would let Envoy admit what a `closed` limit refuses.
    if wants_error && allowed { Err(failure) } else { Ok(()) }
}
