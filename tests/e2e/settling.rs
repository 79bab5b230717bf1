//! A settle charges what it says, also while Redis, or a part of it, is down.

use std::time::Duration;

use tonic::Code;

use crate::support::{
    client::wire::penstock::v1::{SettleRequest, limiter_client::LimiterClient},
    fleet::Cluster,
    penstock::Penstock,
    process::{eventually, now},
    redis::Redis,
};

const MILLION: &str =
    "- { key: k, rate_limit: { algorithm: fixed_window, limit: 1000000, per: 365d, hold: 1h } }";

/// Charges the budget `k` one unit, to find out which node has it.
fn node_of_the_budget(server: &Penstock, cluster: &Cluster) -> usize {
    assert!(server.settle(&server.reserve("k"), None));
    cluster.nodes.iter().position(|node| !node.budget_keys().is_empty()).unwrap()
}

#[test]
fn a_reservation_whose_own_shard_is_down_is_settled_in_full() {
    let mut cluster = Cluster::start();
    let server = Penstock::start(MILLION, &["--redis", &cluster.url()]);
    let another = (node_of_the_budget(&server, &cluster) + 1) % 3;
    cluster.nodes[another].process.kill();

    // An id chooses its reservation's shard, so about a third of these belong on the dead one.
    let before = server.left("k");
    let reservations: Vec<_> = (0..150).map(|_| server.reserve("k*10")).collect();
    assert_eq!(before - server.left("k"), 1_500);
    for reservation in &reservations {
        assert!(server.settle(reservation, Some(1_000)));
    }
    assert_eq!(before - server.left("k"), 150_000);
    assert_eq!(server.metric("penstock_lost_charges_total"), 0.0);
}

#[tokio::test]
async fn a_settle_that_cannot_be_confirmed_is_unavailable() {
    let mut cluster = Cluster::start();
    let server = Penstock::start(MILLION, &["--redis", &cluster.url()]);
    let node = node_of_the_budget(&server, &cluster);
    // About two thirds of these lie on other shards, where they can still be found.
    let reservations: Vec<_> = (0..30).map(|_| server.reserve("k*10")).collect();
    cluster.nodes[node].process.kill();

    let mut client = LimiterClient::new(server.grpc().await.channel);
    for reservation in reservations {
        let answer = client
            .settle(SettleRequest { reservation, cost: Some(1_000), ..Default::default() })
            .await;
        assert_eq!(answer.map(drop).map_err(|status| status.code()), Err(Code::Unavailable));
    }
    assert_eq!(server.metric(r#"penstock_settles_total{result="failed"}"#), 30.0);
}

/// One of four replicas, after their Redis has gone.
fn a_quarter_without_redis(rules: &str) -> Penstock {
    let mut redis = Redis::start();
    let flags = ["--redis", &redis.url(), "--on-store-failure", "local"];
    let _others = [(); 3].map(|()| Penstock::start(rules, &flags));
    let server = Penstock::start(rules, &flags);
    server.await_metric("penstock_replicas", 4.0);
    redis.process.kill();
    server
}

#[test]
fn a_local_bucket_refills_at_its_share_after_a_settle() {
    // A share is 100, and gains 10 a second.
    const TWENTY_TAKE: Duration = Duration::from_secs(2);
    /// For the difference between this process's clock and the server's.
    const SLACK: Duration = Duration::from_millis(20);
    let server = a_quarter_without_redis(
        "- { key: k, rate_limit: { algorithm: token_bucket, limit: 400, per: 10s, hold: 1h } }",
    );
    let before_charge = now();
    let reservation = server.reserve("k*99");
    assert!(server.settle(&reservation, Some(100)));
    let after_charge = now();

    // All twenty at once: a smaller call would be admitted sooner, and set the bucket's rate anew.
    eventually("twenty are admitted", || {
        let waited = after_charge.elapsed();
        let answer = server.check("k*20");
        assert!(answer.degraded);
        assert!(answer.allowed || waited < TWENTY_TAKE + SLACK, "still denied after {waited:?}");
        answer.allowed.then_some(())
    });
    let waited = before_charge.elapsed();
    assert!(waited > TWENTY_TAKE - SLACK, "admitted after only {waited:?}");
}

#[test]
fn a_local_settle_amends_the_share_under_every_algorithm() {
    let algorithms = ["fixed_window", "sliding_log", "sliding_counter", "token_bucket"];
    let rule = |algorithm| {
        let limit = format!("algorithm: {algorithm}, limit: 400, per: 365d, hold: 1h");
        format!("- {{ key: {algorithm}, rate_limit: {{ {limit} }} }}\n")
    };
    let server = a_quarter_without_redis(&algorithms.map(rule).concat());
    for algorithm in algorithms {
        // A refund, and a further charge.
        for estimate in [99, 10] {
            let descriptor = format!("{algorithm}={estimate}");
            assert!(server.settle(&server.reserve(&format!("{descriptor}*{estimate}")), Some(80)));
            let admitted = (0..25).filter(|_| server.check(&descriptor).allowed).count();
            assert_eq!(admitted, 20, "{descriptor}");
        }
    }
}
