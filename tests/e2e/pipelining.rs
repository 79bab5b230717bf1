//! A distant Redis, which has several batches in flight from each thread.

use std::{thread, time::Duration};

use futures_util::future::join_all;

use crate::support::{
    mode::{ALGORITHMS, MODES, a_rule_for_each_algorithm},
    penstock::Penstock,
    process::{eventually, now},
    proxy::Proxy,
    redis::Redis,
};

#[tokio::test]
async fn two_distant_replicas_admit_exactly_the_limit_while_scripts_are_flushed() {
    let redis = Redis::start();
    let link = Proxy::start(redis.port);
    link.delay(Duration::from_millis(20));
    // A leaky bucket would hold its calls.
    let rules = a_rule_for_each_algorithm(30);
    let rules: Vec<_> = rules.lines().filter(|rule| !rule.contains("leaky_bucket")).collect();
    let servers = MODES.map(|mode| mode.start(&link.url(), &rules.join("\n")));
    for (at, server) in servers.iter().enumerate() {
        let (own, other) = (server.grpc().await, servers[1 - at].grpc().await);
        // The two modes keep a classic limit under different keys.
        let client = |key, number| if key == "classic" || number % 2 == 0 { &own } else { &other };
        for key in ALGORITHMS.into_iter().filter(|&key| key != "leaky_bucket") {
            // The calls leave 2 ms apart, so that they make many batches.
            let call = async |number: u32| {
                tokio::time::sleep(number * Duration::from_millis(2)).await;
                if number == 15 {
                    redis.run::<()>("SCRIPT FLUSH");
                }
                client(key, number).ask(&format!("{key}={at}")).await
            };
            let answers = join_all((0..60).map(call)).await;
            assert!(!answers.iter().any(|answer| answer.is_degraded()), "{key}");
            assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), 30, "{key}");
        }
    }
}

#[test]
fn a_call_is_sent_behind_an_unanswered_one_and_neither_is_sent_again() {
    eventually("the second call follows before the first is overdue", || {
        two_calls_lose_their_replies().then_some(())
    });
}

/// False if the second call came too late to follow the first.
fn two_calls_lose_their_replies() -> bool {
    let rules = "- { key: k, rate_limit: { algorithm: fixed_window, limit: 10, per: 365d, \
                 on_store_failure: closed } }";
    let round_trip = Duration::from_millis(100);
    let redis = Redis::start();
    let link = Proxy::start(redis.port);
    link.delay(round_trip);
    let server = Penstock::start(rules, &["--redis", &link.url(), "--threads", "1"]);
    let witness = Penstock::start(rules, &["--redis", &redis.url()]);
    eventually("Redis decides", || (!server.check("k=warm").degraded).then_some(()));

    link.hold_back_replies();
    let is_charged_soon = |call| {
        let started = now();
        eventually("it is charged or late", || {
            let is_charged = witness.left(call) == 9;
            (is_charged || started.elapsed() > 5 * round_trip).then_some(is_charged)
        })
    };
    let (were_in_flight, answers) = thread::scope(|scope| {
        let first = scope.spawn(|| server.check("k=first"));
        let first_arrived = is_charged_soon("k=first");
        let second = scope.spawn(|| server.check("k=second"));
        let both_arrived = first_arrived && is_charged_soon("k=second");
        link.cut();
        link.let_through();
        (both_arrived, [first, second].map(|call| call.join().unwrap()))
    });
    if were_in_flight {
        assert!(answers.iter().all(|answer| answer.degraded && !answer.allowed), "{answers:?}");
        eventually("Redis is back", || (!server.check("k=warm*0").degraded).then_some(()));
        assert_eq!(["k=first", "k=second"].map(|call| server.left(call)), [9, 9]);
        // Both were denied and both were charged, which must not go unnoticed.
        assert_eq!(server.metric("penstock_lost_charges_total"), 2.0);
    }
    were_in_flight
}
