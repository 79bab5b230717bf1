//! Tests of which events are recorded, and of their queue, in PostgreSQL on a manual clock.

use futures_util::future::join_all;

use super::{
    EventQueue,
    server::{Sender, Settings},
};
use crate::{
    features::credit::NEVER,
    limiter::{
        testing::{request, total},
        tests::ledger::{Stage, moment},
    },
    policy::testing::{compile, document},
    time::{MINUTE, SECOND},
};

const RULES: &str = "\
- { key: plan, value: prepaid, descriptors: [{ key: org, rate_limit: { <<: &spend { name: spend, algorithm: fixed_window,
    calendar: month, hold: 1d, budget: spend, by: [org], notify: [100%, 80%] }, limit: 0 } }] }
- { key: plan, value: small, descriptors: [{ key: org, rate_limit: { <<: *spend, limit: 100 } }] }
- { key: plan, value: large, descriptors: [{ key: org, rate_limit: { <<: *spend, limit: 1000 } }] }
- { key: plain, rate_limit: { algorithm: fixed_window, limit: 10, per: 1d, notify: 33.33% } }
- { key: quiet, rate_limit: { algorithm: fixed_window, limit: 1, per: 1d, notify: [] } }";

const SMALL: &str = "plan=small,org=a";
const LARGE: &str = "plan=large,org=a";
const PREPAID: &str = "plan=prepaid,org=a";
const NONE: [&str; 0] = [];

impl Stage {
    fn queue(&self) -> &dyn EventQueue {
        self.replicas[0].shared.catalog.stores[0].backend.events().unwrap()
    }

    /// Takes the events, each as its share, what was used and what was reserved.
    async fn events(&self) -> Vec<String> {
        let mut events = self.queue().claim(100, MINUTE).await.unwrap();
        events.sort_by_key(|event| event.share);
        self.queue()
            .conclude(events.iter().map(|event| event.id.clone()).collect(), Vec::new())
            .await
            .unwrap();
        let shown = events.into_iter().map(|event| {
            let share = event.share.map_or("exhausted".into(), |share| share.to_string());
            format!("{share} {}-{}", event.usage.used, event.usage.reserved)
        });
        shown.collect()
    }
}

async fn in_march() -> Stage {
    let stage = Stage::with(RULES).await;
    stage.clock.set(moment("03-10"));
    stage
}

#[tokio::test]
async fn only_settled_usage_passes_a_share_and_each_window_passes_it_once() {
    let stage = in_march().await;
    stage.settle(&stage.reserve(SMALL, 100).await, 79).await;
    let (first, second) = (stage.reserve(SMALL, 1).await, stage.reserve(SMALL, 20).await);
    assert_eq!(stage.events().await, NONE);
    stage.settle(&first, 1).await;
    assert_eq!(stage.events().await, ["80% 100-20"]);
    stage.settle(&second, 0).await;
    stage.read(&format!("{SMALL}*-30")).await;
    stage.spend(SMALL, 40).await;
    assert_eq!(stage.events().await, NONE);

    stage.clock.set(moment("05-01") - MINUTE);
    let late = [stage.reserve(SMALL, 1).await, stage.reserve(SMALL, 1).await];
    stage.clock.set(moment("05-01") + MINUTE);
    stage.settle(&late[0], 150).await;
    assert_eq!(stage.events().await, ["80% 151-1", "100% 151-1"]);
    stage.spend(SMALL, 80).await;
    stage.settle(&late[1], 5).await;
    assert_eq!(stage.events().await, ["80% 80-0"]);
}

#[tokio::test]
async fn calls_that_race_on_two_replicas_record_each_event_once() {
    let stage = in_march().await;
    let call = async |number: usize| {
        let limiter = &stage.replicas[number % 2];
        limiter
            .decide(&limiter.shared.rules(), &request("plain=a quiet=a*0"))
            .await
            .unwrap()
            .allowed
    };
    assert_eq!(join_all((0..40).map(call)).await.iter().filter(|allowed| **allowed).count(), 10);
    let events = stage.events().await;
    let shares: Vec<_> = events.iter().filter_map(|event| event.split(' ').next()).collect();
    assert_eq!(shares, ["exhausted", "33.33%"]);
}

