//! Tests of the responses to Envoy, each run on both the memory store and Redis.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::{envoy::EnvoyService, json as wire, request::CallContext};
use crate::{
    limiter::testing::Rig,
    time::{Clock, SECOND},
};

/// Returns the response to these descriptors as JSON, with its headers by name and its body decoded.
async fn ask(rig: &Rig, descriptors: Json) -> Json {
    let request = json!({ "domain": "test", "descriptors": descriptors }).to_string();
    let mut answers = Vec::new();
    for limiter in &rig.limiters {
        let message = wire::decode(request.as_bytes());
        answers.push(
            EnvoyService { limiter: limiter.clone(), response_hook: None }
                .answer(message.unwrap(), CallContext::default())
                .await
                .unwrap(),
        );
    }
    assert_eq!(answers[0], answers[1]);
    let answer = &answers[0];
    let text = wire::encode(answer).unwrap();
    let mut shown: Json = serde_json::from_slice(&text).unwrap();
    let headers = answer.response_headers_to_add.iter().map(|one| (&one.key, &one.value));
    shown["headers"] = json!(headers.collect::<BTreeMap<_, _>>());
    shown["body"] = serde_json::from_slice(&answer.raw_body).unwrap_or_default();
    shown
}

fn costing(key: &str, cost: u64) -> Json {
    json!({ "entries": [{ "key": key, "value": "v" }], "hitsAddend": cost })
}

const TWO_LIMITS: &str = "\
- key: k
  headers: [draft_06, x_ratelimit, draft_10]
  rate_limits:
  - { name: minute, algorithm: token_bucket, limit: 60, per: 1m }
  - { name: hour, algorithm: fixed_window, limit: 100, per: 1h }";

#[tokio::test]
async fn an_allowed_call_describes_the_limit_with_least_left() {
    let answer = ask(&Rig::start(TWO_LIMITS).await, json!([costing("k", 18)])).await;
    let expected = json!({
        "RateLimit-Limit": "60", "RateLimit-Remaining": "42", "RateLimit-Reset": "18",
        "X-RateLimit-Limit": "60", "X-RateLimit-Remaining": "42", "X-RateLimit-Reset": "18",
        "RateLimit-Policy": r#""minute";q=60;w=60, "hour";q=100;w=3600"#,
        "RateLimit": r#""minute";r=42;t=18, "hour";r=82;t=3600"#,
    });
    assert_eq!(answer["headers"], expected);
    let limit = json!({ "requestsPerUnit": 60, "unit": "MINUTE", "name": "minute" });
    let status = json!({ "code": "OK", "currentLimit": limit, "limitRemaining": 42, "durationUntilReset": "18s" });
    assert_eq!(answer["statuses"], json!([status]));
    assert!(answer["rawBody"].is_null() && answer["dynamicMetadata"].is_null());
}

