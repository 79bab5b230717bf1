//! Envoy's `RateLimitService`.

use std::{sync::Arc, time::Duration};

use futures_util::{TryFutureExt, future::BoxFuture};
use prost_types::{Struct, Value, value::Kind};
use serde_json::{Map, Value as Json};
use tonic::Status;

use super::{denial, headers, request::CallContext};
use crate::{
    algorithm::Wait,
    limiter::{Applied, Decision, Descriptor, Limiter, Matched, RateOverride, Request, Rules},
    policy::{Entry, Limit, Rule},
    proto::{
        HeaderValue,
        common::RateLimitDescriptor,
        rls::{
            RateLimitRequest, RateLimitResponse,
            rate_limit_response::{Code, DescriptorStatus, RateLimit, rate_limit::Unit},
            rate_limit_service_server::RateLimitService,
        },
    },
    time::{self, DAY, HOUR, Instant, MINUTE, Micros, SECOND, YEAR},
};

/// Longest first. A request's units have the same numbers as a response's.
const UNITS: [(Unit, Micros); 7] = [
    (Unit::Year, YEAR),
    (Unit::Month, 30 * DAY),
    (Unit::Week, 7 * DAY),
    (Unit::Day, DAY),
    (Unit::Hour, HOUR),
    (Unit::Minute, MINUTE),
    (Unit::Second, SECOND),
];

/// Builds the response in place of the code in this module. Drop-in mode has one.
pub trait ResponseHook: Send + Sync {
    /// Returns dynamic metadata that describes the request. Called first, as deciding consumes `message`.
    fn request_metadata(&self, message: &RateLimitRequest) -> Option<Map<String, Json>>;

    /// Also called when the decision is an error. The caller then gets that error, not this response.
    fn respond(&self, call: DecidedCall) -> RateLimitResponse;
}

/// What a [`ResponseHook`] makes its response from.
pub struct DecidedCall<'a> {
    pub rules: &'a Rules,
    pub request: &'a Request,
    /// What [`ResponseHook::request_metadata`] returned for this call.
    pub request_metadata: Option<Map<String, Json>>,
    pub decision: Result<&'a Decision<'a>, &'a Status>,
    /// How long the decision took.
    pub elapsed: Duration,
}

#[derive(Clone)]
pub struct EnvoyService {
    pub limiter: Arc<Limiter>,
    pub response_hook: Option<Arc<dyn ResponseHook>>,
}

/// Written without `async_trait`, whose future would keep room for the whole request while it waits.
impl RateLimitService for EnvoyService {
    fn should_rate_limit<'service: 'call, 'call>(
        &'service self,
        mut call: tonic::Request<RateLimitRequest>,
    ) -> BoxFuture<'call, Result<tonic::Response<RateLimitResponse>, Status>> {
        const METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let context = CallContext::of_grpc(&self.limiter, METHOD, &mut call);
        Box::pin(self.answer(call.into_inner(), context).map_ok(tonic::Response::new))
    }
}

impl EnvoyService {
    pub(super) fn answer(
        &self,
        message: RateLimitRequest,
        context: CallContext,
    ) -> impl Future<Output = Result<RateLimitResponse, Status>> {
        let hook = self.response_hook.as_deref();
        let hooked = hook.map(|hook| (hook, hook.request_metadata(&message), time::now()));
        let request = read_request(message, context.deadline);
        async move {
            let rules = self.limiter.shared.rules();
            let decision = context.decide(&self.limiter, &rules, &request).await;
            if let Some((hook, request_metadata, started)) = hooked {
                let response = hook.respond(DecidedCall {
                    rules: &rules,
                    request: &request,
                    request_metadata,
                    decision: decision.as_ref(),
                    elapsed: time::now() - started,
                });
                return decision.map(|_| response);
            }
            let decision = decision?;
            let mut response = verdict(&decision);
            let mut metadata = Map::new();
            explain(&decision, &mut response, &mut metadata);
            attach(&decision, &mut response, metadata);
            Ok(response)
        }
    }
}

fn read_request(message: RateLimitRequest, deadline: Option<Instant>) -> Request {
    let read = |descriptor: RateLimitDescriptor| Descriptor {
        cost: descriptor.hits_addend.unwrap_or(message.hits_addend.max(1).into()),
        has_own_cost: descriptor.hits_addend.is_some(),
        refund: descriptor.is_negative_hits,
        rate: descriptor.limit.map(|limit| {
            let unit = UNITS.iter().find(|(unit, _)| *unit as i32 == limit.unit);
            let units = limit.unit_multiplier.unwrap_or(1).into();
            let period = unit.map_or(0, |(_, size)| size.saturating_mul(units));
            RateOverride { limit: limit.requests_per_unit.into(), period }
        }),
        entries: (descriptor.entries.into_iter())
            .map(|entry| Entry::new(entry.key, entry.value))
            .collect(),
    };
    let descriptors = message.descriptors.into_iter().map(read).collect();
    Request { deadline, no_wait: false, ..Request::new(message.domain, descriptors) }
}

/// Returns a response with only the overall code and each descriptor's status.
pub fn verdict(decision: &Decision) -> RateLimitResponse {
    RateLimitResponse {
        overall_code: code(!decision.allowed),
        statuses: decision.descriptors.iter().map(|matched| status(decision, matched)).collect(),
        ..RateLimitResponse::default()
    }
}

