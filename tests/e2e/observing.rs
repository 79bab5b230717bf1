//! Health, reflection, metrics and the denial log.

use futures_util::stream;
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::support::{
    client,
    penstock::Penstock,
    process::{eventually, in_time, now},
    project,
    redis::Redis,
};

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
const RULES: &str = "\
- { key: k, rate_limit: { name: hourly, algorithm: sliding_log, limit: 10, per: 1h } }
- { key: token, redact: true, rate_limit: { unit: day, requests_per_unit: 0 } }";

#[tokio::test]
async fn health_and_reflection_know_the_service() {
    let server = Penstock::start(RULES, &[]);
    let channel = server.grpc().await.channel;
    for service in ["", SERVICE] {
        let question = HealthCheckRequest { service: service.into() };
        let answer = HealthClient::new(channel.clone()).check(question).await.unwrap();
        assert_eq!(answer.get_ref().status(), health_check_response::ServingStatus::Serving);
    }
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let questions =
        stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
    let answers = ServerReflectionClient::new(channel).server_reflection_info(questions).await;
    let answer = in_time("it lists them", answers.unwrap().into_inner().message()).await.unwrap();
    assert!(format!("{answer:?}").contains(SERVICE));
}

#[test]
fn the_metrics_listener_cannot_spend() {
    let server = Penstock::start(RULES, &["--metrics-addr", "127.0.0.1:0"]);
    let address = server.address("metrics");
    for path in ["/metrics", "/healthcheck", "/readyz"] {
        assert_eq!((client::get(address, path, &[]).status, server.get(path).status), (200, 200));
    }
    assert_eq!(client::send("POST", address, "/json", &[], "{}").status, 404);
}

#[tokio::test]
async fn metrics_count_what_happened_and_are_all_documented() {
    let redis = Redis::start();
    let server = Penstock::start(RULES, &["--redis", &redis.url()]);
    let client = server.grpc().await;
    assert_eq!(client.admitted("k*3 other", 4).await, 3);
    for (series, value) in [
        (r#"penstock_decisions_total{domain="test",rule="k",result="allowed"}"#, 3.0),
        (r#"penstock_decisions_total{domain="test",rule="k",result="denied"}"#, 1.0),
        ("penstock_cost_total", 9.0),
        ("penstock_near_limit_total", 1.0),
        (r#"penstock_unmatched_total{domain="test"}"#, 4.0),
        (r#"penstock_rule_limit{domain="test",rule="k",name="hourly"}"#, 10.0),
        ("penstock_call_duration_seconds_count", 4.0),
        ("penstock_store_batch_size_sum", 4.0),
        ("penstock_store_up", 1.0),
    ] {
        assert_eq!(server.metric(series), value, "{series}");
    }
    let manual = std::fs::read_to_string(project("docs/metrics.md")).unwrap();
    let page = server.get("/metrics").body;
    assert!(page.contains("# TYPE process_cpu_seconds_total counter\n"));
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
    }
}

#[tokio::test]
async fn the_denial_log_is_capped_escaped_and_redacted() {
    let long = format!("k=\n\u{1b}[2J\"{}*11", "x".repeat(50_000));
    let server = Penstock::start(RULES, &["--denial-log-rate", "1"]);
    let client = server.grpc().await;
    let started = now();
    assert_eq!(client.admitted(&long, 200).await + client.admitted("token=hunter2", 1).await, 0);
    let lines = eventually("both rules have logged", || {
        Some(server.logged("denied")).filter(|all| all.iter().any(|line| line["rule"] == "token"))
    });
    // One line for `token`, and one for `k` in each second that the calls touched.
    let seconds = started.elapsed().as_secs() as usize + 2;
    assert!(lines.len() <= 1 + seconds, "{} lines", lines.len());
    assert_eq!([&lines[0]["name"], &lines[0]["reason"]], ["hourly", "never_fits"]);
    let descriptor = lines[0]["descriptor"].as_str().unwrap();
    assert!(descriptor.starts_with("k=\n\u{1b}[2J\"xx") && descriptor.len() < 128);
    assert!(
        !server.process.log().contains(['\u{1b}']) && !server.process.log().contains("hunter2")
    );
}
