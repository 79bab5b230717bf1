//! Redis Cluster.

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    outages::THREE,
    support::{
        client::admitted_across,
        fleet::{self, Cluster, Move},
        load::Load,
        penstock::Penstock,
        process::{assert_within, eventually, now},
    },
};

const RULES: &str = "\
- { key: group, rate_limit: { algorithm: sliding_log, limit: 10, per: 1h } }
- { key: route, rate_limit: { algorithm: token_bucket, limit: 3, per: 1d } }
- key: both
  rate_limits:
  - { algorithm: fixed_window, limit: 1000000, per: 365d }
  - { algorithm: sliding_log, limit: 1000000, per: 1h }";

#[tokio::test]
async fn calls_that_span_nodes_are_all_or_nothing_and_keys_spread() {
    let cluster = Cluster::start();
    let servers = [(); 2].map(|()| Penstock::start(RULES, &["--redis", &cluster.url()]));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    for round in 0..8 {
        let (group, route) = (format!("group={{a}}{round}"), format!("route=}}{{{round}"));
        assert_eq!(admitted_across(&replicas, &format!("{group} {route}"), 200).await, 3);
        cluster.nodes[round % 3].run::<()>("SCRIPT FLUSH");
        assert_eq!(admitted_across(&replicas, &group, 200).await, 7);
    }
    let wide = (0..900).map(|number| format!("route={{same}}{number}")).collect::<Vec<_>>();
    assert_eq!(replicas[0].admitted(&wide.join(" "), 1).await, 1);
    for node in &cluster.nodes {
        assert!((250..370).contains(&node.run::<u32>("DBSIZE")));
    }
}

#[tokio::test]
async fn a_flood_of_spanning_denials_takes_nothing_from_a_shared_budget() {
    let cluster = Cluster::start();
    let server = Penstock::start(RULES, &["--redis", &cluster.url(), "--denial-cache-size", "0"]);
    let client = server.grpc().await;
    assert_eq!(client.admitted("route", 3).await, 3);
    for round in 0..10 {
        let (shared, flood) = (format!("group={round}"), format!("group={round} route"));
        let flood = client.admitted(&flood, 150);
        assert_eq!(tokio::join!(flood, client.admitted(&shared, 10)), (0, 10));
    }
}

#[tokio::test]
async fn a_lost_race_gives_back_what_it_took() {
    let cluster = Cluster::start();
    let server = Penstock::start(RULES, &["--redis", &cluster.url()]);
    let client = server.grpc().await;
    // Each has a route of its own, which is its tightest budget and so is charged first.
    let calls: Vec<_> = (0..100).map(|number| format!("group route={number}")).collect();
    let answers = join_all(calls.iter().map(|call| client.ask(call))).await;
    assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), 10);
    for (number, answer) in answers.iter().enumerate() {
        let left = client.ask(&format!("route={number}*0")).await.statuses[0].limit_remaining;
        assert_eq!(left, 3 - u32::from(answer.is_allowed()));
    }
}

#[tokio::test]
async fn resharding_goes_unnoticed() {
    let cluster = Cluster::start();
    let server = Penstock::start(RULES, &["--redis", &cluster.url()]);
    let client = server.grpc().await;
    let load = Load::start_within(8, server.address("grpc"), None, |n| format!("both={}", n % 40));
    load.await_calls(40);
    let source = &cluster.nodes[0];
    let slots: std::collections::BTreeSet<_> =
        source.run::<Vec<String>>("KEYS *").iter().map(|key| cluster.slot_of(key)).collect();
    assert!(slots.len() > 4);
    let moves = || slots.iter().map(|&slot| Move { slot, source: 0, target: 1 });
    moves().for_each(|step| cluster.begin(step));
    // One key of each slot at a time, so that calls find theirs on both sides.
    for _ in 0..12 {
        for step in moves() {
            cluster.move_keys(step, 1);
        }
        load.await_calls(40);
    }
    moves().for_each(|step| cluster.finish(step));
    load.await_calls(200);

    let records = load.finish();
    assert!(records.iter().all(|record| record.is_exact() && record.is_allowed()));
    let mut charged = 0;
    for owner in 0..40 {
        charged +=
            1_000_000 - client.ask(&format!("both={owner}*0")).await.statuses[0].limit_remaining;
    }
    assert_eq!(charged as usize, records.len());
    assert!(source.run::<String>("INFO errorstats").contains("errorstat_ASK"));
}

