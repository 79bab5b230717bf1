//! Tests of the limiter, most of them timelines that run on both memory and Redis.

mod formats;
pub mod ledger;

use std::time::Duration;

use super::{
    testing::{Rig, SETTINGS, metrics_page, request},
    *,
};
use crate::{
    algorithm::{Algorithm, Wait, testing::CASES},
    time::{SECOND, format_span},
};

const NON_QUEUING: [&str; 5] =
    ["fixed_window", "sliding_log", "sliding_counter", "token_bucket", "gcra"];

pub async fn one_limit(limit: &str) -> Rig {
    Rig::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}")).await
}

/// Decides a request, and describes it as `ok [LEFT [after DELAY]]`, `retry SPAN`, `never` or `error`.
pub async fn outcome(limiter: &Arc<Limiter>, request: &Request) -> String {
    let rules = limiter.shared.rules();
    let Ok(decision) = limiter.decide(&rules, request).await else { return "error".into() };
    let measured = decision.limits.iter().filter(|one| one.enforced && one.is_measured());
    let left = measured.map(|one| one.reading.remaining).min();
    match (decision.allowed, decision.retry, left, decision.delay) {
        (true, _, None, _) => "ok".into(),
        (true, _, Some(left), 0) => format!("ok {left}"),
        (true, _, Some(left), delay) => format!("ok {left} after {}", format_span(delay)),
        (false, Wait::For(wait), ..) => format!("retry {}", format_span(wait)),
        (false, Wait::Never, ..) => "never".into(),
    }
}

impl Rig {
    pub async fn ask(&self, request: &Request) -> String {
        let answer = outcome(&self.limiters[0], request).await;
        assert_eq!(outcome(&self.limiters[1], request).await, answer, "Redis, then memory");
        answer
    }

    /// Each row is a time, a call and its outcome.
    pub async fn expect(&self, timeline: &[(&str, &str, &str)]) {
        for (row, (time, call, expected)) in timeline.iter().enumerate() {
            self.at(time);
            assert_eq!(self.ask(&request(call)).await, *expected, "row {row}: {call} at {time}");
        }
    }

    pub async fn admitted(&self, call: &str, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(self.ask(&request(call)).await.starts_with("ok"));
        }
        admitted
    }

    pub fn decisions(&self, rule: &str, result: &str) -> Option<f64> {
        self.metric(&format!(
            r#"penstock_decisions_total{{domain="test",rule="{rule}",result="{result}"}}"#
        ))
    }
}

#[tokio::test]
async fn every_algorithm_has_a_table_of_cases_and_follows_it() {
    let mut untried: Vec<_> = Algorithm::ALL.iter().map(|algorithm| algorithm.name()).collect();
    for paragraph in CASES.iter().flat_map(|table| table.split("\n\n")) {
        let mut lines = paragraph.lines().filter(|line| !line.starts_with('#'));
        let Some(limit) = lines.next() else { continue };
        let rig = one_limit(limit).await;
        for line in lines {
            let words: Vec<_> = line.split_whitespace().collect();
            let [time, call, outcome @ ..] = &words[..] else { panic!("{line}") };
            rig.at(time);
            assert_eq!(rig.ask(&request(call)).await, outcome.join(" "), "{limit}: {line}");
            untried.retain(|name| !limit.starts_with(&format!("algorithm: {name},")));
        }
    }
    assert_eq!(untried, [""; 0]);
}

#[tokio::test]
async fn bursts_around_a_boundary_give_the_reference_figures() {
    let figures = [[100, 100, 0], [100, 0, 0], [100, 0, 51], [100, 1, 51], [1, 1, 1]];
    for (algorithm, figures) in NON_QUEUING.into_iter().zip(figures) {
        let rig = one_limit(&format!("algorithm: {algorithm}, limit: 100, per: 1m")).await;
        for (time, expected) in ["59.5s", "60.5s", "91s"].into_iter().zip(figures) {
            rig.at(time);
            assert_eq!(rig.admitted("k", 100).await, expected, "{algorithm} at {time}");
        }
    }
}

