//! `/v1/gate/DOMAIN`, which answers a proxy's forward-auth request.

mod forwarded;

use std::{borrow::Cow, sync::Arc, time::Duration};

use http::{HeaderName, Response, StatusCode, header, request::Parts};
use http_body_util::{Either, Full};
use percent_encoding::percent_decode_str;
use tonic::Status;

use self::forwarded::Unusable;
use super::{
    denial, headers,
    permission::Permission,
    reply::{self, Reply},
    request::{self, CallContext},
};
use crate::{
    access::Right,
    limiter::{Decision, Limiter, Request},
    telemetry::{GateResult, shown},
    time::{self, Instant},
};

pub const PREFIX: &str = "/v1/gate/";

pub async fn answer(limiter: &Arc<Limiter>, mut asked: Parts) -> Reply {
    let permission = Permission::take_from(&mut asked.extensions);
    let (result, reply) = match decide(limiter, &asked, permission).await {
        Ok(answer) => answer,
        Err((result, status)) => (result, reply::refusal(&status)),
    };
    limiter.shared.metrics.gate_answered(result);
    reply
}

async fn decide(
    limiter: &Arc<Limiter>,
    asked: &Parts,
    permission: Permission,
) -> Result<(GateResult, Reply), (GateResult, Status)> {
    let failed = |status| (GateResult::Failed, status);
    let Options { denial_status, deadline } =
        Options::read(asked.uri.query().unwrap_or_default()).map_err(failed)?;
    let name: Cow<[u8]> = percent_decode_str(&asked.uri.path()[PREFIX.len()..]).into();
    permission.check(&limiter.shared, Right::Check, &name).map_err(failed)?;
    let rules = limiter.shared.rules();
    request::check_loaded(&rules).map_err(failed)?;
    let not_found = |result, cause| {
        (result, Status::not_found(format!("the domain {:?} {cause}", shown(&name, false))))
    };
    let domain = rules
        .policy
        .domain(&name)
        .ok_or_else(|| not_found(GateResult::UnknownDomain, "is not in the policy"))?;
    if domain.requests.is_empty() {
        return Err(not_found(
            GateResult::NoRequests,
            "has no `requests`, which say how a request becomes descriptors",
        ));
    }
    let mut descriptors = Vec::with_capacity(domain.requests.len());
    for wanted in &domain.requests {
        let made = forwarded::descriptor(wanted, &asked.headers);
        descriptors.extend(made.map_err(|cause| failed(refuse(limiter, &domain.name, cause)))?);
    }
    if descriptors.is_empty() {
        return Ok((GateResult::NoDescriptors, empty_reply()));
    }
    let request =
        Request { deadline, no_wait: false, ..Request::new(name.into_owned().into(), descriptors) };
    // The headers come from the proxy's client, who could use a short `grpc-timeout` to skip the store.
    let context =
        CallContext { deadline, ..CallContext::new(limiter, PREFIX, &asked.headers, permission) };
    let decision = context.decide(limiter, &rules, &request).await.map_err(failed)?;
    let result = if decision.allowed { GateResult::Allowed } else { GateResult::Denied };
    Ok((result, verdict(&decision, denial_status)))
}

/// The parameters of the gate's own URL, which the proxy's configuration sets.
struct Options {
    denial_status: StatusCode,
    /// When to answer, so that the proxy is still waiting.
    deadline: Option<Instant>,
}

impl Options {
    fn read(query: &str) -> Result<Self, Status> {
        let given = |start| query.split('&').find_map(|pair| pair.strip_prefix(start));
        // Every proxy treats a 4xx or a 5xx as a denial.
        let status = |text: &str| {
            let status = text.parse::<StatusCode>().ok();
            let status =
                status.filter(|status| status.is_client_error() || status.is_server_error());
            status
                .ok_or_else(|| Status::invalid_argument("`deny` must be a status from 400 to 599"))
        };
        let timeout = |text| {
            let span = time::parse_span(text).ok().filter(|&span| span > 0);
            span.map(Duration::from_micros).ok_or_else(|| {
                Status::invalid_argument("`timeout` must be a duration of 1ms or more, such as 2s")
            })
        };
        Ok(Self {
            denial_status: given("deny=").map_or(Ok(StatusCode::TOO_MANY_REQUESTS), status)?,
            // The proxy's timer started before the request came, and nginx allows a request that is late.
            deadline: (given("timeout=").map(timeout).transpose()?)
                .and_then(|timeout| time::now().checked_add(timeout * 3 / 4)),
        })
    }
}

fn refuse(limiter: &Limiter, domain: &str, unusable: Unusable) -> Status {
    let shared = &limiter.shared;
    if let Some(suppressed) = shared.gate_log_cap.admit(1, shared.clock.now()) {
        match &unusable {
            Unusable::Missing(header) => {
                let header = header.as_str();
                tracing::warn!(domain, header, suppressed, "a request at the gate lacks a header");
            }
            error => {
                tracing::warn!(domain, %error, suppressed, "a request at the gate is ambiguous")
            }
        }
    }
    Status::invalid_argument(unusable.to_string())
}

fn empty_reply() -> Reply {
    Response::new(Either::Left(Full::default()))
}

fn verdict(decision: &Decision, denial_status: StatusCode) -> Reply {
    let mut reply = empty_reply();
    let body = decision.denying_limit().and_then(|limit| denial::body(decision, limit));
    let mut add = |name: &str, value: String| {
        if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.try_into()) {
            reply.headers_mut().insert(name, value);
        }
    };
    headers::write(decision, &mut add);
    denial::write_headers(decision, &mut add);
    if let Some((content_type, body)) = body {
        add(header::CONTENT_TYPE.as_str(), content_type.to_owned());
        *reply.body_mut() = Either::Left(body.into());
    }
    if !decision.allowed {
        *reply.status_mut() = denial_status;
    }
    reply
}