#[tokio::test]
async fn only_a_real_denial_by_the_budget_itself_exhausts_it() {
    let stage = in_march().await;
    let limiter = &stage.replicas[0];
    let rules = limiter.shared.rules();
    limiter.explain(&rules, &request(&format!("{SMALL}*101")), &[], true).await;
    stage.read(&format!("{PREPAID}*0")).await;
    stage.read(&format!("{SMALL} quiet=a*2")).await;
    stage.set_limit("plan=small,org=suspended", 0).await;
    assert!(!stage.read("plan=small,org=suspended").await.fits);
    assert_eq!(stage.events().await, NONE);
    for (day, events) in
        [("03-10", &["exhausted 0-0"][..]), ("03-11", &[]), ("04-01", &["exhausted 0-0"])]
    {
        stage.clock.set(moment(day));
        assert!(!stage.read(PREPAID).await.fits);
        assert_eq!(stage.events().await, events);
    }
}

#[tokio::test]
async fn an_upgrade_or_a_reset_lets_a_share_be_passed_again_and_plans_in_turn_do_not() {
    let stage = in_march().await;
    stage.spend(SMALL, 85).await;
    assert_eq!(stage.events().await, ["80% 85-0"]);
    stage.spend(LARGE, 700).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(LARGE, 15).await;
    assert_eq!(stage.events().await, ["80% 800-0"]);
    for _ in 0..5 {
        stage.read(SMALL).await;
        stage.spend(LARGE, 1).await;
    }
    assert_eq!(stage.events().await, ["exhausted 800-0", "100% 800-0"]);
    let limiter = &stage.replicas[1];
    limiter.reset(&limiter.shared.rules(), &request(LARGE)).await.unwrap();
    stage.spend(SMALL, 80).await;
    assert_eq!(stage.events().await, ["80% 80-0"]);
}

#[tokio::test]
async fn a_prepaid_budgets_shares_are_of_its_credit() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 200, NEVER).await;
    stage.spend(PREPAID, 159).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(PREPAID, 1).await;
    assert_eq!(stage.events().await, ["80% 160-0"]);
    stage.give(PREPAID, "b", 300, NEVER).await;
    stage.spend(PREPAID, 239).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(PREPAID, 1).await;
    let event = stage.queue().claim(9, MINUTE).await.unwrap().pop().unwrap();
    assert_eq!((event.usage.credit_used, event.usage.credit), (400, 100));
}

#[tokio::test]
async fn a_claim_lapses_and_a_full_backlog_loses_its_oldest_events() {
    let stage = in_march().await;
    for org in 0..5 {
        stage.clock.set(stage.clock.now() + SECOND);
        stage.read(&format!("plan=prepaid,org={org}")).await;
    }
    let owners = async |most| {
        let events = stage.queue().claim(most, MINUTE).await.unwrap();
        let mut owners: Vec<_> = events.into_iter().map(|event| event.usage.owner).collect();
        owners.sort();
        owners.join(" ")
    };
    assert_eq!(owners(3).await, "org=0 org=1 org=2");
    assert_eq!(owners(3).await, "org=3 org=4");
    assert_eq!(owners(3).await, "");

    let (limiter, settings) = (&stage.replicas[1], Settings { webhook: None, max_backlog: 2 });
    let sender =
        Sender::new(&settings, &limiter.shared, &limiter.shared.catalog.stores[0]).unwrap();
    stage.clock.set(stage.clock.now() + MINUTE);
    sender.count_backlog().await.unwrap();
    assert_eq!(owners(9).await, "org=3 org=4");
    let metrics = ["backlog ", "backlog_age_seconds", r#"events_total{result="dropped"}"#];
    assert_eq!(metrics.map(|name| total(limiter, &format!("penstock_webhook_{name}"))), [2, 61, 3]);
}

#[test]
fn a_bad_share_is_refused_with_its_line() {
    let many =
        format!("[{}]", (1..12).map(|share| format!("{share}%")).collect::<Vec<_>>().join(","));
    let shares = ["80", "0.8", "[0%]", "[-5%]", "[1001%]", "[0.001%]", "[50%, half]", "''"];
    let others = [("[80%, 80.0 %]", "80% twice"), (&*many, "at most 10")];
    for (notify, cause) in shares.map(|bad| (bad, "takes shares as in")).into_iter().chain(others) {
        let rules = format!(
            "- key: k\n  rate_limit:\n    algorithm: fixed_window\n    limit: 9\n    per: 1d\n    notify: {notify}"
        );
        let problem = compile(&document(&rules)).err().unwrap().to_string();
        assert!(problem.contains(":8: `notify`") && problem.contains(cause), "{notify}: {problem}");
    }
}

#[tokio::test]
async fn an_estimate_of_the_last_window_sets_off_no_alert_on_a_prepaid_budget() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 1_000, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let high = stage.reserve(PREPAID, 900).await;
    stage.clock.set(moment("04-01") + MINUTE);
    stage.spend(PREPAID, 90).await;
    stage.settle(&high, 0).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(PREPAID, 710).await;
    assert_eq!(stage.events().await, ["80% 800-0"]);
}

