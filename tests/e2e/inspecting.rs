//! `explain` and `top`.

use serde_json::Value as Json;

use crate::{
    operating::cli,
    support::{
        client::{self, check_body},
        mode::{ALGORITHMS, a_rule_for_each_algorithm},
        penstock::Penstock,
        process::now,
        redis::Redis,
    },
};

const RULES: &str = "\
- key: user
  rate_limits:
  - { name: burst, algorithm: token_bucket, limit: 2, per: 1s, burst: 120 }
  - { name: daily, algorithm: sliding_log, limit: 50000, per: 1d }
- { key: api_key, redact: true, rate_limit: { unit: year, requests_per_unit: 1 } }";

#[tokio::test]
async fn explain_gives_the_rule_in_words_and_a_server_adds_the_state() {
    let redis = Redis::start();
    let server = Penstock::start(RULES, &["--redis", &redis.url()]);
    let (code, text) =
        cli(&server, &format!("explain --config {} test user=a User=a", server.config.display()));
    for part in [
        "user=a matches `user` at",
        "policy.yaml:3",
        "bursts of 120, then 2 a second",
        "not limited: keys are case",
    ] {
        assert!(code == 0 && text.contains(part) && !text.contains("left"), "{part} in {text}");
    }
    server.grpc().await.ask("user=a*7").await;
    for _ in 0..2 {
        let (_, text) =
            cli(&server, &format!("explain --admin-addr {} test user=a", server.address("admin")));
        assert!(text.contains("49993 of 50000 left"), "{text}");
        assert!(redis.run::<bool>(&format!("EXISTS {}", text.trim().rsplit(' ').next().unwrap())));
    }
    assert_eq!(server.metric("penstock_decisions_total"), 1.0);
}

#[tokio::test]
async fn top_merges_replicas_and_honours_redact() {
    let servers = [(); 2].map(|()| Penstock::start(RULES, &[]));
    for server in &servers {
        let client = server.grpc().await;
        client.admitted("user=\u{1b}[2J", 20).await;
        client.admitted("api_key=hunter2", 5).await;
        client.admitted("API-Key=hunter2,x=y", 3).await;
    }
    let (_, text) = cli(&servers[0], "top");
    assert!(
        text.contains("on 1 replica.")
            && text.contains(r"user=\u{1b}[2J")
            && !text.contains("hunter2"),
        "{text}"
    );
    let both = servers.each_ref().map(|server| server.address("admin")).join(",");
    let report: Json =
        serde_json::from_str(&cli(&servers[0], &format!("top --json --admin-addr {both}")).1)
            .unwrap();
    let first = |list: &str, figure: &str| report[list][0][figure].as_u64().unwrap();
    assert_eq!(
        [
            first("busiest", "calls"),
            first("denied", "calls"),
            first("denied", "denied"),
            first("unmatched", "calls")
        ],
        [40, 10, 8, 6]
    );
}

#[test]
fn explain_gives_the_verdict_that_a_check_gives() {
    let (redis, rules) = (Redis::start(), a_rule_for_each_algorithm(5) + RULES);
    let server = Penstock::start(&rules, &["--redis", &redis.url()]);
    let retry = |answer: &Json| {
        answer["retryAfter"].as_str().map(|text| text.trim_end_matches('s').parse::<f64>().unwrap())
    };
    for key in ALGORITHMS.into_iter().filter(|key| *key != "concurrency") {
        assert!(server.check(&format!("{key}=a*3")).allowed, "{key}");
        // The one that is allowed comes last, since it spends.
        for call in ["a*9", "a*3", "a*1"].map(|call| format!("{key}={call} user=u*0")) {
            let mut body = check_body("test", &call);
            body["noWait"] = true.into();
            let explain = || {
                client::send("POST", server.address("admin"), "/v1/explain", &[], &body.to_string())
                    .json()
            };
            let (started, explained) = (now(), explain());
            let checked = server.post("/v1/check", &body).json();
            assert_eq!(explained["allowed"], checked["allowed"], "{call}");
            assert_eq!(explained["deniedBy"].is_null(), checked["allowed"] == true, "{call}");
            let gap = retry(&explained).zip(retry(&checked)).map(|(first, second)| first - second);
            assert!(
                gap.is_none_or(|gap| (-0.001..=started.elapsed().as_secs_f64()).contains(&gap)),
                "{explained} {checked}"
            );
            assert_eq!(retry(&explained).is_none(), retry(&checked).is_none(), "{call}");
            if key == "classic" {
                server.reset("classic=a");
                server.check("classic=a*3");
            }
        }
    }
    let text = server.manage("explain test user=u --cost 121").unwrap();
    assert!(
        text.starts_with("denied by burst: this call costs more than the limit ever allows"),
        "{text}"
    );
    let text = server.manage("explain test api_key=#0123456789abcdef").unwrap();
    assert!(text.contains("cannot be looked up") && !text.contains("left"), "{text}");
}
