//! The `penstock.v1.Limiter` service, which applications call directly to check, settle and renew.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderMap;
use tonic::{Response, Status};

use super::{
    denial, headers,
    permission::Permission,
    request::{self, CallContext},
};
use crate::{
    algorithm::Wait,
    features::{
        pauses,
        pricing::{Amounts, why_cost_is_unpriced},
        reservations::{Actual, SettleError, SettleState, Settlement},
    },
    limiter::{Applied, Decision, Descriptor, Limiter, Request},
    policy::Entry,
    proto::v1::{self, limiter_server},
    time::{self, Instant, Micros},
};

const MAX_REQUEST_ID_BYTES: usize = 256;

pub struct DirectService(pub Arc<Limiter>);

#[tonic::async_trait]
impl limiter_server::Limiter for DirectService {
    async fn check(
        &self,
        mut call: tonic::Request<v1::CheckRequest>,
    ) -> Result<Response<v1::CheckResponse>, Status> {
        let context = CallContext::of_grpc(&self.0, "penstock.v1.Limiter/Check", &mut call);
        check(&self.0, call.into_inner(), context, None).await.map(Response::new)
    }

    async fn settle(
        &self,
        mut call: tonic::Request<v1::SettleRequest>,
    ) -> Result<Response<v1::SettleResponse>, Status> {
        let context = CallContext::of_grpc(&self.0, "penstock.v1.Limiter/Settle", &mut call);
        let answer = settle(&self.0, &context.permission, call.into_inner()).await;
        context.end(answer).map(Response::new)
    }

    async fn renew(
        &self,
        mut call: tonic::Request<v1::RenewRequest>,
    ) -> Result<Response<v1::RenewResponse>, Status> {
        let context = CallContext::of_grpc(&self.0, "penstock.v1.Limiter/Renew", &mut call);
        let answer = renew(&self.0, &context.permission, call.into_inner()).await;
        context.end(answer).map(Response::new)
    }
}