#[tokio::test]
async fn each_limit_has_its_own_alerts_even_after_a_higher_one() {
    let stage = in_march().await;
    stage.spend(SMALL, 80).await;
    stage.spend(LARGE, 1).await;
    stage.spend(SMALL, 19).await;
    assert_eq!(stage.events().await, ["80% 80-0", "100% 100-0"]);
    stage.set_limit(SMALL, 200).await;
    stage.spend(SMALL, 1).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(SMALL, 99).await;
    assert_eq!(stage.events().await, ["80% 200-0", "100% 200-0"]);
}

#[tokio::test]
async fn a_customer_who_moves_from_a_plan_to_credit_is_told_as_that_runs_out() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 1_000, NEVER).await;
    stage.spend(SMALL, 100).await;
    assert_eq!(stage.events().await, ["80% 100-0", "100% 100-0"]);
    stage.spend(PREPAID, 799).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(PREPAID, 1).await;
    assert_eq!(stage.events().await, ["80% 900-0"]);
    stage.spend(PREPAID, 199).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(PREPAID, 1).await;
    assert_eq!(stage.events().await, ["100% 1100-0"]);
}

#[tokio::test]
async fn a_late_settle_that_uses_up_the_credit_alerts_the_open_window() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let late = stage.reserve(PREPAID, 60).await;
    stage.clock.set(moment("04-01") + MINUTE);
    stage.spend(PREPAID, 40).await;
    assert_eq!(stage.events().await, NONE);
    stage.settle(&late, 60).await;
    let mut events = stage.events().await;
    events.retain(|event| event.ends_with(" 40-0"));
    assert_eq!(events, ["80% 40-0", "100% 40-0"]);
}

#[tokio::test]
async fn a_settle_is_measured_against_the_plan_that_the_customer_has_now() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 1_000, NEVER).await;
    let open = stage.reserve(SMALL, 100).await;
    stage.spend(PREPAID, 1).await;
    stage.settle(&open, 100).await;
    assert_eq!(stage.events().await, NONE);

    let open = stage.reserve("plan=large,org=b", 30).await;
    stage.spend("plan=small,org=b", 60).await;
    stage.settle(&open, 20).await;
    assert_eq!(stage.events().await, ["80% 80-0"]);
}

#[tokio::test]
async fn credit_that_was_spent_before_an_upgrade_is_no_share_of_the_new_limit() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 1_000, NEVER).await;
    stage.spend(PREPAID, 90).await;
    stage.spend(SMALL, 79).await;
    assert_eq!(stage.events().await, NONE);
    stage.spend(SMALL, 21).await;
    assert_eq!(stage.events().await, ["80% 190-0", "100% 190-0"]);
}
