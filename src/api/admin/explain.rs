//! `/v1/explain`: says which rules and limits a call would meet, without charging it.

use std::sync::Arc;

use tonic::Status;

use super::target;
use crate::{
    api::{direct, request},
    fleet::Fleet,
    limiter::{Descriptor, Explanation, Limiter},
    policy::Naming,
    proto::v1,
    telemetry::{LastDenial, TopCaller},
    time::{Micros, SECOND},
};

/// With `with_state`, the explanation also has each budget's current state, read from its store.
pub async fn explain(
    limiter: &Limiter,
    message: v1::ExplainRequest,
    with_state: bool,
) -> Result<Explanation, Status> {
    let v1::ExplainRequest { domain, descriptors, no_wait, amounts, name, .. } = message;
    let check = v1::CheckRequest {
        domain: domain.clone().into(),
        descriptors,
        no_wait,
        amounts,
        ..Default::default()
    };
    let (asked, rules) = (direct::read_request(check, None), limiter.shared.rules());
    request::check(&asked)?;
    let find = |descriptor: &Descriptor| {
        let found = rules.policy.target(&domain, descriptor.entries.clone(), &name, Naming::Either);
        found.map_err(|cause| target::of_descriptors(&cause))
    };
    let named = asked.descriptors.iter().filter(|_| !name.is_empty());
    let targets = named.map(find).collect::<Result<Vec<_>, _>>()?;
    Ok(limiter.explain(&rules, &asked, &targets, with_state).await)
}

/// Notes the recent denials of a call that would pass now. A caller who is faster than a bucket's refill is
/// allowed at some moments, and "allowed" alone would mislead.
pub async fn add_recent_denials(
    explanation: &mut Explanation,
    domain: &str,
    fleet: &Arc<Fleet>,
    now: Micros,
) {
    if explanation.allowed != Some(true) {
        return;
    }
    let denied = fleet.denied_callers().await;
    for explained in &mut explanation.descriptors {
        let is_own =
            |own: &&TopCaller| own.domain == domain && own.descriptor == explained.descriptor;
        let Some(counts) = denied.iter().find(is_own).map(|caller| &caller.counts) else {
            continue;
        };
        let Some(LastDenial { at, name, cost, .. }) = &counts.last_denial else { continue };
        explained.advice.push(format!(
            "{} of its calls in the last 5 minutes were denied, the latest {} s ago by {name}, at a cost of {cost}",
            counts.denied,
            now.saturating_sub(*at) / SECOND
        ));
        explanation.was_denied = true;
    }
}
