//! A check that is sent again with its request id.

use std::thread;

use serde_json::{Value as Json, json};

use super::{ACTUAL, ESTIMATE, Stage, call, settle};
use crate::support::{
    client::{self, Reply, check_body},
    fleet::Cluster,
    mode::MODES,
    penstock::Penstock,
    postgres::{self, Postgres},
    process::eventually,
    proxy::Proxy,
    redis::Redis,
    redis_proxy::{RedisProxy, Tags},
};

fn check_with_header(replica: &Penstock, key: &[u8], body: &Json) -> Reply {
    let headers = [("Idempotency-Key", key)];
    client::send("POST", replica.address("http"), "/v1/check", &headers, &body.to_string())
}

fn check(replica: &Penstock, descriptors: &str, request_id: &str) -> Json {
    let mut body = check_body("test", descriptors);
    body["requestId"] = request_id.into();
    replica.post("/v1/check", body).json()
}

#[test]
fn a_repeat_gets_the_same_reservation_on_any_replica_whatever_becomes_of_redis() {
    let stage = Stage::start();
    let send = |replica: usize| {
        let mut answer = check_with_header(&stage.replicas[replica], b"order-1", &call(0)).json();
        assert_eq!(answer["allowed"], true, "{answer}");
        answer["reservation"].take()
    };
    let first = send(0);
    assert_eq!([send(0), send(1)], [first.clone(), first.clone()]);
    stage.redis.run::<()>("FLUSHALL");
    assert_eq!(send(2), first);
    stage.take_away(&stage.to_redis, "default");
    assert_eq!(send(1), first);
    stage.to_redis.point_at(Some(stage.redis.port));
    stage.await_store("default", 1.0);
    assert_eq!(stage.bills(), [ESTIMATE; 3]);

    assert_eq!(settle(&stage.replicas[2], first.as_str().unwrap()).json()["state"], "settled");
    assert_eq!(send(0), first);
    assert_eq!(stage.bills(), [ACTUAL; 3]);
}

#[test]
fn repeats_that_race_each_other_are_charged_once() {
    let stage = Stage::start();
    for number in 0..10 {
        let (key, body) = (format!("order-{number}"), call(number));
        let reservations: Vec<_> = thread::scope(|scope| {
            let replicas = stage.replicas.iter().cycle().take(9);
            let (key, body) = (key.as_bytes(), &body);
            let send = |replica| scope.spawn(move || check_with_header(replica, key, body));
            let sending: Vec<_> = replicas.map(send).collect();
            sending
                .into_iter()
                .map(|own| own.join().unwrap().json()["reservation"].take())
                .collect()
        });
        assert!(
            reservations.iter().all(|own| *own == reservations[0] && own != ""),
            "{reservations:?}"
        );
        assert_eq!(settle(&stage.replicas[0], reservations[0].as_str().unwrap()).status, 200);
    }
    assert_eq!(stage.bills(), [10 * ACTUAL; 3]);
}

#[test]
fn every_redis_set_up_admits_a_repeat_on_a_spent_budget_and_forgets_a_denial() {
    let rules = "\
- { key: held, rate_limit: { algorithm: sliding_log, limit: 5, per: 365d, hold: 1h } }
- { key: plain, rate_limit: { algorithm: fixed_window, limit: 2, per: 365d, lease: 2 } }
- { key: classic, rate_limit: { unit: year, requests_per_unit: 100 } }";
    let (redis, cluster) = (Redis::start(), Cluster::start());
    let proxies = [RedisProxy::envoy(2, Tags::Ignored), RedisProxy::twemproxy(2, Tags::Ignored)];
    let urls = [redis.url(), cluster.url(), proxies[0].url("redis"), proxies[1].url("redis")];
    for (url, mode) in urls.iter().flat_map(|url| MODES.map(|mode| (url, mode))) {
        let replicas = [(); 2].map(|()| mode.start(url, rules));
        let owner = fastrand::u64(..);
        let [held, plain, classic] =
            ["held", "plain", "classic"].map(|key| format!("{key}={owner}"));
        let call = format!("{held}*5 {plain} {classic}");
        let first = check(&replicas[0], &call, "a");
        assert_eq!(check(&replicas[1], &call, "b")["allowed"], false, "{url}");
        let counted = replicas[0].left(&classic);
        for replica in &replicas {
            let again = check(replica, &call, "a");
            assert_eq!(
                (&again["allowed"], &again["reservation"]),
                (&json!(true), &first["reservation"]),
                "{url}"
            );
            assert_eq!(
                (&again["degraded"], &again["limits"][0]["used"]),
                (&json!(false), &json!("5"))
            );
        }
        assert_eq!([replicas[0].left(&plain), replicas[0].left(&classic)], [1, counted], "{url}");

        assert!(replicas[1].settle(first["reservation"].as_str().unwrap(), Some(0)));
        assert_eq!(check(&replicas[0], &call, "b")["allowed"], true, "{url}");
        // With other descriptors it is another call.
        assert_eq!(check(&replicas[0], &plain, "b")["allowed"], false, "{url}");
        let before = replicas[0].left(&classic);
        assert!(replicas.iter().all(|replica| check(replica, &classic, "c")["allowed"] == true));
        assert_eq!(replicas[0].left(&classic), before - 1, "{url}");
    }
}

