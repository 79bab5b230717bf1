//! Reservations, directly and through Envoy.

use std::{io::Write, thread, time::Duration};

use futures_util::future::join_all;
use serde_json::{Value as Json, json};

use crate::{
    support::{
        client::{Reply, check_body, wire::penstock::v1},
        envoy::Envoy,
        fleet::Cluster,
        penstock::Penstock,
        process::{connect, eventually, now},
        project,
        redis::Redis,
        upstream::Upstream,
        windows::wait_out_if_ending,
    },
    through_envoy::{at_once, count},
};

const TOKENS: u64 = 2_000_000;

/// A duration as JSON gives it.
pub fn duration(text: &Json) -> Duration {
    Duration::from_secs_f64(text.as_str().unwrap().trim_end_matches('s').parse().unwrap())
}

fn check(server: &Penstock, domain: &str, descriptors: &str) -> Reply {
    server.post("/v1/check", check_body(domain, descriptors))
}

/// What is left of one of a session's limits.
fn left(server: &Penstock, session: &str, name: &str) -> u64 {
    let answer = check(server, "agents", &format!("agent_session={session}*0")).json();
    let limit = answer["limits"].as_array().unwrap().iter().find(|limit| limit["name"] == name);
    limit.unwrap()["remaining"].as_str().unwrap().parse().unwrap()
}