/// Redis runs no script on several keys of a moving slot unless all of them are on one node.
#[test]
fn reservations_in_a_moving_slot_stay_limited_and_are_settled_once_it_has_moved() {
    let cluster = Cluster::start();
    let rules = "\
- { key: permit, rate_limit: { algorithm: concurrency, limit: 2, hold: 1h } }
- { key: log, rate_limit: { algorithm: sliding_log, limit: 2, per: 1h, hold: 1h } }";
    let server = Penstock::start(rules, &["--redis", &cluster.url()]);
    for call in ["permit", "log"] {
        cluster.nodes.iter().for_each(|node| node.run::<()>("FLUSHALL"));
        let before = server.reserve(call);
        let holder = |node: usize| Some((node, cluster.nodes[node].budget_keys().pop()?));
        let (source, key) = (0..3).find_map(holder).unwrap();
        let step = Move { slot: cluster.slot_of(&key), source, target: (source + 1) % 3 };
        cluster.begin(step);

        let during = [(); 3].map(|()| server.check(call));
        assert_eq!(during.each_ref().map(|own| own.allowed), [true, true, false], "{call}");
        for reservation in [&before, &during[0].reservation, &during[1].reservation] {
            server.post("/v1/settle", json!({ "reservation": reservation, "cost": 0 }));
        }
        cluster.finish(step);
        server.await_metric("penstock_waiting_writes", 0.0);
        eventually("all three are settled", || (server.left(call) == 2).then_some(()));
    }
    assert_eq!(server.metric("penstock_lost_charges_total"), 0.0);
    assert!(!server.process.log().contains("Redis is unavailable"));
}

#[tokio::test]
async fn a_dead_node_affects_only_its_keys_until_its_replica_takes_over() {
    let mut cluster = Cluster::start();
    cluster.add_replica_of(0);
    let server = Penstock::start(THREE, &["--redis", &cluster.url()]);
    let client = server.grpc().await;
    let calls: Vec<_> = (0..60).map(|number| format!("k={number}")).collect();
    join_all(calls.iter().map(|call| client.ask(call))).await;
    let on_first = cluster.nodes[0].budget_keys().len();
    fleet::await_copy(&cluster.nodes[0], &cluster.nodes[3]);

    cluster.nodes[0].process.kill();
    let answers = join_all(calls.iter().map(|call| client.ask(call))).await;
    let (lost, kept): (Vec<_>, Vec<_>) =
        calls.iter().zip(&answers).partition(|(_, one)| one.is_degraded());
    assert_eq!(lost.len(), on_first);
    assert!(kept.iter().all(|(_, answer)| answer.statuses[0].limit_remaining == 1));
    let mixed = format!("{} {}", lost[0].0, kept[0].0);
    assert!(client.ask(&mixed).await.is_allowed() && !client.ask(&mixed).await.is_allowed());

    cluster.nodes[3].run::<()>("CLUSTER FAILOVER TAKEOVER");
    let promoted = now();
    assert_eq!(client.enforcing(lost[1].0).await.statuses[0].limit_remaining, 1);
    assert_within("enforcing after a Cluster failover", promoted, 3);
    server.await_metric("penstock_store_up", 1.0);
}

#[test]
fn a_cluster_node_given_as_a_single_server_is_named_as_such() {
    let cluster = Cluster::start();
    for node in &cluster.nodes {
        let server = Penstock::start(THREE, &["--redis", &node.url()]);
        assert!(
            server.logged("Redis is unavailable")[0]["error"]
                .to_string()
                .contains("redis+cluster://")
        );
    }
}

#[test]
fn a_node_decides_a_call_across_its_slots_in_one_script() {
    let cluster = Cluster::start();
    let server = Penstock::start(RULES, &["--redis", &cluster.url()]);
    for node in &cluster.nodes {
        node.run::<()>("CONFIG SET slowlog-log-slower-than 0");
        node.run::<()>("CONFIG SET slowlog-max-len 100000");
    }
    // Until a node's probe has ended, the replica sends it a script for each slot.
    let call = eventually("a call takes few scripts", || {
        cluster.nodes.iter().for_each(|node| node.run::<()>("SLOWLOG RESET"));
        let round = fastrand::u64(..);
        let routes: Vec<_> = (0..60).map(|number| format!("route={round}-{number}")).collect();
        let answer = server.check(&routes.join(" "));
        // A look and a charge, and each again with its source if the node did not have it.
        let are_few = cluster.nodes.iter().all(|node| (2..=4).contains(&node.decision_scripts()));
        (answer.allowed && !answer.degraded && are_few).then(|| routes.join(" "))
    });
    assert_eq!(server.admitted(&call, 5), 2);
}

#[tokio::test]
async fn scripts_that_span_slots_stay_exact_while_one_of_them_moves() {
    let cluster = Cluster::start();
    let server = Penstock::start(RULES, &["--redis", &cluster.url()]);
    let client = server.grpc().await;
    let calls: Vec<_> = (0..400).map(|number| format!("route={number}")).collect();
    let round = async || {
        let answers = join_all(calls.iter().map(|call| client.ask(call))).await;
        answers.iter().filter(|answer| answer.is_allowed()).count()
    };
    assert_eq!(round().await, 400);
    let slot = cluster.slot_of(&cluster.nodes[0].budget_keys()[0]);
    let step = Move { slot, source: 0, target: 1 };
    cluster.begin(step);
    cluster.move_keys(step, 1);
    assert_eq!(round().await, 400);
    while cluster.move_keys(step, 100) {}
    cluster.finish(step);
    assert_eq!((round().await, round().await), (400, 0));
    assert_eq!(server.metric("penstock_store_failures_total"), 0.0);
}
