//! Tests of the wait that a repeated check gets from a leaky bucket, on a manual clock.

use std::time::Duration;

use crate::limiter::{
    Request, Settings,
    testing::{Rig, SETTINGS, request},
};

const QUEUE: &str = "algorithm: leaky_bucket, limit: 1, per: 10s, max_delay: 10m";

fn with_id(call: &str, id: &'static str) -> Request {
    Request { request_id: Some(id.into()), ..request(call) }
}

impl Rig {
    /// Each row is a time, a call, its request id and the seconds that it must wait.
    async fn expect_waits(&self, timeline: &[(&str, &str, &'static str, u64)]) {
        for &(time, call, id, seconds) in timeline {
            self.at(time);
            for (limiter, store) in self.limiters.iter().zip(["memory", "Redis"]) {
                let rules = limiter.shared.rules();
                let decision = limiter.decide(&rules, &with_id(call, id)).await.unwrap();
                let answer = (decision.allowed, Duration::from_micros(decision.delay));
                assert_eq!(answer, (true, Duration::from_secs(seconds)), "{id} at {time}, {store}");
            }
        }
    }
}

#[tokio::test]
async fn a_repeat_gets_what_is_left_of_the_first_attempt_s_wait() {
    let rig = Rig::start(&format!("- {{ key: k, rate_limit: {{ {QUEUE} }} }}")).await;
    rig.expect_waits(&[
        ("0s", "k*2", "first", 0),
        ("0s", "k*2", "first", 0),
        ("3s", "k", "second", 17),
        ("3s", "k", "second", 17),
        ("4s", "k k*5", "twice", 36),
        ("5s", "k", "second", 15),
        ("5s", "k k*5", "twice", 35),
        ("20s", "k", "second", 0),
        ("30s", "k", "second", 0),
        ("30s", "k", "last", 60),
    ])
    .await;
}

#[tokio::test]
async fn a_repeat_waits_for_its_longest_queue_and_not_for_a_shadow() {
    let rig = Rig::start(&format!(
        "- {{ key: k, rate_limit: {{ {QUEUE} }} }}\n\
         - {{ key: shadow, shadow_mode: true, rate_limit: {{ {QUEUE} }} }}"
    ))
    .await;
    let call = "k=a k=b k=c shadow";
    rig.expect_waits(&[
        ("0s", "k=a k=b*3 k=c*2 shadow*9", "first", 0),
        ("0s", call, "second", 30),
        ("1s", call, "second", 29),
    ])
    .await;
}

#[tokio::test]
async fn a_repeat_is_not_held_while_too_many_calls_are() {
    let rules =
        "- { key: k, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }";
    let rig = Rig::start_with(rules, Settings { max_held: 0, ..SETTINGS }).await;
    rig.expect_waits(&[("0s", "k", "first", 0), ("0s", "k", "second", 600)]).await;
    let (limiter, repeat) =
        (&rig.limiters[0], Request { no_wait: false, ..with_id("k", "second") });
    let rules = limiter.shared.rules();
    let answer = tokio::time::timeout(Duration::from_mins(2), limiter.decide(&rules, &repeat));
    assert!(answer.await.unwrap().unwrap().allowed);
}
