//! Tests of pauses, on memory and Redis.

use crate::{
    features::reservations::Actual,
    limiter::{
        testing::{Mesh, Rig, request},
        tests::{one_limit, outcome},
    },
    time::{HOUR, Micros, SECOND},
};

const WINDOW: &str = "algorithm: fixed_window, limit: 100, per: 1d, pausable: true";

fn pause(span: Micros) -> Actual {
    Actual { pause: span, ..Actual::default() }
}

#[tokio::test]
async fn a_pause_denies_on_every_replica_and_charges_nothing_under_any_algorithm() {
    for limit in [
        "unit: day, requests_per_unit: 3",
        "algorithm: fixed_window, limit: 3, per: 1d",
        "algorithm: sliding_log, limit: 3, per: 1d, hold: 1h",
        "algorithm: sliding_counter, limit: 3, per: 1d, charge: always",
        "algorithm: token_bucket, limit: 3, per: 1d, fair: k",
        "algorithm: leaky_bucket, limit: 1, per: 20m, max_delay: 40m",
        "algorithm: concurrency, limit: 2, hold: 1h, fair: k, adaptive: { latency: 1m }",
    ] {
        let rules = format!("- {{ key: k, rate_limit: {{ {limit}, pausable: true }} }}");
        for mesh in Mesh::both(&rules).await {
            let id = mesh.ask(&request("k")).await.unwrap();
            mesh.settle(&id, pause(30 * SECOND)).await;
            for (passed, left) in [(0, "retry 30s"), (29 * SECOND, "retry 1s")] {
                mesh.pass(passed);
                for replica in &mesh.replicas {
                    assert_eq!(outcome(replica, &request("k")).await, left, "{limit}");
                }
            }
            mesh.pass(SECOND);
            assert_eq!(mesh.take_all("k").await.len(), 2, "{limit} on {}", mesh.store);
        }
    }
}

#[tokio::test]
async fn a_pause_reaches_only_the_call_s_pausable_budgets() {
    let rig = Rig::start(&format!(
        "- {{ key: k, rate_limit: {{ {WINDOW} }} }}\n\
         - {{ key: j, rate_limit: {{ algorithm: fixed_window, limit: 100, per: 1d, hold: 1h }} }}"
    ))
    .await;
    let all = rig.reserve_all(&request("k=a*5 j*5"), 1).await;
    rig.settle_all(all, Actual { cost: Some(2), ..pause(SECOND) }).await;
    // Only the limit with `hold` is corrected.
    rig.expect(&[
        ("0s", "k=a", "retry 1s"),
        ("0s", "k=b", "ok 99"),
        ("0s", "j", "ok 97"),
        ("0s", "k=a j", "retry 1s"),
        ("1s", "k=a", "ok 94"),
        ("1s", "j", "ok 96"),
    ])
    .await;
}

#[tokio::test]
async fn a_pause_is_never_shortened_lasts_ten_minutes_at_most_and_ends_with_a_reset() {
    let rig = one_limit(WINDOW).await;
    let mut open = Vec::new();
    for _ in 0..3 {
        open.push(rig.reserve_all(&request("k"), 1).await);
    }
    for (all, (span, left)) in
        open.into_iter().zip([(20 * SECOND, "20s"), (5 * SECOND, "20s"), (HOUR, "10m")])
    {
        rig.settle_all(all, pause(span)).await;
        assert_eq!(rig.ask(&request("k")).await, format!("retry {left}"));
    }
    assert_eq!(rig.shortage("k").await, Some("paused"));
    for limiter in &rig.limiters {
        limiter.reset(&limiter.shared.rules(), &request("k")).await.unwrap();
    }
    assert_eq!(rig.ask(&request("k")).await, "ok 99");
}