#[test]
fn a_bad_request_id_is_refused_and_charges_nothing() {
    let server = Penstock::start(
        "- { key: k, rate_limit: { algorithm: fixed_window, limit: 9, per: 365d } }",
        &[],
    );
    let with_id = |id: &str| {
        let mut body = check_body("test", "k");
        body["requestId"] = id.into();
        body
    };
    let refusals = [
        (server.post("/v1/check", with_id(&"x".repeat(257))), "at most 256 bytes"),
        (server.post("/v1/check", with_id("a\u{0}b")), "control characters"),
        (check_with_header(&server, &[b'x'; 257], &with_id("")), "at most 256 bytes"),
        (check_with_header(&server, b"\xff", &with_id("")), "UTF-8"),
        (check_with_header(&server, b"", &with_id("")), "must not be empty"),
        (check_with_header(&server, b"a", &with_id("b")), "two different request ids"),
    ];
    for (reply, cause) in refusals {
        assert!(reply.status == 400 && reply.body.contains(cause), "{reply:?}");
    }
    assert_eq!(server.left("k"), 9);

    let longest = "é".repeat(128);
    assert_eq!(server.post("/v1/check", with_id(&longest)).status, 200);
    assert_eq!(check_with_header(&server, longest.as_bytes(), &with_id("")).status, 200);
    assert_eq!(server.left("k"), 8);
}

/// There the end user could choose it.
#[test]
fn envoys_api_takes_no_request_id() {
    let server = Penstock::start(
        "- { key: k, rate_limit: { algorithm: fixed_window, limit: 9, per: 365d } }",
        &[],
    );
    let body =
        json!({ "domain": "test", "descriptors": [{ "entries": [{ "key": "k", "value": "" }] }] });
    for _ in 0..2 {
        client::send(
            "POST",
            server.address("http"),
            "/json",
            &[("Idempotency-Key", b"a")],
            &body.to_string(),
        );
    }
    assert_eq!(server.left("k"), 7);
}

#[test]
fn calls_refused_for_want_of_postgres_are_not_billed_even_under_charge_always() {
    let rules = "\
- { key: classic, rate_limit: { unit: year, requests_per_unit: 1000 } }
- { key: held, rate_limit: { algorithm: fixed_window, limit: 1000, per: 365d, charge: always, hold: 1h } }";
    let postgres = Postgres::start();
    let proxy = Proxy::start(postgres.port);
    let store = format!("default={}", postgres::url_at(proxy.port));
    let server = Penstock::start(rules, &["--store", &store]);
    proxy.point_at(None);
    proxy.cut();
    server.await_metric("penstock_store_up", 0.0);
    for (descriptor, id) in [("classic*10", "x"), ("classic*10", ""), ("held*10", "x")].repeat(3) {
        assert_eq!(check(&server, descriptor, id)["allowed"], false);
    }
    proxy.point_at(Some(postgres.port));
    for descriptor in ["classic*10", "held*10"] {
        eventually("the call is admitted", || {
            (check(&server, descriptor, "x")["allowed"] == true).then_some(())
        });
    }
    server.await_metric("penstock_waiting_writes", 0.0);
    assert_eq!(postgres.run("SELECT used FROM penstock.usage"), "10\n10");
    assert_eq!(postgres.run("SELECT sum(cost) FROM penstock.charges"), "20");
    assert_eq!(server.metric("penstock_lost_charges_total"), 0.0);
}
