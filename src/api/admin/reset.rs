//! `/v1/reset`: clears what a caller's budgets have used.

use tonic::Status;

use super::{
    audit::{Author, Change},
    target,
};
use crate::{
    api::{
        direct,
        reply::{self, Reply},
        request::{self, unavailable},
    },
    limiter::{Limiter, Request, Rules},
    policy::{Naming, Target},
    proto::v1,
};

pub async fn reset(
    limiter: &Limiter,
    actor: &str,
    message: v1::ResetRequest,
) -> Result<Reply, Status> {
    let v1::ResetRequest { domain, descriptors, reason, name, .. } = message;
    let (author, rules) = (Author { actor, reason: reason.as_deref() }, limiter.shared.rules());
    let check = v1::CheckRequest {
        domain: domain.clone().into(),
        descriptors: descriptors.clone(),
        ..Default::default()
    };
    let request = direct::read_request(check, None);
    request::check(&request)?;
    let find = |asked: &v1::Descriptor| {
        target::find(&rules.policy, &domain, &asked.entries, &name, Naming::Either)
    };
    let targets = descriptors.iter().map(find).collect::<Result<Vec<_>, _>>();
    let targets = targets.map_err(|refusal| target::of_descriptors(refusal.message()))?;
    let reset = match name.is_empty() {
        true => reset_every_limit(limiter, &rules, author, &request, &targets).await?,
        false => reset_one_limit(limiter, &rules, author, &targets).await?,
    };
    reply::message(&v1::ResetResponse { reset })
}

async fn reset_one_limit(
    limiter: &Limiter,
    rules: &Rules,
    author: Author<'_>,
    targets: &[Target<'_>],
) -> Result<Vec<String>, Status> {
    for target in targets {
        let old = limiter.reset_budget(rules, target).await.map_err(unavailable)?;
        author.log("budgets reset", Change { old, new: Some(0), ..target::change(target) });
    }
    Ok(targets.iter().map(|target| target.limit.public_name.to_string()).collect())
}

/// Resets every limit that `request` matches. `targets` has each descriptor's first limit, for the log.
async fn reset_every_limit(
    limiter: &Limiter,
    rules: &Rules,
    author: Author<'_>,
    request: &Request,
    targets: &[Target<'_>],
) -> Result<Vec<String>, Status> {
    let request = request.normalized(&rules.policy);
    let emptied = limiter.reset(rules, &request).await.map_err(unavailable)?;
    for limit in &emptied {
        let change = Change {
            name: Some(&limit.name),
            old: limit.used,
            new: Some(0),
            ..target::change(&targets[limit.descriptor])
        };
        author.log("budgets reset", change);
    }
    Ok(emptied.iter().map(|limit| limit.name.to_string()).collect())
}