#[tokio::test]
async fn a_denied_call_is_charged_to_none_of_its_limits() {
    for algorithm in &NON_QUEUING[..4] {
        let rig = Rig::start(&format!(
            "- {{ key: group, rate_limit: {{ algorithm: {algorithm}, limit: 10, per: 1h }} }}\n\
             - {{ key: route, rate_limit: {{ algorithm: {algorithm}, limit: 3, per: 1h }} }}"
        ))
        .await;
        assert_eq!(rig.admitted("group route", 5).await, 3, "{algorithm}");
        assert_eq!(rig.admitted("group", 10).await, 7, "{algorithm}");
    }
}

#[tokio::test]
async fn charge_always_runs_into_debt_and_charge_admitted_does_not() {
    for algorithm in &NON_QUEUING[..4] {
        for (charge, after) in [("always", "retry"), ("admitted", "ok 10")] {
            let limit = format!("algorithm: {algorithm}, limit: 100, per: 1h, charge: {charge}");
            let rig = one_limit(&limit).await;
            assert_eq!(rig.admitted("k*90", 1).await + rig.admitted("k*50", 1).await, 1);
            assert!(rig.ask(&request("k*0")).await.starts_with(after), "{limit}");
        }
    }
}

#[tokio::test]
async fn cost_zero_reads_and_is_denied_when_nothing_is_left() {
    for algorithm in &NON_QUEUING[..4] {
        let rig = one_limit(&format!("algorithm: {algorithm}, limit: 3, per: 1h")).await;
        rig.expect(&[("0s", "k*0", "ok 3"); 10]).await;
        assert_eq!((rig.admitted("k", 3).await, rig.admitted("k*0", 1).await), (3, 0));
    }
}

#[tokio::test]
async fn a_refund_is_always_allowed_and_never_passes_a_full_budget() {
    for algorithm in &NON_QUEUING[..4] {
        let rig = one_limit(&format!("algorithm: {algorithm}, limit: 5, per: 1h")).await;
        rig.expect(&[
            ("0s", "k*-9", "ok 5"),
            ("0s", "k*5", "ok 0"),
            ("0s", "k*-2", "ok 2"),
            ("0s", "k*3 k*-1", "ok 0"),
            ("0s", "k*-18446744073709551615", "ok 5"),
        ])
        .await;
    }
}

