//! Credit, when a window's own limit changes.

use super::{SMALL, in_march};
use crate::{
    features::{
        credit::NEVER,
        overrides::{Address, Allowance, Details, Grant},
    },
    limiter::{
        Adjustment,
        tests::ledger::{Stage, moment},
    },
    policy::{Naming, testing::entries},
    time::{MINUTE, SECOND},
};

impl Stage {
    /// Sets the amount of a grant for March, as an operator does who names only the owner.
    async fn grant_to_owner(&self, amount: u64) {
        let (limiter, rules) = (&self.replicas[0], self.replicas[0].shared.rules());
        let owner = rules.policy.target("test", entries("org=a"), "spend", Naming::Either).unwrap();
        let (store, key) = (rules.store_of(owner.limit), Grant::key(owner.budget(), "a grant"));
        let allowance = Grant { amount, ends: moment("04-01"), made_at: None }.allowance();
        limiter.open_window(&rules, &owner).await.unwrap();
        let address = Address { store, key, dated: None };
        limiter.overrides.set(address, allowance, Details::default(), &[]).await.unwrap();
        limiter.open_window(&rules, &owner).await.unwrap();
    }

    async fn adjust_owner(&self, amount: i64) {
        let (limiter, rules) = (&self.replicas[0], self.replicas[0].shared.rules());
        let owner = rules.policy.target("test", entries("org=a"), "spend", Naming::Either).unwrap();
        let adjustment = Adjustment { id: "an id", amount, at: None, reason: "a test" };
        limiter.adjust(&rules, &owner, adjustment).await.unwrap();
    }

    async fn limit_and_credit_used(&self) -> [u64; 2] {
        let row = self.usage(moment("03-10")).await.unwrap().pop().unwrap();
        [row.limit, row.credit_used]
    }
}

#[tokio::test]
async fn a_grant_to_an_owner_is_spent_before_credit_without_waiting_for_a_check() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 100, NEVER).await;
    let open = stage.reserve(SMALL, 50).await;
    stage.grant_to_owner(100).await;
    stage.settle(&open, 150).await;
    assert_eq!(stage.limit_and_credit_used().await, [200, 0]);
}

#[tokio::test]
async fn an_adjustment_for_an_owner_does_not_use_a_grant_that_was_taken_back() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 100, NEVER).await;
    stage.grant_to_owner(400).await;
    stage.spend(SMALL, 10).await;
    stage.grant_to_owner(0).await;
    stage.adjust_owner(140).await;
    assert_eq!(stage.limit_and_credit_used().await, [100, 50]);
}

#[tokio::test]
async fn an_adjustment_for_an_owner_does_not_use_an_override_that_has_expired() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 100, NEVER).await;
    let (limiter, rules) = (&stage.replicas[0], stage.replicas[0].shared.rules());
    let target = rules.policy.target("test", entries(SMALL), "", Naming::Either).unwrap();
    let (store, key) = (rules.store_of(target.limit), target.override_keys().descriptor);
    let allowance = Allowance { limit: 500, expires: moment("03-10") + SECOND };
    let address = Address { store, key, dated: None };
    limiter.overrides.set(address, allowance, Details::default(), &[]).await.unwrap();
    stage.spend(SMALL, 10).await;
    stage.clock.set(moment("03-10") + MINUTE);
    stage.adjust_owner(140).await;
    assert_eq!(stage.limit_and_credit_used().await, [100, 50]);
}

#[tokio::test]
async fn an_override_of_0_suspends_grants_too() {
    let stage = in_march().await;
    stage.spend(SMALL, 10).await;
    stage.grant_to_owner(50).await;
    stage.set_limit(SMALL, 0).await;
    assert!(!stage.read(&format!("{SMALL}*1")).await.fits);
    stage.grant_to_owner(70).await;
    assert_eq!(stage.limit_and_credit_used().await, [0, 0]);
    stage.set_limit(SMALL, 20).await;
    assert_eq!(stage.read(&format!("{SMALL}*1")).await.remaining, 79);
}

#[tokio::test]
async fn a_refund_after_a_downgrade_frees_credit_only_as_far_as_the_lower_limit_has_room() {
    let stage = in_march().await;
    // The estimate under the large plan, the lower plan, the first call's cost, and the credit that is spent.
    let cases = [
        (150, "prepaid", 20, 60),
        (1_050, "prepaid", 20, 60),
        (150, "small", 120, 60),
        (150, "small", 70, 30),
        (1_050, "small", 20, 0),
    ];
    for (org, (estimate, lower, cost, spent)) in cases.into_iter().enumerate() {
        let whose = |plan| format!("plan={plan},org={org}");
        stage.give(&whose(lower), "a", 500, NEVER).await;
        let open = stage.reserve(&whose("large"), estimate).await;
        stage.clock.set(stage.clock.now() + SECOND);
        stage.spend(&whose(lower), 60).await;
        stage.settle(&open, cost).await;
        assert_eq!(stage.read(&format!("{}*0", whose(lower))).await.credit, 500 - spent, "{org}");
    }
}

#[tokio::test]
async fn an_ended_window_keeps_the_limit_of_an_override_that_is_removed_later() {
    let stage = in_march().await;
    stage.set_limit(SMALL, 500).await;
    stage.spend(SMALL, 300).await;
    stage.clock.set(moment("04-02"));
    let (limiter, rules) = (&stage.replicas[0], stage.replicas[0].shared.rules());
    let target = rules.policy.target("test", entries(SMALL), "", Naming::Either).unwrap();
    let (store, key) = (rules.store_of(target.limit), target.override_keys().descriptor);
    assert!(limiter.overrides.remove(Address { store, key, dated: None }).await.unwrap());
    stage.remove_expired().await;
    assert_eq!(stage.limit_and_credit_used().await, [500, 0]);
}

#[tokio::test]
async fn adjusting_an_ended_window_under_its_plan_leaves_the_open_windows_limit_alone() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 100, NEVER).await;
    stage.spend(SMALL, 10).await;
    stage.clock.set(moment("04-02"));
    let open = stage.reserve("plan=prepaid,org=a", 10).await;
    let (limiter, rules) = (&stage.replicas[0], stage.replicas[0].shared.rules());
    let target = rules.policy.target("test", entries(SMALL), "", Naming::Either).unwrap();
    let adjustment =
        Adjustment { id: "an id", amount: -5, at: Some(moment("03-10")), reason: "a test" };
    limiter.adjust(&rules, &target, adjustment).await.unwrap();
    stage.settle(&open, 60).await;
    assert_eq!(stage.window(moment("04-02")).await, [60, 60, 40]);
}
