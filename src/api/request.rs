//! The steps that every service takes around a decision: validation, the deadline and the trace span.

use std::sync::Arc;

use http::{HeaderMap, HeaderName};
use tonic::{Status, metadata::MetadataValue};

use super::{deadline, permission::Permission};
use crate::{
    features::pricing::Amounts,
    limiter::{Decision, Limiter, Request, Rules},
    policy::MAX_LIMITS_PER_RULE,
    proto::{self, PoolShare},
    store::Failure,
    telemetry::{OpenSpan, Shed},
    time::Instant,
};

/// The memory that a call takes for each of its limits while it waits for a store.
const LIMIT_BYTES: usize = 2 << 10;
const UNPOOLED_LIMITS: usize = 2048;
const MAX_AMOUNTS: usize = 64;
/// Parsed once, since a header name given as a string is validated on every lookup.
static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// The caller's rights, and the deadline and the trace span that its headers ask for.
#[derive(Default)]
pub struct CallContext {
    pub permission: Permission,
    pub deadline: Option<Instant>,
    pub span: Option<OpenSpan>,
}

impl CallContext {
    pub fn new(
        limiter: &Limiter,
        method: &str,
        headers: &HeaderMap,
        permission: Permission,
    ) -> Self {
        let timeout = headers.get(&GRPC_TIMEOUT).and_then(|value| value.to_str().ok());
        let span = limiter.shared.tracer.as_ref().and_then(|tracer| tracer.start(method, headers));
        Self { permission, deadline: timeout.and_then(deadline::answer_by), span }
    }

    pub fn of_grpc<T>(limiter: &Limiter, method: &str, call: &mut tonic::Request<T>) -> Self {
        let permission = Permission::take_from(call.extensions_mut());
        Self::new(limiter, method, call.metadata().as_ref(), permission)
    }

    pub fn of_http<B>(limiter: &Limiter, request: &mut http::Request<B>) -> Self {
        let permission = Permission::take_from(request.extensions_mut());
        Self::new(limiter, request.uri().path(), request.headers(), permission)
    }

    pub fn end<T>(self, outcome: Result<T, Status>) -> Result<T, Status> {
        if let Some(span) = self.span {
            span.end(outcome.as_ref().err().map(|status| status.message().to_owned()));
        }
        outcome
    }

    pub async fn decide<'r>(
        mut self,
        limiter: &Arc<Limiter>,
        rules: &'r Rules,
        request: &Request,
    ) -> Result<Decision<'r>, Status> {
        let permitted = self.permission.check_request(&limiter.shared, request);
        let checked = permitted.and_then(|()| check(request)).and_then(|()| check_loaded(rules));
        let decision = match checked.and_then(|()| make_room(limiter, rules, request)) {
            Ok(_room) => limiter.decide(rules, request).await.map_err(unavailable),
            Err(status) => Err(status),
        };
        if let (Some(span), Ok(decision)) = (&mut self.span, &decision) {
            describe(decision, span);
        }
        self.end(decision)
    }
}

/// Takes a share of the memory pool for a call with thousands of limits, which far outgrows its message.
fn make_room(
    limiter: &Limiter,
    rules: &Rules,
    request: &Request,
) -> Result<Option<PoolShare>, Status> {
    if request.descriptors.len() * MAX_LIMITS_PER_RULE <= UNPOOLED_LIMITS {
        return Ok(None);
    }
    let (policy, request) = (&rules.policy, request.normalized(&rules.policy));
    let Some(domain) = policy.domain(&request.domain) else { return Ok(None) };
    let matched = request
        .descriptors
        .iter()
        .map(|descriptor| policy.find_with_shadow(domain, &descriptor.entries));
    let limits: usize =
        matched.flat_map(<[_; 2]>::from).flatten().map(|rule| rule.limits.len()).sum();
    let share = (limits > UNPOOLED_LIMITS).then(|| proto::take_from_pool(limits * LIMIT_BYTES));
    share.transpose().map_err(|_| {
        limiter.shared.metrics.shed(Shed::LargeMessage);
        Status::unavailable("too many calls with thousands of limits are in progress")
    })
}

/// Sets attributes taken from the policy alone, since descriptors' values may be secrets.
fn describe(decision: &Decision, span: &mut OpenSpan) {
    span.set("penstock.domain", decision.domain.map_or("", |domain| &domain.name));
    let rules = decision.descriptors.iter().filter_map(|matched| Some(&*matched.rule?.label));
    span.set("penstock.rules", rules.take(16).collect::<Vec<_>>().join(" "));
    span.set("penstock.result", if decision.allowed { "allowed" } else { "denied" });
    if let Some(denying_limit) = decision.denying_limit() {
        span.set("penstock.denied_by", &*denying_limit.limit.public_name);
    }
    if decision.is_degraded() {
        span.set("penstock.degraded", "true");
    }
}

pub fn check(request: &Request) -> Result<(), Status> {
    if request.domain.is_empty() {
        return Err(Status::invalid_argument("`domain` must not be empty"));
    }
    if request.descriptors.is_empty() {
        return Err(Status::invalid_argument("`descriptors` must not be empty"));
    }
    check_amounts(&request.amounts)?;
    proto::check_counts(request.descriptors.iter().map(|descriptor| descriptor.entries.len()))
}

pub fn check_loaded(rules: &Rules) -> Result<(), Status> {
    rules.loaded_at.map(drop).ok_or_else(|| Status::unavailable("no policy has arrived yet"))
}

pub fn check_amounts(amounts: &Amounts) -> Result<(), Status> {
    match amounts.len() <= MAX_AMOUNTS {
        true => Ok(()),
        false => Err(Status::invalid_argument(format!("a call has at most {MAX_AMOUNTS} amounts"))),
    }
}

/// Returns `UNAVAILABLE` with metadata that lets a client tell a failed store from an unreachable replica.
pub fn unavailable(failure: Failure) -> Status {
    let mut status = Status::unavailable(failure.to_string());
    status.metadata_mut().insert("penstock-store-failed", MetadataValue::from_static("true"));
    status
}