/// Adds the rate-limit headers, the body of a denial, and the metadata of the decision and its rules.
pub fn explain(
    decision: &Decision,
    response: &mut RateLimitResponse,
    metadata: &mut Map<String, Json>,
) {
    let mut add_header = |key: &str, value| {
        response.response_headers_to_add.push(HeaderValue { key: key.to_owned(), value });
    };
    headers::write(decision, &mut add_header);
    denial::write_headers(decision, &mut add_header);
    if let Some(denying_limit) = decision.denying_limit() {
        if let Some((content_type, body)) = denial::body(decision, denying_limit) {
            add_header("Content-Type", content_type.to_owned());
            response.raw_body = body.into();
        }
        metadata.insert("denied_by".into(), (*denying_limit.limit.public_name).into());
        metadata.extend(denying_limit.shortage().map(|short| ("shortage".into(), short.into())));
    }
    if decision.is_degraded() {
        metadata.insert("degraded".into(), true.into());
    }
    let passed = |matched: &&Matched| !decision.limits_of(matched).iter().any(Applied::denies);
    let limited = decision.descriptors.iter().filter(|matched| !matched.limits.is_empty());
    add_rule_metadata(limited.filter(passed).filter_map(|matched| matched.rule), metadata);
}

pub fn add_rule_metadata<'r>(
    rules: impl Iterator<Item = &'r Rule>,
    metadata: &mut Map<String, Json>,
) {
    for rule_metadata in rules.filter_map(|rule| rule.metadata.as_ref()) {
        merge(metadata.entry("metadata").or_insert_with(|| Map::new().into()), rule_metadata);
    }
}

/// Sets the dynamic metadata, with the reservation if there is one.
pub fn attach(
    decision: &Decision,
    response: &mut RateLimitResponse,
    mut metadata: Map<String, Json>,
) {
    if let Some(id) = &decision.reservation {
        metadata.insert("reservation".into(), id.as_str().into());
    }
    response.dynamic_metadata = (!metadata.is_empty()).then(|| to_struct(metadata));
}

fn code(denies: bool) -> i32 {
    if denies { Code::OverLimit } else { Code::Ok }.into()
}

fn status(decision: &Decision, matched: &Matched) -> DescriptorStatus {
    let applied = decision.tightest_of(matched);
    let mut status = DescriptorStatus {
        code: code(applied.is_some_and(Applied::denies)),
        limit_remaining: if matched.unlimited { u32::MAX } else { 0 },
        ..DescriptorStatus::default()
    };
    // An unchecked limit has no real figures. Leave them out, or Envoy would make headers from them.
    if let Some(applied) = applied.filter(|applied| applied.is_measured() || applied.denies()) {
        let retry = if decision.allowed { applied.reading.retry } else { decision.retry };
        let seconds = headers::seconds_to_reset(applied, retry);
        let never_fits = applied.denies() && retry == Wait::Never && !applied.limit.is_classic();
        status.current_limit = (!applied.is_private).then(|| current_limit(&applied.limit));
        status.limit_remaining = headers::remaining_shown(applied).try_into().unwrap_or(u32::MAX);
        status.duration_until_reset =
            (!never_fits).then_some(prost_types::Duration { seconds: seconds as i64, nanos: 0 });
    }
    status
}

pub fn current_limit(limit: &Limit) -> RateLimit {
    // This is the public name, because Envoy prints it in a header without escaping it.
    let name = limit.name.as_ref().map_or_else(String::new, |_| limit.public_name.to_string());
    if limit.rate.algorithm.has_permits() {
        let requests_per_unit = limit.rate.limit.try_into().unwrap_or(u32::MAX);
        return RateLimit { requests_per_unit, name, ..RateLimit::default() };
    }
    // Envoy's shortest unit is a second, so 5 in 100 ms is reported as 50 in a second.
    let scale = SECOND / num_integer::gcd(limit.rate.period, SECOND);
    let period = u128::from(limit.rate.period) * u128::from(scale);
    let fitting = UNITS.into_iter().find(|(_, size)| period.is_multiple_of((*size).into()));
    let (unit, size) = fitting.unwrap_or((Unit::Second, SECOND));
    let units = (period / u128::from(size)).try_into().unwrap_or(u32::MAX);
    RateLimit {
        requests_per_unit: (limit.rate.limit * scale).try_into().unwrap_or(u32::MAX),
        unit: unit.into(),
        name,
        unit_multiplier: (units != 1).then_some(units),
    }
}

/// Merges rule metadata. The first descriptor to set a key wins, as in envoyproxy/ratelimit.
fn merge(into: &mut Json, from: &Map<String, Json>) {
    let Json::Object(into) = into else { return };
    for (key, value) in from {
        let present = into.entry(key).or_insert_with(|| value.clone());
        if let Json::Object(nested) = value {
            merge(present, nested);
        }
    }
}

fn to_struct(object: Map<String, Json>) -> Struct {
    Struct { fields: object.into_iter().map(|(key, value)| (key, to_value(value))).collect() }
}

fn to_value(json: Json) -> Value {
    match json {
        Json::Null => Kind::NullValue(0).into(),
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => number.as_f64().unwrap_or_default().into(),
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(to_value).collect::<Vec<_>>().into(),
        Json::Object(object) => Kind::StructValue(to_struct(object)).into(),
    }
}
