//! Refuses the calls that their callers have no right to make.

use std::sync::Arc;

use http::Extensions;
use tonic::Status;

use crate::{
    access::{Domains, Right, Rights},
    features::reservations::{domain_tag, domain_tag_of},
    limiter::{Descriptor, Request, Shared},
    policy::PolicySet,
    telemetry::{Refused, shown},
};

/// A caller's rights. `None` if its listener lets everyone do everything.
#[derive(Clone, Default)]
pub struct Permission(Option<Arc<Rights>>);

impl Permission {
    pub fn take_from(extensions: &mut Extensions) -> Self {
        Self(extensions.remove())
    }

    /// Refuses a caller that has no right at all, before its message is read.
    pub fn check_any(shared: &Shared, extensions: &Extensions) -> Result<(), Status> {
        match extensions.get::<Arc<Rights>>() {
            Some(rights) if rights.is_empty() => {
                Err(refuse(shared, rights, "make any call".into()))
            }
            _ => Ok(()),
        }
    }

    pub fn check(&self, shared: &Shared, right: Right, domain: &[u8]) -> Result<(), Status> {
        match &self.0 {
            Some(rights) if !rights.has(right, domain) => Err(refuse(
                shared,
                rights,
                format!("{} in the domain {:?}", right.name(), shown(domain, false)),
            )),
            _ => Ok(()),
        }
    }

    /// The whole call is refused unless each of its descriptors is permitted.
    pub fn check_request(&self, shared: &Shared, request: &Request) -> Result<(), Status> {
        if self.0.is_none() {
            return Ok(());
        }
        let (mut checks, mut refunds, mut sets_limit, mut settles) = (false, false, false, false);
        for descriptor @ Descriptor { refund, rate, .. } in &request.descriptors {
            if let Some(id) = descriptor.settles() {
                self.check_settle(shared, id)?;
                settles = true;
            } else if !descriptor.is_instruction() {
                (checks, refunds) = (checks || !refund, refunds || *refund);
                sets_limit |= rate.is_some();
            }
        }
        let needs = [
            (checks || !(refunds || settles), Right::Check),
            (refunds, Right::Refund),
            (sets_limit, Right::SetLimit),
        ];
        let mut needed = needs.into_iter().filter(|(is_needed, _)| *is_needed);
        needed.try_for_each(|(_, right)| self.check(shared, right, &request.domain))
    }

    /// Checks the right to settle or renew in the domain that has opened the reservation.
    pub fn check_settle(&self, shared: &Shared, id: &[u8]) -> Result<(), Status> {
        let Some(rights) = &self.0 else { return Ok(()) };
        let (tag, rules) = (domain_tag_of(id), shared.rules());
        let covers =
            |domains: &Domains| tag.is_none_or(|tag| has_tagged(domains, tag, &rules.policy));
        match rights.domains_for(Right::Settle).any(covers) {
            true => Ok(()),
            false => Err(refuse(shared, rights, "settle in this reservation's domain".into())),
        }
    }
}

/// A domain that has left the policy is known only if `domains` spells it out.
fn has_tagged(domains: &Domains, tag: [u8; 4], policy: &PolicySet) -> bool {
    let mut known = policy.domains_tagged(tag).peekable();
    match known.peek() {
        Some(_) => known.all(|domain| domains.has(&*domain.name)),
        None => {
            domains.is_all()
                || domains.patterns().iter().any(|name| domain_tag(name.as_bytes()) == tag)
        }
    }
}

/// Envoy lets a request through when its call is refused, so each refusal is counted and logged.
fn refuse(shared: &Shared, rights: &Rights, wanted: String) -> Status {
    shared.metrics.refused(Refused::Permission);
    if let Some(suppressed) = shared.refusal_log_cap.admit(10, shared.clock.now()) {
        tracing::warn!(caller = rights.caller, wanted, suppressed, "a call is refused");
    }
    Status::permission_denied(format!("a caller with {} may not {wanted}", rights.caller))
}
