//! `explain`, `top` and the status page.

use serde_json::Value as Json;

use crate::{
    operating::cli,
    support::{
        browser::Browser, load::Load, penstock::Penstock, process::eventually, redis::Redis,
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

/// `SCREENSHOT` names a file to keep the picture in.
#[test]
fn the_status_page_shows_live_traffic_as_text() {
    const SCRIPT: &str = "user=<script>alert(1)</script>";
    let redis = Redis::start();
    let server = Penstock::start(RULES, &["--redis", &redis.url()]);
    let load = Load::start(server.address("grpc"), None, |number| match number % 8 {
        0..4 => SCRIPT.into(),
        4 => "tenant=<img/src=x>".into(),
        5 => format!("api_key={}", number % 3),
        _ => format!("user=u{}", number % 40),
    });
    let browser = Browser::open(&format!("http://{}/", server.address("admin")));
    let shows = |selector: &str, text: &str| eventually(text, || browser.text(selector).find(text));
    shows("#store", "Redis is up");
    shows("#busiest tr", SCRIPT);
    shows("#denied tr", SCRIPT);
    shows("#unmatched", "tenant=<img/src=x>");
    // The page groups thousands.
    let denied_rate = || browser.text("#rules .bad").replace(',', "").parse::<f64>().ok();
    eventually("rates are live", || denied_rate().filter(|&rate| rate > 0.0));
    browser.type_into("#domain", "test");
    browser.type_into("#descriptors", &format!("{SCRIPT} usr=a\n"));
    shows("#explanation", "bursts of 120, then 2 a second");
    shows("#explanation", "did you mean `user`?");
    server.rewrite("- kye: k");
    shows("#alarm", "policy.yaml:3: unknown key");
    assert_eq!(browser.text("main script, main img"), "");
    let picture = browser.screenshot();
    std::env::var("SCREENSHOT").inspect(|path| std::fs::write(path, picture).unwrap()).ok();
    load.finish();
}