#[test]
fn the_json_routes_show_every_field() {
    let rules = "- { key: k, rate_limit: { name: daily, algorithm: sliding_log, limit: 30, per: 1d } }\n\
                 - { key: q, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }";
    let server = Penstock::start(rules, &[]);
    let allowed = check(&server, "test", "other k*20");
    let limit = json!({ "descriptor": 1, "name": "daily", "algorithm": "sliding_log", "allowed": true,
        "blocked": false, "shortage": "", "limit": "30", "used": "20", "remaining": "10", "credit": "0", "resetAfter": "86400s", "retryAfter": "0s" });
    let expected = json!({ "allowed": true, "retryAfter": "0s", "delay": "0s", "reservation": "",
        "degraded": false, "shadows": [], "unmatched": [0], "headers": {}, "denialBody": "", "denialContentType": "",
        "limits": [limit] });
    assert_eq!(
        (allowed.status, allowed.header("ratelimit-remaining"), allowed.json()),
        (200, "10", expected)
    );

    let denied = check(&server, "test", "k*11");
    assert_eq!((denied.status, &denied.json()["limits"][0]["remaining"]), (429, &json!("10")));
    assert!(
        denied.json()["retryAfter"].as_str().unwrap().contains('.')
            && !denied.header("retry-after").is_empty()
    );
    assert_eq!(check(&server, "test", "k*31").json()["retryAfter"], Json::Null);
    assert_eq!(
        server.post("/v1/settle", r#"{"reservation": "x", "cost": 1}"#).json(),
        json!({ "settled": false, "state": "unknown" })
    );
    assert_eq!(server.post("/v1/renew", "{}").json(), json!({ "renewed": false }));
    let malformed = server.post("/v1/settle", r#"{"reservation": "x", "cost": -1}"#);
    assert!(malformed.status == 400 && malformed.body.contains("`cost`"), "{malformed:?}");

    let mut queued = check_body("test", "q");
    queued["noWait"] = true.into();
    let started = now();
    let [first, second] =
        [(); 2].map(|()| server.post("/v1/check", &queued).json()["delay"].take());
    assert_eq!(first, "0s");
    let turn = Duration::from_mins(10);
    assert!((turn - started.elapsed()..turn).contains(&duration(&second)), "{second}");
}

#[tokio::test]
async fn parallel_estimates_and_settles_are_exact_on_one_redis_and_on_a_cluster() {
    let rules = "- { key: k, rate_limit: { algorithm: sliding_counter, limit: 1000, per: 365d, hold: 1h } }\n\
                 - { key: s, rate_limit: { algorithm: concurrency, limit: 3, hold: 1h } }";
    let (redis, cluster) = (Redis::start(), Cluster::start());
    for url in [redis.url(), cluster.url()] {
        let servers = [(); 2].map(|()| Penstock::start(rules, &["--redis", &url]));
        let channels = [servers[0].grpc().await.channel, servers[1].grpc().await.channel];
        let client =
            |number: usize| v1::limiter_client::LimiterClient::new(channels[number % 2].clone());
        let descriptor = |key: &str| {
            let entries = vec![v1::Entry { key: key.into(), value: vec![0xff] }];
            v1::Descriptor { entries, cost: Some(500), refund: false }
        };
        let call = v1::CheckRequest {
            domain: "test".into(),
            descriptors: ["k", "s"].map(descriptor).into(),
            ..Default::default()
        };
        let start = async |number| client(number).check(call.clone()).await.unwrap().into_inner();
        let mut started = join_all((0..20).map(start)).await;
        started.retain(|answer| answer.allowed);
        assert_eq!(started.len(), 2);

        // Replica 0 has denied this call, and must see what replica 1 settles.
        for (answer, replicas) in started.into_iter().zip([[0, 1], [1, 1]]) {
            assert!(!start(0).await.allowed);
            let settle = v1::SettleRequest {
                reservation: answer.reservation,
                cost: Some(42),
                ..Default::default()
            };
            let settle = async |number| {
                client(number).settle(settle.clone()).await.unwrap().into_inner().settled
            };
            let settled = join_all(replicas.repeat(5).into_iter().map(settle)).await;
            assert_eq!(settled.into_iter().filter(|&settled| settled).count(), 1);
        }
        let remaining: Vec<_> = start(0).await.limits.iter().map(|limit| limit.remaining).collect();
        assert_eq!(remaining, [1000 - 84 - 500, 2]);
    }
}

#[test]
fn envoy_alone_reserves_and_settles() {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let servers = [(); 2].map(|()| Penstock::serve(&project("config"), &["--redis", &redis.url()]));
    let envoys = servers
        .each_ref()
        .map(|own| Envoy::start("envoy-metering.yaml", own.grpc_port(), &upstream));
    let becomes = |session, name, expected| {
        eventually(name, || (left(&servers[1], session, name) == expected).then_some(()));
    };
    for path in ["/", "/batch"] {
        assert_eq!(envoys[0].get(path, &[("x-session", b"a"), ("x-estimate", b"1")]).status, 200);
    }
    becomes("a", "tokens", TOKENS - 2 * 42);
    assert_eq!(envoys[0].get("/", &[]).status, 401);

    for round in 1..=2_u32 {
        let send = |envoy: &Envoy| envoy.get("/slow", &[("x-session", b"b")]);
        let replies = thread::scope(|scope| {
            let crowd = scope.spawn(|| at_once(&envoys, 20, send));
            let denied =
                r#"penstock_decisions_total{domain="agents",rule="agent_session",result="denied"}"#;
            let answered = || servers.iter().map(|server| server.metric(denied)).sum::<f64>();
            eventually("16 are denied", || {
                (answered() >= 18.0 * f64::from(round) - 2.0).then_some(())
            });
            assert_eq!(send(&envoys[0]).status, 429, "the 429s must free no slot");
            assert_eq!(
                left(&servers[0], "b", "tokens"),
                TOKENS - 4 * 500 - 4 * 42 * (u64::from(round) - 1)
            );
            upstream.finish_slow(4);
            crowd.join().unwrap()
        });
        assert_eq!((count(&replies, 200), count(&replies, 429)), (4, 16));
        let settled = r#"penstock_settles_total{result="settled"}"#;
        let all = || servers.iter().map(|server| server.metric(settled)).sum::<f64>();
        eventually("all are settled", || (all() == f64::from(2 + 4 * round)).then_some(()));
    }

    let mut impatient = connect(&envoys[0].address);
    impatient.write_all(b"GET /slow HTTP/1.1\r\nhost: x\r\nx-session: c\r\n\r\n").unwrap();
    eventually("it reaches the service", || (upstream.served() == 11).then_some(()));
    becomes("c", "streams", 3);
    drop(impatient);
    becomes("c", "streams", 4);
    assert_eq!(left(&servers[0], "c", "tokens"), TOKENS - 500);
}

#[test]
fn the_recipes_count_only_failed_logins_and_keep_what_an_upgrader_spent() {
    let server = Penstock::serve(&project("config"), &[]);
    let log_in = |succeeds: bool| {
        let answer = check(&server, "recipes", "login=ada").json();
        if succeeds {
            server.post("/v1/settle", json!({ "reservation": answer["reservation"], "cost": 0 }));
        }
        answer["allowed"] == true
    };
    assert!([true, true, false].repeat(5).into_iter().all(log_in));
    assert!(!log_in(true));

    // The recipe's month ends at midnight in New York.
    let other = check(&server, "recipes", "plan=free,customer=other").json();
    wait_out_if_ending(duration(&other["limits"][0]["resetAfter"]));
    assert_eq!(check(&server, "recipes", "plan=free,customer=c*1000").status, 200);
    assert_eq!(check(&server, "recipes", "plan=free,customer=c").status, 429);
    assert_eq!(
        check(&server, "recipes", "plan=pro,customer=c").header("ratelimit-remaining"),
        "98999"
    );
}
