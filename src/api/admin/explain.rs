//! `/v1/explain`: says which rules and limits a call would meet, without charging it.

use tonic::Status;

use super::target;
use crate::{
    api::{direct, request},
    limiter::{Descriptor, Explanation, Limiter},
    policy::Naming,
    proto::v1,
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
