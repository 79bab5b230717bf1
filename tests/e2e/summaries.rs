//! Replicas tell each other how they are doing, through whichever store they share.

use serde_json::Value as Json;

use crate::support::{
    client, fleet::Cluster, penstock::Penstock, postgres::Postgres, process::eventually,
    redis::Redis,
};

const RULES: &str = "\
- { key: user, rate_limit: { algorithm: fixed_window, limit: 4, per: 365d } }
- { key: api_key, redact: true, rate_limit: { algorithm: fixed_window, limit: 1, per: 365d } }";

fn top(server: &Penstock, flags: &str) -> Json {
    serde_json::from_str(&server.manage(&format!("top --json{flags}")).unwrap()).unwrap()
}

/// `stored` gives all that the store holds of the summaries.
fn share_summaries(flags: &[&str], stored: impl Fn() -> String) {
    let [first, mut second] = [(); 2].map(|()| Penstock::start(RULES, flags));
    for server in [&first, &second] {
        server.admitted("user=a", 8);
        server.admitted("api_key=hunter2", 2);
        server.admitted("API_KEY=hunter2", 1);
    }
    let figures = |report: Json| {
        [
            &report["replicas"],
            &report["denied"][0]["calls"],
            &report["denied"][0]["denied"],
            &report["unmatched"][0]["calls"],
        ]
        .map(Json::as_u64)
    };
    for server in [&first, &second] {
        eventually("it has the other's callers", || {
            (figures(top(server, "")) == [2, 16, 12, 2].map(Some)).then_some(())
        });
    }
    let other = format!(" --admin-addr {}", second.address("admin"));
    assert_eq!(figures(top(&first, &other)), [2, 16, 12, 2].map(Some), "nobody counts twice");
    assert_eq!(figures(top(&first, " --local")), [1, 8, 4, 1].map(Some));
    assert_eq!(
        figures(client::get(first.address("admin"), "/v1/top", &[]).json()),
        [1, 8, 4, 1].map(Some)
    );
    assert!(
        stored().contains("user=a")
            && stored().contains("api_key=#")
            && !stored().contains("hunter2")
    );

    let text = first.manage("top").unwrap();
    let row = format!(r":{} +{} +[0-9a-f]{{8,}} ", second.grpc_port(), env!("CARGO_PKG_VERSION"));
    assert!(
        regex::Regex::new(&row).unwrap().is_match(&text) && text.contains("ALLOWED/S"),
        "{text}"
    );
    second.stop();
    eventually("the one that has left is not listed", || {
        (top(&first, "")["replicas"] == 1).then_some(())
    });
}

fn stored_in(nodes: &[Redis]) -> String {
    let of_node = |node: &Redis| {
        let keys: Vec<String> = node.run("KEYS *:summary:*");
        keys.iter().map(|key| node.run::<String>(&format!("GET {key}"))).collect::<String>()
    };
    nodes.iter().map(of_node).collect()
}

#[test]
fn through_redis_under_the_documented_acl() {
    let redis = [Redis::start()];
    share_summaries(&["--redis", &redis[0].add_documented_user("")], || stored_in(&redis));
}

#[test]
fn through_a_cluster() {
    let cluster = Cluster::start();
    share_summaries(&["--redis", &cluster.url()], || stored_in(&cluster.nodes));
}

#[test]
fn through_postgres_whose_schema_keeps_its_version() {
    let postgres = Postgres::start();
    let stored = || postgres.run("SELECT convert_from(contents, 'UTF8') FROM penstock.summaries");
    share_summaries(&["--store", &format!("default={}", postgres.url())], stored);
    assert_eq!(postgres.run("SELECT version FROM penstock.schema_version").trim(), "1");
}

#[test]
fn a_summary_is_bounded_and_lapses_and_one_replica_may_publish_none() {
    let redis = Redis::start();
    let quiet = Penstock::start(RULES, &["--redis", &redis.url(), "--no-summaries"]);
    let busy = Penstock::start(RULES, &["--redis", &redis.url()]);
    quiet.admitted("user=private", 1);
    for number in 0..200 {
        busy.admitted(&format!("user={number:a<900} other={number:a<900}"), 1);
    }
    busy.admitted("user=last", 9);
    eventually("the summary has the last caller", || {
        (top(&quiet, "")["denied"][0]["denied"] == 5).then_some(())
    });
    let [key] = &redis.run::<Vec<String>>("KEYS *:summary:*")[..] else { panic!("one summary") };
    assert!((16_384..=32_768).contains(&redis.run::<u32>(&format!("STRLEN {key}"))));
    for key in redis.run::<Vec<String>>("KEYS *:summar*") {
        assert!((0..=3_600).contains(&redis.run::<i64>(&format!("TTL {key}"))), "{key}");
    }
    assert_eq!(top(&busy, "")["replicas"], 1);
}