#[tokio::test]
async fn a_denial_describes_the_limit_that_denies_longest() {
    let rig = Rig::start(TWO_LIMITS).await;
    ask(&rig, json!([costing("k", 40)])).await;
    rig.at("599.5s");
    ask(&rig, json!([costing("k", 60)])).await;
    let answer = ask(&rig, json!([costing("k", 1)])).await;
    assert_eq!(answer["overallCode"], "OVER_LIMIT");
    for (name, value) in [
        ("RateLimit-Limit", "100"),
        ("RateLimit-Remaining", "0"),
        ("RateLimit-Reset", "3001"),
        ("RateLimit", r#""minute";r=0;t=1, "hour";r=0;t=3001"#),
        ("Retry-After", "3001"),
        ("Content-Type", "application/problem+json"),
    ] {
        assert_eq!(answer["headers"][name], value, "{name}");
    }
    assert_eq!(answer["statuses"][0]["durationUntilReset"], "3001s");
    assert_eq!(answer["dynamicMetadata"], json!({ "denied_by": "hour" }));
    assert_eq!(answer["body"]["violated-policies"], json!(["minute", "hour"]));
    assert_eq!(
        answer["body"]["type"],
        "https://iana.org/assignments/http-problem-types#quota-exceeded"
    );
}

#[tokio::test]
async fn the_reset_can_be_a_unix_time_and_the_list_can_follow_draft_12() {
    let families = "draft_06, x_ratelimit_epoch, draft_12";
    let rig = Rig::start(&TWO_LIMITS.replace("draft_06, x_ratelimit, draft_10", families)).await;
    let unix = |seconds: u64| (Clock::MANUAL_START / SECOND + seconds).to_string();
    rig.at("100.5s");
    let expected = json!({
        "RateLimit-Limit": "60", "RateLimit-Remaining": "42", "RateLimit-Reset": "18",
        "X-RateLimit-Limit": "60", "X-RateLimit-Remaining": "42", "X-RateLimit-Reset": unix(119),
        "RateLimit-Policy": r#""minute";q=60;w=60, "hour";q=100;w=3600"#,
        "RateLimit": r#""minute";a=42;w=18, "hour";a=82;w=3500"#,
    });
    assert_eq!(ask(&rig, json!([costing("k", 18)])).await["headers"], expected);
    rig.at("200.25s");
    ask(&rig, json!([costing("k", 60)])).await;
    for _asked_then_cached in 0..2 {
        let denial = ask(&rig, json!([costing("k", 30)])).await;
        assert_eq!(denial["headers"]["X-RateLimit-Reset"], unix(3600));
    }
}

#[tokio::test]
async fn a_cost_that_can_never_fit_gets_a_reason_and_no_retry_time() {
    let answer = ask(&Rig::start(TWO_LIMITS).await, json!([costing("k", u64::MAX)])).await;
    assert_eq!(answer["overallCode"], "OVER_LIMIT");
    assert!(answer["headers"]["Retry-After"].is_null());
    assert!(answer["statuses"][0]["durationUntilReset"].is_null());
    assert!(answer["body"]["detail"].as_str().unwrap().contains("no retry will pass"));
}

#[tokio::test]
async fn a_status_fits_any_limit_into_envoys_fields() {
    let rig = Rig::start(
        "- { key: a, rate_limit: { algorithm: sliding_log, limit: 10, per: 15m } }\n\
         - { key: b, rate_limit: { algorithm: sliding_log, limit: 5, per: 100ms } }\n\
         - { key: c, rate_limit: { algorithm: fixed_window, limit: 1000000000000, per: 1d } }\n\
         - { key: d, rate_limit: { unlimited: true } }",
    )
    .await;
    let answer = ask(&rig, ["a", "b", "c", "d", "e"].map(|key| costing(key, 1)).into()).await;
    let of = |index: usize, field: &str| answer["statuses"][index][field].clone();
    assert_eq!(
        of(0, "currentLimit"),
        json!({ "requestsPerUnit": 10, "unit": "MINUTE", "unitMultiplier": 15 })
    );
    assert_eq!(of(1, "currentLimit"), json!({ "requestsPerUnit": 50, "unit": "SECOND" }));
    assert_eq!([of(2, "limitRemaining"), of(3, "limitRemaining")], [u32::MAX; 2]);
    assert_eq!(answer["statuses"][4], json!({ "code": "OK" }));
}

#[tokio::test]
async fn shadows_never_show_and_names_stay_text() {
    let rig = Rig::start(
        "- { key: shadow, shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 0 } }\n\
         - { key: quiet, headers: [], rate_limit: { unit: day, requests_per_unit: 5 } }\n\
         - { key: odd, rate_limit: { name: \"a\\\"\\r\\né\", unit: day, requests_per_unit: 5 } }",
    )
    .await;
    let answer = ask(&rig, json!([costing("shadow", 1), costing("quiet", 1)])).await;
    assert_eq!((&answer["overallCode"], &answer["headers"]), (&json!("OK"), &json!({})));
    let answer = ask(&rig, json!([costing("odd", 1)])).await;
    assert_eq!(answer["headers"]["RateLimit"], r#""a%22%0D%0A%C3%A9";r=4;t=86400"#);
    assert_eq!(answer["statuses"][0]["currentLimit"]["name"], "a%22%0D%0A%C3%A9");
}

#[tokio::test]
async fn an_override_and_a_refund_are_read_from_the_wire() {
    let rig = Rig::start("- key: other").await;
    let mut descriptor = costing("k", 4);
    descriptor["limit"] = json!({ "requestsPerUnit": 9, "unit": "MINUTE", "unitMultiplier": 5 });
    let answer = ask(&rig, json!([descriptor])).await;
    assert_eq!(answer["headers"]["RateLimit"], r#""override";r=5;t=300"#);
    descriptor["isNegativeHits"] = true.into();
    assert_eq!(ask(&rig, json!([descriptor])).await["statuses"][0]["limitRemaining"], 9);
}

#[tokio::test]
async fn the_metadata_of_rules_that_passed_is_returned() {
    let rule = |key: &str, limit| {
        let limit = format!("rate_limit: {{ unit: day, requests_per_unit: {limit} }}");
        format!(
            "- {{ key: {key}, quota_mode: on, {limit}, metadata: {{ to: {key}, {key}: [1, yes] }} }}\n"
        )
    };
    let rig = Rig::start(&[rule("a", 0), rule("b", 1), rule("c", 1)].concat()).await;
    let answer = ask(&rig, ["a", "b", "c"].map(|key| costing(key, 1)).into()).await;
    let expected = json!({ "metadata": { "to": "b", "b": [1.0, true], "c": [1.0, true] } });
    assert_eq!(answer["dynamicMetadata"], expected);
}
