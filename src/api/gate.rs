//! `/v1/gate/DOMAIN`, which answers a proxy's forward-auth request.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header, request::Parts};
use http_body_util::{Either, Full};
use percent_encoding::percent_decode_str;
use tonic::Status;

use super::{
    denial, headers,
    reply::{self, Reply},
    request::{self, CallContext},
};
use crate::{
    limiter::{Decision, Descriptor, Limiter, Request},
    policy::{Entry, RequestDescriptor, ValueSource},
    telemetry::{GateResult, shown},
};

pub const PREFIX: &str = "/v1/gate/";

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

pub async fn answer(limiter: &Arc<Limiter>, asked: &Parts) -> Reply {
    let (result, reply) = match decide(limiter, asked).await {
        Ok(answer) => answer,
        Err((result, status)) => (result, reply::refusal(&status)),
    };
    limiter.shared.metrics.gate_answered(result);
    reply
}

async fn decide(
    limiter: &Arc<Limiter>,
    asked: &Parts,
) -> Result<(GateResult, Reply), (GateResult, Status)> {
    let failed = |status| (GateResult::Failed, status);
    let denial_status = denial_status(asked.uri.query().unwrap_or_default()).map_err(failed)?;
    let name: Cow<[u8]> = percent_decode_str(&asked.uri.path()[PREFIX.len()..]).into();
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
        let made = descriptor(wanted, &asked.headers);
        descriptors.extend(made.map_err(|lack| failed(refuse(limiter, &domain.name, lack)))?);
    }
    if descriptors.is_empty() {
        return Ok((GateResult::NoDescriptors, empty_reply()));
    }
    let request = Request { no_wait: false, ..Request::new(name.into_owned().into(), descriptors) };
    // The headers come from the proxy's client, who could use a short `grpc-timeout` to skip the store.
    let context =
        CallContext { deadline: None, ..CallContext::new(limiter, PREFIX, &asked.headers) };
    let decision = context.decide(limiter, &rules, &request).await.map_err(failed)?;
    let result = if decision.allowed { GateResult::Allowed } else { GateResult::Denied };
    Ok((result, verdict(&decision, denial_status)))
}

/// Reads the `deny` parameter. It must be 4xx or 5xx, which every proxy treats as a denial.
fn denial_status(query: &str) -> Result<StatusCode, Status> {
    let Some(given) = query.split('&').find_map(|pair| pair.strip_prefix("deny=")) else {
        return Ok(StatusCode::TOO_MANY_REQUESTS);
    };
    let status = given
        .parse::<StatusCode>()
        .ok()
        .filter(|status| status.is_client_error() || status.is_server_error());
    status.ok_or_else(|| Status::invalid_argument("`deny` must be a status from 400 to 599"))
}

/// A header that the policy needs, and that the proxy should have set.
struct Missing(HeaderName);

fn refuse(limiter: &Limiter, domain: &str, Missing(header): Missing) -> Status {
    let (shared, header) = (&limiter.shared, header.as_str());
    if let Some(suppressed) = shared.gate_log_cap.admit(1, shared.clock.now()) {
        tracing::warn!(domain, header, suppressed, "a request at the gate lacks a header");
    }
    Status::invalid_argument(format!("the policy needs the header {header}: make the proxy set it"))
}

/// Builds one descriptor from the headers. None if the request lacks an optional header that it uses.
fn descriptor(
    wanted: &RequestDescriptor,
    headers: &HeaderMap,
) -> Result<Option<Descriptor>, Missing> {
    let mut entries = Vec::with_capacity(wanted.entries.len());
    for (key, source) in &wanted.entries {
        entries.extend(value(source, headers)?.map(|value| Entry::new(key.clone(), value)));
    }
    Ok((entries.len() == wanted.entries.len()).then(|| Descriptor::costing(entries, 1)))
}

fn value(source: &ValueSource, headers: &HeaderMap) -> Result<Option<Bytes>, Missing> {
    let addresses = || {
        let lines = headers.get_all(FORWARDED_FOR).into_iter().map(HeaderValue::as_bytes);
        lines.collect::<Vec<_>>().join(&b',')
    };
    let forwarded = |name: HeaderName| {
        let value = headers.get(&name).filter(|value| !value.is_empty());
        value.map(HeaderValue::as_bytes).ok_or(Missing(name))
    };
    // A repeated header gives its first value, as in Envoy. The listener has dropped invalid headers.
    let first = |name| headers.get(name).map(|value| Bytes::copy_from_slice(value.as_bytes()));
    Ok(Some(match source {
        ValueSource::Text(text) => text.clone(),
        ValueSource::Addresses => addresses().into(),
        ValueSource::Address => {
            let list = addresses();
            let last = list.rsplit(|&byte| byte == b',').next().unwrap_or_default();
            Bytes::copy_from_slice(last.trim_ascii())
        }
        ValueSource::Method => Bytes::copy_from_slice(forwarded(FORWARDED_METHOD)?),
        ValueSource::Host => host(forwarded(FORWARDED_HOST)?),
        ValueSource::Path => {
            let path = forwarded(FORWARDED_URI)?.split(|&byte| byte == b'?').next();
            Bytes::copy_from_slice(path.unwrap_or_default())
        }
        ValueSource::Header { name, fallback, is_address } => {
            first(name).unwrap_or_else(|| fallback.caller(&addresses(), !is_address).into())
        }
        ValueSource::OptionalHeader(name) => return Ok(first(name)),
    }))
}

/// Drops a host's port, capitals and final dot, which a client can vary and still reach the same site.
fn host(given: &[u8]) -> Bytes {
    let is_port = |&colon: &usize| !given[colon..].contains(&b']');
    let name = &given[..memchr::memrchr(b':', given).filter(is_port).unwrap_or(given.len())];
    name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase().into()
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
    if let Some((content_type, body)) = body {
        add(header::CONTENT_TYPE.as_str(), content_type.to_owned());
        *reply.body_mut() = Either::Left(body.into());
    }
    if !decision.allowed {
        *reply.status_mut() = denial_status;
    }
    reply
}