#[tokio::test]
async fn a_descriptor_pauses_for_its_cost_or_its_value_and_only_after_a_429_or_a_503() {
    let rig = one_limit(WINDOW).await;
    // The clock starts at a midnight, and each case moves it on by a minute.
    let date = httpdate::fmt_http_date(
        std::time::UNIX_EPOCH + std::time::Duration::from_micros(rig.clock.now() + 42 * SECOND),
    );
    for (value, cost, status, expected) in [
        (&*date, None, 429, Some("42s")),
        ("any", Some(7), 429, Some("7s")),
        (" 12 ", None, 503, Some("12s")),
        ("1.5", None, 429, Some("1500ms")),
        (&*date, None, 429, None),
        ("12", None, 202, None),
        ("-3", None, 429, None),
        ("soon", None, 429, None),
        ("NaN", None, 429, None),
    ] {
        for (limiter, ids) in rig.limiters.iter().zip(rig.reserve_all(&request("k"), 1).await) {
            let cost = cost.map_or(String::new(), |cost: u64| format!("*{cost}"));
            let mut settle = request(&format!(
                "penstock.pause=x{cost} penstock.status=x*{status} penstock.settle={}",
                ids[0]
            ));
            settle.descriptors[0].entries[0].value = value.to_owned().into();
            assert_eq!(outcome(limiter, &settle).await, "ok");
        }
        let answer = rig.ask(&request("k*0")).await;
        assert_eq!(answer.strip_prefix("retry "), expected, "{value:?} with {status}");
        rig.pass(60 * SECOND);
    }
}

#[tokio::test]
async fn a_replica_that_has_passed_on_a_pause_keeps_to_it_without_redis() {
    let mut rig = one_limit(WINDOW).await;
    let all = rig.reserve_all(&request("k"), 1).await;
    rig.settle_all(all, pause(30 * SECOND)).await;
    rig.stop_redis().await;
    for (time, expected) in [("10s", "retry 20s"), ("30s", "ok")] {
        rig.at(time);
        assert_eq!(outcome(&rig.limiters[1], &request("k")).await, expected);
    }
}

#[tokio::test]
async fn a_free_call_can_pause_and_is_paused_but_a_refund_is_not() {
    let limit = format!("{WINDOW}, budget: b, by: []");
    let mut rig = Rig::start(&format!(
        "- {{ key: paid, rate_limit: {{ {limit} }} }}\n- {{ key: free, rate_limit: {{ {limit}, cost: 0 }} }}"
    ))
    .await;
    rig.expect(&[("0s", "paid*100", "ok 0"), ("0s", "free", "ok 0")]).await;
    rig.settle_all(rig.reserve_all(&request("free"), 1).await, pause(30 * SECOND)).await;
    rig.expect(&[
        ("0s", "free", "retry 30s"),
        ("0s", "paid*-5", "ok 5"),
        ("0s", "paid", "retry 30s"),
    ])
    .await;
    rig.stop_redis().await;
    assert_eq!(outcome(&rig.limiters[1], &request("free")).await, "retry 30s");
}

#[tokio::test]
async fn another_limit_s_short_hold_does_not_lose_a_pause() {
    let slots = "algorithm: concurrency, limit: 5, hold: 1s";
    let rig =
        Rig::start(&format!("- {{ key: k, rate_limits: [{{ {WINDOW} }}, {{ {slots} }}] }}")).await;
    let all = rig.reserve_all(&request("k"), 1).await;
    rig.pass(50 * SECOND);
    rig.settle_all(all, pause(30 * SECOND)).await;
    assert_eq!(rig.ask(&request("k")).await, "retry 30s");
}

#[tokio::test]
async fn a_costly_call_s_own_wait_does_not_lengthen_the_pause_that_a_replica_remembers() {
    let mut rig = one_limit(WINDOW).await;
    rig.settle_all(rig.reserve_all(&request("k"), 1).await, pause(30 * SECOND)).await;
    assert_eq!(rig.ask(&request("k*100")).await, "retry 1d");
    rig.stop_redis().await;
    rig.at("30s");
    assert_eq!(outcome(&rig.limiters[1], &request("k")).await, "ok");
}
