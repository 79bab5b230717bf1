//! Manifests and files that work with envoyproxy/ratelimit work unchanged.

use std::fs;

use crate::support::{
    client::{RateLimitRequest, request},
    drop_in::Launch,
    penstock::{Penstock, command, policy},
    process::eventually,
    project,
    redis::Redis,
};

const THREE: &str = "- { key: k, rate_limit: { unit: year, requests_per_unit: 3 } }";

/// The words of the image's command, after the program.
fn image_arguments() -> Vec<String> {
    let dockerfile = fs::read_to_string(project("deploy/Dockerfile")).unwrap();
    let words: Vec<String> =
        serde_json::from_str(dockerfile.split_once("\nCMD ").unwrap().1).unwrap();
    words[1..].to_vec()
}

#[tokio::test]
async fn a_manifest_with_no_command_gets_the_go_service() {
    let redis = Redis::start();
    let launch = Launch::new(&redis, "");
    launch.write("data/ratelimit/config/policy.yaml", &policy(THREE));
    let mut image = command();
    image.args(image_arguments());
    let server = launch.start_as(image);
    assert_eq!(server.grpc().await.admitted("k", 10).await, 3);
    assert_eq!(redis.run::<Vec<String>>("KEYS test_k_*").len(), 1);
}

#[test]
fn without_its_variables_the_images_command_is_serve_which_warns_of_them() {
    let mut image = command();
    image.arg(&image_arguments()[0]).env("REDIS_URL", "set-by-the-platform");
    let server = Penstock::start_as(image, THREE);
    assert_eq!(server.admitted("k", 10), 3);
    assert!(!server.process.log().contains("`serve` ignores"));

    let mut confused = command();
    confused.env("RUNTIME_ROOT", "/data");
    let warnings = Penstock::start_with(confused, THREE, &[]).logged("`serve` ignores");
    assert_eq!(warnings[0]["variables"], "RUNTIME_ROOT");
}

#[tokio::test]
async fn shadow_mode_inside_a_classic_rate_limit_switches_nothing_off() {
    let rules = "\
- { key: k, descriptors: [{ key: j, rate_limit: { unit: year, requests_per_unit: 1, shadow_mode: true } }] }
- { key: own, rate_limit: { algorithm: gcra, limit: 1, per: 1d, shadow_mode: true } }";
    let redis = Redis::start();
    let server = Launch::new(&redis, "").serve(rules);
    let client = server.grpc().await;
    assert_eq!([client.admitted("k,j", 3).await, client.admitted("own", 3).await], [1, 3]);
    eventually("it warns", || server.process.log().find("`shadow_mode` has no effect"));
    assert_eq!(Penstock::start(rules, &[]).admitted("k,j", 3), 3);
}

#[tokio::test]
async fn a_policy_is_found_wherever_the_go_service_finds_it() {
    let redis = Redis::start();
    for path in ["config.yaml", "config.d/limits.yaml", "config/deeper/limits"] {
        let launch = Launch::new(&redis, &format!("CACHE_KEY_PREFIX={path}"));
        launch.write(&format!("data/ratelimit/{path}"), &policy(THREE));
        launch.write("data/ratelimit/configuration.yaml", "not a policy");
        assert_eq!(launch.start().grpc().await.admitted("k", 10).await, 3, "{path}");
    }
    let launch = Launch::new(&redis, "RUNTIME_WATCH_ROOT=false");
    launch.write("data/ratelimit/config.yaml", "not a policy");
    assert_eq!(launch.serve(THREE).grpc().await.admitted("k", 10).await, 3);
}

#[tokio::test]
async fn a_repeated_descriptor_shows_the_count_after_its_own_hits() {
    let redis = Redis::start();
    let server = Launch::new(&redis, "").serve(THREE);
    let answer = server.grpc().await.ask("k k k*2").await;
    let left: Vec<_> = answer.statuses.iter().map(|status| status.limit_remaining).collect();
    assert_eq!(left, [2, 1, 0]);
    let stats = server.get("DEBUG_PORT", "/stats").body;
    assert!(stats.contains("k.near_limit: 1\n") && stats.contains("k.over_limit: 1\n"), "{stats}");
}

const TWO_RULES: &str = "\
- { key: a, quota_mode: true, metadata: { of: a }, rate_limit: { unit: year, requests_per_unit: 1 } }
- { key: b, rate_limit: { unit: year, requests_per_unit: 2 } }";

/// With an override of no requests a year on the descriptor at `overridden`.
fn overriding(descriptors: &str, overridden: usize) -> RateLimitRequest {
    let mut call = request(descriptors);
    call.descriptors[overridden].limit.get_or_insert_default().unit = 6;
    call
}

#[tokio::test]
async fn metadata_comes_only_from_rules_that_applied_and_passed() {
    let redis = Redis::start();
    let server =
        Launch::new(&redis, "RESPONSE_DYNAMIC_METADATA=true SHADOW_MODE=true").serve(TWO_RULES);
    let client = server.grpc().await;
    let overridden = client.send(overriding("a*0", 0)).await.unwrap();
    assert!(format!("{overridden:?}").contains(r#"StringValue("unit:YEAR")"#), "{overridden:?}");
    let answers = [overridden, client.ask("a").await, client.ask("a").await];
    let has_metadata =
        answers.map(|answer| answer.dynamic_metadata.unwrap().fields.contains_key("metadata"));
    assert_eq!(has_metadata, [false, true, false]);
}

#[tokio::test]
async fn headers_tell_of_the_last_denial_that_is_not_a_quotas() {
    let redis = Redis::start();
    for (variables, call, limit) in [
        ("", request("a*9 b*9"), "2"),
        ("QUOTA_MODE=true", request("a*9 b*9"), "1"),
        ("", request("b*9 a*9"), "2"),
        ("", overriding("b*9 a*9", 1), "0"),
    ] {
        let variables = format!("LIMIT_RESPONSE_HEADERS_ENABLED=true {variables}");
        let server = Launch::new(&redis, &variables).serve(TWO_RULES);
        let answer = server.grpc().await.send(call).await.unwrap();
        assert_eq!(answer.response_headers_to_add[0].value, limit, "{variables}");
    }
}