#[tokio::test]
async fn an_override_sets_the_first_limit_and_keeps_what_was_spent() {
    let rig = Rig::start(
        "- key: two\n  rate_limits:\n\
         \x20 - { algorithm: sliding_log, limit: 1, per: 1m }\n\
         \x20 - { algorithm: fixed_window, limit: 4, per: 1d }\n\
         - { key: classic, rate_limit: { unit: hour, requests_per_unit: 1 } }",
    )
    .await;
    for (key, left) in [("two", "ok 1"), ("classic", "ok 96"), ("unmatched", "ok 96")] {
        assert_eq!(rig.admitted(&format!("{key}@2/1h"), 3).await, 2, "{key}");
        rig.expect(&[("0s", &format!("{key}@100/1h"), left)]).await;
    }
    rig.expect(&[("0s", "two*2@100/1h", "retry 1d"), ("0s", "other@0/0s", "ok")]).await;
    assert_eq!(rig.metric(r#"penstock_ignored_overrides_total{domain="test"}"#), Some(1.0));
}

#[tokio::test]
async fn a_bucket_loses_no_fraction_of_a_token() {
    let rig = one_limit("algorithm: token_bucket, limit: 10, per: 30s").await;
    let mut admitted = 0;
    for second in 0..60 {
        rig.at(&format!("{second}s"));
        admitted += rig.admitted("k", 1).await;
    }
    assert_eq!(admitted, 29);
}

#[tokio::test]
async fn a_limit_of_one_admits_one_and_a_limit_of_zero_none() {
    for algorithm in NON_QUEUING.into_iter().chain(["leaky_bucket, max_delay: 10s"]) {
        for limit in [0, 1] {
            let rig = one_limit(&format!("algorithm: {algorithm}, limit: {limit}, per: 1h")).await;
            assert_eq!(rig.admitted("k", 2).await, limit, "{algorithm}");
        }
    }
}

#[tokio::test]
async fn the_same_descriptor_twice_pays_twice() {
    let rig = one_limit("algorithm: sliding_log, limit: 3, per: 1h").await;
    rig.expect(&[("0s", "k k", "ok 1"), ("1m", "k k", "retry 59m"), ("1m", "k k k k", "never")])
        .await;
}

#[tokio::test]
async fn a_leaky_bucket_denies_a_wait_past_the_deadline_and_keeps_the_turn() {
    let rig = one_limit("algorithm: leaky_bucket, limit: 10, per: 1s, max_delay: 300ms").await;
    rig.expect(&[("0s", "k*5", "ok 0")]).await;
    let deadline = Some(time::now() + Duration::from_millis(200));
    rig.at("200ms");
    let hurried = Request { deadline, no_wait: false, ..request("k") };
    assert!(outcome(&rig.limiters[0], &hurried).await.starts_with("retry"));
    rig.expect(&[("200ms", "k", "ok 0 after 300ms")]).await;
}

#[tokio::test]
async fn quota_descriptors_deny_only_if_all_of_them_do() {
    let rig = Rig::start(
        "- { key: a, quota_mode: true, rate_limit: { algorithm: fixed_window, limit: 1, per: 1h } }\n\
         - { key: b, quota_mode: true, rate_limit: { algorithm: fixed_window, limit: 2, per: 1m } }\n\
         - { key: c, rate_limit: { algorithm: fixed_window, limit: 0, per: 1m } }",
    )
    .await;
    rig.expect(&[("0s", "a b c", "never"), ("0s", "a b", "ok 0"), ("0s", "a b", "ok 0")]).await;
    rig.expect(&[("0s", "a b", "retry 1m"), ("0s", "a", "retry 1h")]).await;
}

#[tokio::test]
async fn rules_that_name_one_budget_spend_it_together() {
    let rig = Rig::start(
        "- { key: free, descriptors: [{ key: id, policy: small }] }\n\
         - { key: pro, descriptors: [{ key: id, rate_limit: &pro { algorithm: sliding_counter, limit: 20, per: 1h, budget: b, by: id } }] }\n\
         - { key: id, descriptors: [{ key: export, rate_limit: { <<: *pro, cost: 5 } }] }\n\
         policies: { small: { <<: *pro, limit: 2 } }",
    )
    .await;
    assert_eq!(rig.admitted("free,id=1", 3).await, 2);
    rig.expect(&[
        ("0s", "pro,id=1", "ok 17"),
        ("0s", "id=1,export*100", "ok 12"),
        ("0s", "id=1,export*0", "ok 12"),
        ("0s", "pro,id=2", "ok 19"),
    ])
    .await;
}

#[tokio::test]
async fn replaces_switches_a_named_limit_off_for_the_call() {
    let rig = Rig::start(
        "- { key: a, rate_limit: { name: strict, unit: hour, requests_per_unit: 1 } }\n\
         - { key: b, rate_limit: { replaces: [{ name: strict }], unit: hour, requests_per_unit: 3 } }",
    )
    .await;
    assert_eq!((rig.admitted("a b", 5).await, rig.admitted("a", 5).await), (3, 1));
}

#[tokio::test]
async fn each_limit_gives_its_own_answer_when_redis_is_gone() {
    let rule = |answer| {
        let limit = format!("algorithm: gcra, limit: 1, per: 1h, on_store_failure: {answer}");
        format!("- {{ key: {answer}, rate_limit: {{ {limit} }} }}\n")
    };
    let mut rig = Rig::start(&["open", "closed", "local", "error"].map(rule).concat()).await;
    rig.stop_redis().await;
    for (call, expected) in [
        ("open", "ok"),
        ("closed", "retry 1s"),
        ("error", "error"),
        ("open error", "error"),
        ("error closed", "retry 1s"),
        ("closed*-1", "ok"),
        ("unmatched", "ok"),
        ("local closed", "retry 1s"),
        ("local", "ok"),
        ("local open", "retry 1s"),
        ("local*-1", "ok"),
        ("local", "ok"),
    ] {
        assert_eq!(outcome(&rig.limiters[1], &request(call)).await, expected, "{call}");
    }
    assert!(metrics_page(&rig.limiters[1]).contains(r#"rule="open",result="degraded"} 3"#));
}

#[tokio::test]
async fn a_call_that_cannot_be_held_is_denied_and_takes_no_slot() {
    let rules =
        "- { key: k, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 1s, max_delay: 1m } }";
    let rig = Rig::start_with(rules, Settings { max_held: 1, ..SETTINGS }).await;
    let waiting = |call| Request { no_wait: false, ..request(call) };
    for limiter in &rig.limiters {
        let rules = limiter.shared.rules();
        let held = limiter.decide(&rules, &waiting("k")).await.unwrap();
        assert_eq!(outcome(limiter, &waiting("k")).await, "retry 1s");
        assert_eq!(outcome(limiter, &waiting("k=idle")).await, "ok 0");
        drop(held);
        assert_eq!(outcome(limiter, &request("k")).await, "ok 59 after 1s");
    }
}

#[tokio::test]
async fn callers_cannot_grow_the_number_of_series() {
    let rig = Rig::start(
        "- { key: k, rate_limit: { algorithm: gcra, limit: 1, per: 1h } }\n\
         - { key: detailed, detailed_metric: true, rate_limit: { unit: day, requests_per_unit: 1 } }",
    )
    .await;
    let mut series = Vec::new();
    for number in 1..=100_000 {
        let mut call = request(&format!("k={number} detailed={number} address={number}"));
        call.descriptors[0].rate = Some(RateOverride { limit: number, period: number * SECOND });
        call.descriptors[2].rate = call.descriptors[0].rate;
        assert!(outcome(&rig.limiters[0], &call).await.starts_with("ok"));
        if [2_000, 100_000].contains(&number) {
            series.push(metrics_page(&rig.limiters[0]).lines().count());
        }
    }
    assert_eq!(series[0], series[1]);
}

#[tokio::test]
async fn a_detailed_label_stays_text_and_honours_redact() {
    let rule = "detailed_metric: true, rate_limit: { unit: day, requests_per_unit: 1 }";
    let rig =
        Rig::start(&format!("- {{ key: k, {rule} }}\n- {{ key: s, redact: true, {rule} }}")).await;
    rig.admitted("k=a\"}\n\\ s=secret", 1).await;
    assert_eq!(rig.decisions(r#"k=a\"}\n\\"#, "allowed"), Some(1.0));
    assert!(!metrics_page(&rig.limiters[0]).contains("secret"));
}

#[tokio::test]
async fn a_new_budget_on_a_full_redis_does_not_degrade_a_held_one_beside_it() {
    let rig = one_limit("algorithm: sliding_log, limit: 5, per: 1h").await;
    let limiter = &rig.limiters[1];
    assert_eq!(outcome(limiter, &request("k=held")).await, "ok 4");
    rig.server.run::<()>("CONFIG SET maxmemory 1");
    let rules = limiter.shared.rules();
    for left in [3, 2] {
        let decision = limiter.decide(&rules, &request("k=held k=new")).await.unwrap();
        let [held, new] = &decision.limits[..] else { panic!("two limits") };
        assert!(decision.allowed && !held.degraded && new.degraded);
        assert_eq!(held.reading.remaining, left);
    }
}
