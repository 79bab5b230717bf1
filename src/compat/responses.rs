//! Builds the response to Envoy as the Go service does.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value as Json, json};

use super::{Environment, stats::Stats};
use crate::{
    api::{DecidedCall, ResponseHook, envoy},
    limiter::{Applied, Decision, Request},
    policy::{HeaderFamilies, Rule},
    proto::{
        HeaderValue,
        rls::{
            RateLimitRequest, RateLimitResponse,
            rate_limit_response::{Code, DescriptorStatus},
        },
    },
    time::whole_seconds,
};

pub struct GoResponses {
    /// None unless `LIMIT_RESPONSE_HEADERS_ENABLED` is set.
    header_names: Option<HeaderNames>,
    describes_request: bool,
    all_quota: bool,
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
        let describes_request = env.flag("RESPONSE_DYNAMIC_METADATA")?;
        Ok(Self { header_names, describes_request, all_quota: env.flag("QUOTA_MODE")?, stats })
    }

    /// The headers describe the last descriptor that denies, or else the first with least left, even
    /// if its limit is a shadow.
    fn add_headers(
        &self,
        request: &Request,
        decision: &Decision,
        response: &mut RateLimitResponse,
    ) {
        let limited = || limited(request, decision, &response.statuses);
        let in_quota =
            |rule: Option<&Rule>| self.all_quota || rule.is_some_and(|rule| rule.quota_mode);
        let denying =
            limited().rfind(|(status, rule)| status.code() == Code::OverLimit && !in_quota(*rule));
        let tightest = || limited().min_by_key(|(status, _)| status.limit_remaining);
        let chosen = denying.or_else(tightest).filter(|(status, _)| {
            status.limit_remaining < u32::MAX && status.current_limit.is_some()
        });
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
            let limited = limited(call.request, decision, &response.statuses);
            let passed = limited.filter(|(status, _)| status.code() == Code::Ok);
            envoy::add_rule_metadata(passed.filter_map(|(_, rule)| rule), &mut metadata);
        }
        if self.header_names.is_some() {
            self.add_headers(call.request, decision, &mut response);
        }
        envoy::attach(decision, &mut response, metadata);
        response
    }
}

/// Returns the statuses that have a limit, each with its rule, or None if the caller's override replaced it.
fn limited<'a>(
    request: &'a Request,
    decision: &'a Decision,
    statuses: &'a [DescriptorStatus],
) -> impl DoubleEndedIterator<Item = (&'a DescriptorStatus, Option<&'a Rule>)> {
    let rules = request.descriptors.iter().zip(&decision.descriptors).map(|(asked, matched)| {
        matched.rule.filter(|_| asked.rate.is_none() || matched.ignored_override)
    });
    statuses.iter().zip(rules).filter(|(status, _)| status.current_limit.is_some())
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
            // Protobuf's text format leaves a zero out.
            let number = match limit.requests_per_unit {
                0 => String::new(),
                number => format!("requests_per_unit:{number} "),
            };
            fields["limit"] = format!("{number}unit:{}", limit.unit().as_str_name()).into();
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
