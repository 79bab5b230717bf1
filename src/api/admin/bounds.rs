//! Keeps a user who is bound to some domains from reading or changing any other.

use prost::Message;
use tonic::Status;

use super::{handlers::Context, overrides::read_id};
use crate::{access::Domains, limiter::Shared, policy::is_digest, proto::v1, telemetry::shown};

/// A message that an admin route takes. A handler can read no other kind.
pub trait Bounded {
    fn check(&self, context: &Context) -> Result<(), Status>;
}

macro_rules! bounded_by_domain {
    ($($message:ty),*) => {
        $(impl Bounded for $message {
            fn check(&self, context: &Context) -> Result<(), Status> {
                check_domain(context, &self.domain)
            }
        })*
    };
}

bounded_by_domain!(
    v1::Adjustment,
    v1::CustomerRequest,
    v1::ExplainRequest,
    v1::Grant,
    v1::Override,
    v1::ResetRequest
);

impl Bounded for v1::ImportRequest {
    fn check(&self, context: &Context) -> Result<(), Status> {
        for given in self.overrides.iter().filter(|_| !context.domains.is_all()) {
            check_domain(context, &given.domain)?;
            // Such an override is stored under its `id`, which could be that of any domain's.
            if given.entries.iter().any(|entry| is_digest(&entry.value)) {
                return Err(Status::permission_denied(
                    "only a user of all domains may import a secret's digest",
                ));
            }
        }
        Ok(())
    }
}

pub fn check_domain(context: &Context, domain: &str) -> Result<(), Status> {
    if context.domains.is_all() {
        return Ok(());
    }
    let name = shown(domain.as_bytes(), false);
    if !context.domains.has(domain) {
        return Err(Status::permission_denied(format!(
            "this token is not for the domain {name:?}"
        )));
    }
    // The usual error for an unknown domain would list the others.
    let is_known = context.limiter.shared.rules().policy.domain(domain.as_bytes()).is_some();
    is_known
        .then_some(())
        .ok_or_else(|| Status::invalid_argument(format!("there is no domain {name:?}")))
}

/// Checks the domain of the stored override with this id.
pub async fn check_override_id(context: &Context, id: &str) -> Result<(), Status> {
    let (key, overrides) = (read_id(id)?, &context.limiter.overrides);
    if context.domains.is_all() {
        return Ok(());
    }
    // This reads the stores if the override is not known here yet.
    let address = overrides.address_of(key).await.map_err(crate::api::request::unavailable)?;
    match overrides
        .description(address)
        .is_some_and(|stored| has_described(&context.domains, &stored))
    {
        true => Ok(()),
        false => {
            Err(Status::permission_denied("no override in this token's domains has that `id`"))
        }
    }
}

/// Whether a stored override's description is of one of the domains.
pub fn has_described(domains: &Domains, description: &[u8]) -> bool {
    domains.is_all()
        || v1::Override::decode(description)
            .is_ok_and(|it| !it.domain.is_empty() && domains.has(it.domain))
}

/// Returns the reload errors that the user may see, a line each.
pub fn reload_errors(shared: &Shared, domains: &Domains) -> Option<String> {
    let errors = shared.reload_errors.lock();
    let lines = errors.iter().filter_map(|error| error.text_for(domains));
    Some(lines.collect::<Vec<_>>().join("\n")).filter(|text| !text.is_empty())
}
