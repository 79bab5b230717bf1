//! Envoy's answer as the Go service words it.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value as Json, json};

use super::{Environment, stats::Stats};
use crate::{
    api::{DecidedCall, ResponseHook, envoy},
    limiter::{Applied, Decision},
    policy::HeaderFamilies,
    proto::{
        HeaderValue,
        rls::{RateLimitRequest, RateLimitResponse, rate_limit_response::Code},
    },
    time::whole_seconds,
};

pub struct GoResponses {
    /// None unless `LIMIT_RESPONSE_HEADERS_ENABLED` is set.
    header_names: Option<HeaderNames>,
    describes_request: bool,
    stats: Arc<Stats>,
}

struct HeaderNames {
    limit: String,
    remaining: String,
    reset: String,
}

impl GoResponses {
    pub fn new(env: &Environment, stats: Arc<Stats>) -> Result<Self> {
        let header_names = env.flag("LIMIT_RESPONSE_HEADERS_ENABLED")?.then(|| HeaderNames {
            limit: env.text("LIMIT_LIMIT_HEADER", "RateLimit-Limit"),
            remaining: env.text("LIMIT_REMAINING_HEADER", "RateLimit-Remaining"),
            reset: env.text("LIMIT_RESET_HEADER", "RateLimit-Reset"),
        });
        Ok(Self { header_names, describes_request: env.flag("RESPONSE_DYNAMIC_METADATA")?, stats })
    }

    /// The headers describe the last descriptor that denies, or else the first with least left, even
    /// if its limit is a shadow.
    fn add_headers(&self, decision: &Decision, response: &mut RateLimitResponse) {
        let limited = || {
            response
                .statuses
                .iter()
                .zip(&decision.descriptors)
                .filter(|(status, _)| status.current_limit.is_some())
        };
        let in_quota =
            |matched: &crate::limiter::Matched| matched.rule.is_some_and(|rule| rule.quota_mode);
        let denying = limited()
            .rfind(|(status, matched)| status.code() == Code::OverLimit && !in_quota(matched));
        let chosen = denying.or_else(|| limited().min_by_key(|(status, _)| status.limit_remaining));
        let Some((names, (status, _))) = self.header_names.as_ref().zip(chosen) else { return };
        let limit = status.current_limit.as_ref().map_or(0, |limit| limit.requests_per_unit);
        let figures = [
            (&names.limit, limit.into()),
            (&names.remaining, status.limit_remaining.into()),
            (&names.reset, status.duration_until_reset.unwrap_or_default().seconds),
        ];
        let headers = &mut response.response_headers_to_add;
        for (name, figure) in figures {
            // The policy's own headers may have the same names.
            if !headers.iter().any(|header| header.key.eq_ignore_ascii_case(name)) {
                headers.push(HeaderValue { key: name.clone(), value: figure.to_string() });
            }
        }
    }
}

impl ResponseHook for GoResponses {
    fn request_metadata(&self, message: &RateLimitRequest) -> Option<Map<String, Json>> {
        self.describes_request.then(|| describe(message))
    }

    fn respond(&self, call: DecidedCall) -> RateLimitResponse {
        self.stats.count(call.rules, call.request, call.decision, call.elapsed);
        let Ok(decision) = call.decision else { return RateLimitResponse::default() };
        let mut response = envoy::verdict(decision);
        for (status, matched) in response.statuses.iter_mut().zip(&decision.descriptors) {
            let classic = |applied: &&Applied| applied.limit.is_classic() && applied.is_measured();
            if let Some(applied) = decision.tightest_of(matched).filter(classic) {
                // The Go service gives each descriptor the end of its own window, and its own
                // verdict even under SHADOW_MODE.
                let seconds = whole_seconds(applied.reading.reset) as i64;
                status.duration_until_reset = Some(prost_types::Duration { seconds, nanos: 0 });
                status.set_code(if applied.reading.fits || applied.limit.shadow {
                    Code::Ok
                } else {
                    Code::OverLimit
                });
            }
        }
        let mut metadata = call.request_metadata.unwrap_or_default();
        if decision.limits.iter().any(|applied| applied.headers != HeaderFamilies::default()) {
            envoy::explain(decision, &mut response, &mut metadata);
        } else if self.describes_request {
            envoy::add_rule_metadata(decision, &mut metadata);
        }
        if self.header_names.is_some() {
            self.add_headers(decision, &mut response);
        }
        envoy::attach(decision, &mut response, metadata);
        response
    }
}

fn describe(message: &RateLimitRequest) -> Map<String, Json> {
    let text = |bytes| String::from_utf8_lossy(bytes);
    let descriptors = message.descriptors.iter().map(|descriptor| {
        let entries = descriptor
            .entries
            .iter()
            .map(|entry| format!("{}={}", text(&entry.key), text(&entry.value)));
        let mut fields = json!({ "entries": entries.collect::<Json>() });
        if let Some(limit) = &descriptor.limit {
            fields["limit"] = format!(
                "requests_per_unit:{} unit:{}",
                limit.requests_per_unit,
                limit.unit().as_str_name()
            )
            .into();
        }
        descriptor.hits_addend.inspect(|&cost| fields["hitsAddend"] = cost.into());
        fields
    });
    let mut fields = Map::from_iter([
        ("domain".into(), text(&message.domain).into()),
        ("descriptors".into(), descriptors.collect()),
    ]);
    fields.extend(
        (message.hits_addend != 0).then(|| ("hitsAddend".into(), message.hits_addend.into())),
    );
    fields
}
