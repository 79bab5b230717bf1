//! `/v1/reset`

use tonic::Status;

use super::{
    audit::{Author, Change},
    target::rule_for,
};
use crate::{
    api::{
        direct,
        reply::{self, Reply},
        request::{self, unavailable},
    },
    limiter::Limiter,
    proto::v1,
    telemetry::shown_entries,
};

pub async fn reset(
    limiter: &Limiter,
    actor: &str,
    message: v1::ResetRequest,
) -> Result<Reply, Status> {
    let v1::ResetRequest { domain, descriptors, reason, .. } = message;
    let check = v1::CheckRequest { domain: domain.into(), descriptors, ..Default::default() };
    let (request, rules) = (direct::read_request(check, None), limiter.shared.rules());
    request::check(&request)?;
    let request = request.normalized(&rules.policy);
    let find = |entries| rule_for(&rules.policy, &request.domain, entries, "descriptors");
    let matched = request.descriptors.iter().map(|asked| find(&asked.entries));
    let matched = matched.collect::<Result<Vec<_>, Status>>()?;

    let emptied = limiter.reset(&rules, &request).await.map_err(unavailable)?;
    for limit in &emptied {
        let (rule, asked) = (matched[limit.descriptor], &request.descriptors[limit.descriptor]);
        let change = Change {
            domain: Some(&rule.domain),
            descriptor: Some(shown_entries(&asked.entries, rule.redact)),
            name: Some(&limit.name),
            old: limit.used,
            new: Some(0),
            ..Change::default()
        };
        Author { actor, reason: reason.as_deref() }.log("budgets reset", change);
    }
    reply::message(&v1::ResetResponse {
        reset: emptied.iter().map(|own| own.name.to_string()).collect(),
    })
}