pub async fn check(
    limiter: &Arc<Limiter>,
    message: v1::CheckRequest,
    context: CallContext,
    http_headers: Option<&mut Vec<(&'static str, String)>>,
) -> Result<v1::CheckResponse, Status> {
    let request_id = read_request_id(&message.request_id)?;
    let for_http = message.for_http;
    let request = Request { request_id, ..read_request(message, context.deadline) };
    let rules = limiter.shared.rules();
    if let Some(cause) =
        why_cost_is_unpriced(&rules.policy, &request).filter(|_| !limiter.shared.settings.shadow)
    {
        let permitted = context.permission.check_request(&limiter.shared, &request);
        return context.end(permitted.and(Err(Status::invalid_argument(cause))));
    }
    let decision = context.decide(limiter, &rules, &request).await?;
    if let Some(list) = http_headers {
        headers::write(&decision, |name, value| list.push((name, value)));
    }
    let mut response = write_response(&request, &decision);
    if for_http {
        let mut add = |name: &str, value| drop(response.headers.insert(name.into(), value));
        headers::write(&decision, &mut add);
        denial::write_headers(&decision, &mut add);
        if let Some((content_type, body)) =
            decision.denying_limit().and_then(|limit| denial::body(&decision, limit))
        {
            response.denial_content_type = content_type.to_owned();
            response.denial_body = String::from_utf8_lossy(&body).into_owned();
        }
    }
    Ok(response)
}

pub async fn settle(
    limiter: &Arc<Limiter>,
    permission: &Permission,
    message: v1::SettleRequest,
) -> Result<v1::SettleResponse, Status> {
    permission.check_settle(&limiter.shared, message.reservation.as_bytes())?;
    let actual = Actual {
        cost: message.cost,
        amounts: read_amounts(message.amounts),
        overloaded: message.overloaded,
        status: message.status,
        pause: message.pause.map_or(0, read_pause),
    };
    request::check_amounts(&actual.amounts)?;
    match limiter.settle(message.reservation.as_bytes(), actual).await {
        Ok(Settlement { state, unpriced }) => Ok(v1::SettleResponse {
            warning: (!unpriced.is_empty()).then(|| {
                format!(
                    "no limit took this settle's {}: a settle corrects only limits with `hold`, by `cost` or by the amounts that they price",
                    unpriced.join(", ")
                )
            }),
            settled: state == SettleState::Settled,
            state: state.name().to_owned(),
        }),
        Err(SettleError::Store(failure)) => Err(request::unavailable(failure)),
        Err(refusal) => Err(Status::invalid_argument(refusal.to_string())),
    }
}

pub async fn renew(
    limiter: &Limiter,
    permission: &Permission,
    message: v1::RenewRequest,
) -> Result<v1::RenewResponse, Status> {
    permission.check_settle(&limiter.shared, message.reservation.as_bytes())?;
    let renewed = limiter.renew(message.reservation.as_bytes()).await;
    Ok(v1::RenewResponse { renewed: renewed.map_err(request::unavailable)? })
}

pub fn read_request(message: v1::CheckRequest, deadline: Option<Instant>) -> Request {
    let read = |descriptor: v1::Descriptor| Descriptor {
        entries: read_entries(descriptor.entries),
        cost: descriptor.cost.unwrap_or(1),
        has_own_cost: descriptor.cost.is_some(),
        refund: descriptor.refund,
        rate: None,
    };
    let descriptors = message.descriptors.into_iter().map(read).collect();
    let (amounts, no_wait) = (read_amounts(message.amounts), message.no_wait);
    Request { amounts, deadline, no_wait, ..Request::new(message.domain, descriptors) }
}

/// Uses the `Idempotency-Key` header as the message's request id.
pub fn add_idempotency_key(
    message: &mut v1::CheckRequest,
    headers: &HeaderMap,
) -> Result<(), Status> {
    for key in headers.get_all("idempotency-key") {
        if key.is_empty() {
            return Err(Status::invalid_argument("the header Idempotency-Key must not be empty"));
        }
        if !message.request_id.is_empty() && message.request_id != key.as_bytes() {
            return Err(Status::invalid_argument(
                "this call has two different request ids: give one `requestId` or one Idempotency-Key",
            ));
        }
        message.request_id = Bytes::copy_from_slice(key.as_bytes());
    }
    Ok(())
}

fn read_request_id(given: &[u8]) -> Result<Option<String>, Status> {
    if given.len() > MAX_REQUEST_ID_BYTES {
        let cause = format!("a request id has at most {MAX_REQUEST_ID_BYTES} bytes");
        return Err(Status::invalid_argument(cause));
    }
    match str::from_utf8(given) {
        Ok("") => Ok(None),
        Ok(text) if !text.contains(char::is_control) => Ok(Some(text.to_owned())),
        _ => Err(Status::invalid_argument("a request id is UTF-8 text with no control characters")),
    }
}

/// A pause that has already passed is none, since refusing the settle would lose its cost.
fn read_pause(pause: prost_types::Duration) -> Micros {
    let longest = Duration::from_micros(pauses::LONGEST);
    time::micros(Duration::try_from(pause).unwrap_or_default().min(longest))
}

fn read_amounts(amounts: HashMap<String, u64>) -> Amounts {
    amounts.into_iter().map(|(name, amount)| (name.into(), amount)).collect()
}

pub fn read_entries(entries: Vec<v1::Entry>) -> Vec<Entry> {
    entries.into_iter().map(|entry| Entry::new(entry.key, entry.value)).collect()
}

fn write_response(request: &Request, decision: &Decision) -> v1::CheckResponse {
    let places = (0..).zip(request.descriptors.iter().zip(&decision.descriptors));
    let unmatched =
        places.filter(|(_, (asked, matched))| matched.rule.is_none() && !asked.is_instruction());
    let hold = decision
        .reservation
        .as_ref()
        .and_then(|_| decision.limits.iter().filter_map(Applied::reserved_for).min());
    let (mut limits, mut shadows) = (Vec::with_capacity(decision.limits.len()), Vec::new());
    for (index, matched) in (0..).zip(&decision.descriptors) {
        for applied in decision.limits_of(matched) {
            if applied.limit.shadow { &mut shadows } else { &mut limits }
                .push(status(index, applied));
        }
    }
    v1::CheckResponse {
        allowed: decision.allowed,
        retry_after: wait(decision.retry),
        delay: duration(decision.delay),
        degraded: decision.is_degraded(),
        reservation: decision.reservation.clone().unwrap_or_default(),
        limits,
        shadows,
        unmatched: unmatched.map(|(place, _)| place).collect(),
        hold: hold.and_then(duration),
        ..v1::CheckResponse::default()
    }
}

fn status(descriptor_index: u32, applied: &Applied) -> v1::LimitStatus {
    let measured = |figure| if applied.is_measured() { figure } else { 0 };
    // Under `--shadow` nothing is denied, so a live limit is shown as allowing the call too.
    let is_waived = !applied.enforced && !applied.limit.shadow;
    v1::LimitStatus {
        descriptor_index,
        name: applied.limit.public_name.to_string(),
        algorithm: applied.limit.rate.algorithm.name().to_owned(),
        allowed: applied.reading.fits || is_waived,
        limit: applied.limit.rate.quota(),
        used: measured(applied.reading.used),
        remaining: measured(applied.reading.remaining),
        credit: measured(applied.reading.credit),
        reset_after: duration(measured(applied.reading.reset)),
        retry_after: wait(if is_waived { Wait::NONE } else { applied.reading.retry }),
        blocked: applied.reading.blocked_for > 0 && !is_waived,
        shortage: applied.shortage().filter(|_| !is_waived).unwrap_or_default().to_owned(),
    }
}

fn wait(wait: Wait) -> Option<prost_types::Duration> {
    match wait {
        Wait::For(span) => duration(span),
        Wait::Never => None,
    }
}

fn duration(span: Micros) -> Option<prost_types::Duration> {
    Duration::from_micros(span).try_into().ok()
}
