//! Tests of credit in PostgreSQL, on two replicas and a manual clock.

mod histories;
mod late_settles;
mod limits;

use super::{
    CreditEdit, CreditQuery, CreditRefusal, CreditResult, ListedCredit, NEVER, store::MAX_BALANCES,
};
use crate::{
    algorithm::{MAX_LIMIT, MAX_USED, Reading, Wait},
    features::{
        overrides::{Address, Allowance, Details},
        pricing::tests::reserve,
        reservations::SettleState::Settled,
    },
    limiter::{
        AdjustError, Adjustment,
        testing::request,
        tests::ledger::{Stage, moment},
    },
    policy::{Naming, testing::entries},
    time::{DAY, HOUR, MINUTE, Micros, SECOND},
};

/// Every rule draws on the budget `spend` of `org`.
const RULES: &str = "\
- { key: plan, value: prepaid, descriptors: [{ key: org, rate_limit: { <<: &spend
    { name: spend, algorithm: fixed_window, calendar: month, hold: 1d, budget: spend, by: [org] }, limit: 0 } }] }
- { key: plan, value: small, descriptors: [{ key: org, rate_limit: { <<: *spend, limit: 100 } }] }
- { key: plan, value: large, descriptors: [{ key: org, rate_limit: { <<: *spend, limit: 1000 } }] }
- { key: plan, value: always, descriptors: [{ key: org, rate_limit: { <<: *spend, limit: 100, charge: always } }] }
- key: org
  descriptors:
  - key: since
    rate_limit: { name: dated, algorithm: fixed_window, limit: 10, calendar: month, anchor: { key: since } }";

const SMALL: &str = "plan=small,org=a";
const PREPAID: &str = "plan=prepaid,org=a";

impl Stage {
    async fn edit_credit(
        &self,
        whose: &str,
        id: &str,
        edit: CreditEdit,
    ) -> Result<CreditResult, CreditRefusal> {
        let (limiter, name) = (&self.replicas[0], if whose.contains(',') { "" } else { "dated" });
        let rules = limiter.shared.rules();
        let target = rules.policy.target("test", entries(whose), name, Naming::Either).unwrap();
        limiter.change_credit(&rules, &target, id, edit).await.unwrap()
    }

    pub async fn give(&self, whose: &str, id: &str, amount: u64, expires: Micros) -> u64 {
        self.edit_credit(whose, id, CreditEdit::Give { amount, expires }).await.unwrap().left
    }

    pub async fn read(&self, call: &str) -> Reading {
        let rules = self.replicas[0].shared.rules();
        self.replicas[0].decide(&rules, &request(call)).await.unwrap().limits[0].reading
    }

    pub async fn settle(&self, id: &str, cost: u64) {
        assert_eq!(
            self.replicas[1].settle_state(id.as_bytes(), Some(cost).into()).await,
            Ok(Settled)
        );
    }

    pub async fn reserve(&self, whose: &str, cost: u64) -> String {
        reserve(&self.replicas[0], &format!("{whose}*{cost}")).await
    }

    pub async fn spend(&self, whose: &str, cost: u64) {
        self.settle(&self.reserve(whose, cost).await, cost).await;
    }

    pub async fn set_limit(&self, whose: &str, limit: u64) {
        let (limiter, rules) = (&self.replicas[0], self.replicas[0].shared.rules());
        let target = rules.policy.target("test", entries(whose), "", Naming::Either).unwrap();
        let (store, key) = (rules.store_of(target.limit), target.override_keys().descriptor);
        let allowance = Allowance { limit, expires: u64::MAX };
        let address = Address { store, key, dated: None };
        limiter.overrides.set(address, allowance, Details::default(), &[]).await.unwrap();
    }

    async fn grants(&self) -> Vec<ListedCredit> {
        let query = CreditQuery {
            domain: "test".into(),
            name: None,
            owner: None,
            after: None,
            most: 5_000,
        };
        let store = &self.replicas[0].shared.catalog.stores[0];
        let mut all = store.backend.credit().unwrap().list(query).await.unwrap();
        all.sort_by(|a, b| a.id.cmp(&b.id));
        all
    }

    /// What is spent, expired and left of each grant, in order of id.
    async fn fates(&self) -> Vec<[u64; 3]> {
        self.grants().await.iter().map(|grant| [grant.spent, grant.expired, grant.left]).collect()
    }

    /// The usage, the credit used and the credit left of the window that is open at `at`.
    async fn window(&self, at: Micros) -> [u64; 3] {
        let row = self.usage(at).await.unwrap().pop().unwrap();
        [row.used, row.credit_used, row.credit]
    }
}

async fn in_march() -> Stage {
    let stage = Stage::with(RULES).await;
    stage.server.set("fsync", "off");
    stage.clock.set(moment("03-10"));
    stage
}

#[tokio::test]
async fn credit_is_spent_after_the_limit_soonest_expiry_first_and_outlives_the_window() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    assert_eq!(stage.give(SMALL, "b", 50, moment("04-15")).await, 550);
    let first = stage.read(&format!("{SMALL}*90")).await;
    assert_eq!((first.remaining, first.credit), (560, 550));
    stage.spend(SMALL, 40).await;
    assert_eq!(stage.fates().await, [[0, 0, 500], [30, 0, 20]]);
    let too_much = stage.read(&format!("{SMALL}*521")).await;
    assert_eq!((too_much.fits, too_much.retry), (false, Wait::For(22 * DAY)));
    assert_eq!(stage.read(&format!("{SMALL}*621")).await.retry, Wait::Never);

    stage.clock.set(moment("04-02"));
    stage.spend(SMALL, 105).await;
    stage.clock.set(moment("04-15"));
    stage.spend(SMALL, 500).await;
    assert!(!stage.read(&format!("{SMALL}*1")).await.fits);
    assert_eq!(stage.fates().await, [[500, 0, 0], [35, 15, 0]]);
    assert_eq!(stage.window(moment("03-20")).await, [130, 30, 0]);
    assert_eq!(stage.window(moment("04-20")).await, [605, 505, 0]);
}

#[tokio::test]
async fn credit_stays_when_its_budget_is_unused_for_longer_than_usage_is_kept() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 500, NEVER).await;
    stage.give("plan=prepaid,org=b", "b", 70, NEVER).await;
    stage.spend(PREPAID, 100).await;
    stage.clock.set(moment("03-10") + 2_000 * DAY);
    stage.remove_expired().await;
    assert_eq!(stage.fates().await, [[100, 0, 400], [0, 0, 70]]);
    assert_eq!(stage.read(&format!("{PREPAID}*400")).await.remaining, 0);
}

#[tokio::test]
async fn a_high_estimate_makes_no_other_call_spend_credit_for_good() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    let high = stage.reserve(SMALL, 100).await;
    stage.spend(SMALL, 50).await;
    stage.settle(&high, 60).await;
    assert_eq!(stage.window(moment("03-10")).await, [110, 10, 490]);
}

#[tokio::test]
async fn a_refund_does_not_turn_credit_that_has_expired_into_credit_that_has_not() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, moment("03-10") + HOUR).await;
    stage.give(PREPAID, "b", 100, NEVER).await;
    let (lower, higher) = (stage.reserve(PREPAID, 60).await, stage.reserve(PREPAID, 10).await);
    stage.clock.set(moment("03-10") + 2 * HOUR);
    let later = stage.reserve(PREPAID, 40).await;
    stage.settle(&lower, 5).await;
    assert_eq!(stage.fates().await, [[15, 85, 0], [40, 0, 60]]);
    // This call was admitted while the first grant was valid.
    stage.settle(&higher, 30).await;
    stage.settle(&later, 25).await;
    assert_eq!(stage.fates().await, [[35, 65, 0], [25, 0, 75]]);
}

#[tokio::test]
async fn a_settle_after_the_windows_end_spends_and_refunds_as_that_window_would() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let ids = [stage.reserve(SMALL, 80).await, stage.reserve(SMALL, 70).await];
    stage.clock.set(moment("04-01") + MINUTE);
    // The first settle finds March still in its budget's row, and the second finds it moved out.
    stage.settle(&ids[0], 10).await;
    assert_eq!(stage.window(moment("03-20")).await, [80, 0, 500]);
    stage.spend(SMALL, 101).await;
    stage.settle(&ids[1], 200).await;
    assert_eq!(stage.window(moment("03-20")).await, [210, 110, 389]);
    assert_eq!(stage.window(moment("04-20")).await, [101, 1, 389]);
}

#[tokio::test]
async fn an_estimate_in_the_next_window_makes_no_part_of_a_late_settle_free() {
    let stage = in_march().await;
    for (org, cost, left_after_a_top_up) in [("a", 5, 135), ("b", 90, 50)] {
        let whose = &format!("plan=prepaid,org={org}");
        stage.clock.set(moment(if org == "a" { "04-01" } else { "05-01" }) - MINUTE);
        stage.give(whose, "first", 100, NEVER).await;
        let earlier = stage.reserve(whose, 10).await;
        stage.clock.set(stage.clock.now() + 2 * MINUTE);
        let later = stage.reserve(whose, 90).await;
        stage.settle(&earlier, 60).await;
        stage.settle(&later, cost).await;
        assert_eq!(stage.give(whose, "second", 100, NEVER).await, left_after_a_top_up);
    }
    assert_eq!(stage.window(moment("03-20")).await, [60, 60, 135]);
}

#[tokio::test]
async fn a_refund_goes_to_its_own_grant_and_not_to_one_that_came_later_and_ends_sooner() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, NEVER).await;
    let high = stage.reserve(PREPAID, 80).await;
    stage.give(PREPAID, "b", 100, moment("03-10") + HOUR).await;
    stage.spend(PREPAID, 50).await;
    stage.clock.set(moment("03-10") + 2 * HOUR);
    stage.settle(&high, 0).await;
    assert_eq!(stage.fates().await, [[0, 0, 100], [50, 50, 0]]);
}

#[tokio::test]
async fn a_top_up_pays_for_the_open_windows_overrun_but_not_for_a_downgrade() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, NEVER).await;
    stage.settle(&stage.reserve(PREPAID, 50).await, 150).await;
    assert_eq!(stage.give(PREPAID, "b", 30, NEVER).await, 0);
    assert_eq!(stage.give(PREPAID, "c", 100, NEVER).await, 80);
    assert_eq!(stage.window(moment("03-10")).await, [150, 150, 80]);

    stage.spend("plan=large,org=b", 900).await;
    assert_eq!(stage.give("plan=small,org=b", "d", 50, NEVER).await, 50);
    let after = stage.read("plan=small,org=b*20").await;
    assert_eq!((after.fits, after.remaining, after.credit), (true, 30, 30));
}

#[tokio::test]
async fn after_an_upgrade_the_larger_limit_is_spent_and_refunded_before_any_more_credit() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    stage.spend(SMALL, 150).await;
    stage.clock.set(moment("03-10") + SECOND);
    stage.settle(&stage.reserve("plan=large,org=a", 900).await, 10).await;
    assert_eq!(stage.window(moment("03-10")).await, [160, 50, 450]);
    assert_eq!(stage.read("plan=large,org=a*0").await.remaining, 890 + 450);
}

#[tokio::test]
async fn a_change_of_plan_between_a_check_and_its_settle_costs_no_credit() {
    let stage = in_march().await;
    let cases = [("small", 130, "large", 200, 90, 0), ("large", 100, "small", 1, 400, 1)];
    for (org, (first, estimate, second, between, cost, spent)) in cases.into_iter().enumerate() {
        let whose = |plan| format!("plan={plan},org={org}");
        stage.give(&whose(first), "a", 500, NEVER).await;
        let open = stage.reserve(&whose(first), estimate).await;
        stage.clock.set(stage.clock.now() + SECOND);
        stage.spend(&whose(second), between).await;
        stage.settle(&open, cost).await;
        assert_eq!(stage.read(&format!("{}*0", whose(first))).await.credit, 500 - spent, "{first}");
    }
}

#[tokio::test]
async fn each_descriptor_of_a_call_has_its_own_limit_and_a_denied_call_spends_no_credit() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 50, NEVER).await;
    assert_eq!(stage.read(&format!("plan=large,org=a*120 {SMALL}*10")).await.credit, 40);
    let denied = stage.read("plan=always,org=a*10").await;
    assert_eq!((denied.fits, denied.used, denied.credit), (false, 140, 40));
}

#[tokio::test]
async fn an_adjustment_spends_no_credit_on_a_guess_at_the_limit() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 50, NEVER).await;
    let adjust = async |whose, name| {
        let (limiter, rules) = (&stage.replicas[0], stage.replicas[0].shared.rules());
        let target = rules.policy.target("test", entries(whose), name, Naming::Either).unwrap();
        let adjustment = Adjustment { id: whose, amount: 45, at: None, reason: "a test" };
        limiter.adjust(&rules, &target, adjustment).await.map(|adjusted| adjusted.used)
    };
    assert_eq!(adjust("org=a", "spend").await, Err(AdjustError::NoLimit));
    stage.spend(SMALL, 10).await;
    assert_eq!(adjust("org=a", "spend").await, Ok(55));
    stage.set_limit(SMALL, 0).await;
    assert_eq!(adjust(SMALL, "").await, Err(AdjustError::NoLimit));
    assert_eq!(stage.fates().await, [[0, 0, 50]]);
}

#[tokio::test]
async fn an_override_of_0_suspends_and_leaves_the_credit_alone() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    let under_way = stage.reserve(SMALL, 10).await;
    stage.set_limit(SMALL, 0).await;
    let denied = stage.read(&format!("{SMALL}*1")).await;
    assert_eq!((denied.fits, denied.remaining, denied.credit), (false, 0, 500));
    stage.settle(&under_way, 120).await;
    assert_eq!(stage.fates().await, [[20, 0, 480]]);
}

#[tokio::test]
async fn a_top_up_ends_a_cached_denial_and_opens_no_window_before_the_billing_date_is_known() {
    let stage = in_march().await;
    let call = "org=a,since=2026-01-20*15";
    assert!(!stage.read(call).await.fits);
    stage.give("org=a", "a", 5, NEVER).await;
    assert!(stage.read(call).await.fits);
    assert_eq!(
        stage.report(moment("03-10")).await,
        [("org=a".into(), moment("02-20"), moment("03-20"), 15)]
    );
}

#[tokio::test]
async fn a_reset_and_an_adjustment_move_credit_with_the_usage() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    stage.spend(SMALL, 300).await;
    let (limiter, rules) = (&stage.replicas[1], stage.replicas[1].shared.rules());
    let target = rules.policy.target("test", entries(SMALL), "", Naming::Either).unwrap();
    stage.clock.set(moment("04-10"));
    for (id, amount, left) in [("down", -50, 350), ("up", 20, 330)] {
        let adjustment = Adjustment { id, amount, at: Some(moment("03-20")), reason: "a test" };
        limiter.adjust(&rules, &target, adjustment).await.unwrap();
        assert_eq!(stage.fates().await, [[500 - left, 0, left]]);
    }
    let open = stage.reserve(SMALL, 130).await;
    stage.clock.set(moment("04-10") + SECOND);
    limiter.reset(&rules, &request(SMALL)).await.unwrap();
    stage.settle(&open, 0).await;
    assert_eq!(stage.fates().await, [[170, 0, 330]]);
}

#[tokio::test]
async fn an_id_grants_once_and_what_is_taken_back_never_returns() {
    let stage = in_march().await;
    let (expires, edit) = (moment("03-12"), |amount, expires| CreditEdit::Give { amount, expires });
    stage.give(PREPAID, "a", 100, expires).await;
    stage.give(PREPAID, "b", 100, NEVER).await;
    let open = stage.reserve(PREPAID, 130).await;
    for (id, edit, refusal) in [
        ("a", edit(101, expires), CreditRefusal::IdIsUsed(100)),
        ("a", edit(100, NEVER), CreditRefusal::IdIsUsed(100)),
        ("c", edit(100, moment("03-10")), CreditRefusal::HasExpired),
        ("c", edit(MAX_USED, NEVER), CreditRefusal::TooMuch),
        ("c", CreditEdit::TakeBack, CreditRefusal::Unknown),
    ] {
        assert_eq!(stage.edit_credit(PREPAID, id, edit).await, Err(refusal));
    }
    for (id, changed, amount) in [("a", true, 0), ("b", true, 70), ("b", false, 100)] {
        let result = stage.edit_credit(PREPAID, id, CreditEdit::TakeBack).await.unwrap();
        assert_eq!((result.changed, result.amount), (changed, amount));
    }
    assert_eq!(
        stage.edit_credit(PREPAID, "b", edit(100, NEVER)).await,
        Err(CreditRefusal::TakenBack)
    );
    stage.settle(&open, 20).await;
    assert_eq!(stage.fates().await, [[20, 80, 0], [0, 100, 0]]);

    // A payment's retry may come after its credit has expired.
    stage.give(PREPAID, "d", 9, expires).await;
    stage.clock.set(moment("12-01"));
    assert!(!stage.edit_credit(PREPAID, "d", edit(9, expires)).await.unwrap().changed);
}

#[tokio::test]
async fn only_unspent_grants_count_towards_the_bound_and_expired_ones_keep_their_figures() {
    let stage = in_march().await;
    let give = |number| {
        let stage = &stage;
        async move { stage.give(PREPAID, &format!("{number:04}"), 2, moment("03-11")).await }
    };
    futures_util::future::join_all((0..MAX_BALANCES).map(give)).await;
    let one_more = CreditEdit::Give { amount: MAX_LIMIT, expires: NEVER };
    assert_eq!(stage.edit_credit(PREPAID, "x", one_more).await, Err(CreditRefusal::TooMany));
    stage.spend(PREPAID, 3).await;
    stage.give(PREPAID, "x", 1, NEVER).await;
    stage.clock.set(moment("03-12"));
    stage.give(PREPAID, "y", 1, NEVER).await;
    let total = |part: usize, fates: &[[u64; 3]]| fates.iter().map(|fate| fate[part]).sum::<u64>();
    let fates = stage.fates().await;
    assert_eq!([0, 1, 2].map(|part| total(part, &fates)), [3, 2 * MAX_BALANCES as u64 - 3, 2]);
    assert_eq!(
        stage.server.run(r#"SELECT max(cardinality(credit)) FROM "a ""test""".budgets"#),
        "9"
    );
}

/// Every release must be able to read what earlier ones stored.
#[tokio::test]
async fn balances_draws_and_grants_keep_their_form() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 50, NEVER).await;
    stage.give(SMALL, "b", 20, moment("03-11")).await;
    stage.spend(SMALL, 130).await;
    let (now, soon, end) = (moment("03-10"), moment("03-11"), moment("04-01"));
    let segment = format!("{now},100,2");
    assert_eq!(
        stage.server.run(r#"SELECT credit, draws FROM "a ""test""".budgets WHERE label <> 0"#),
        format!(
            "{{2,2,{soon},0,0,1,{NEVER},40,0}}|{{{end},0,0,100,{segment},2,{soon},20,{segment},1,{NEVER},10,{segment}}}"
        )
    );
    assert_eq!(
        stage.server.run(r#"SELECT key FROM "a ""test""".credit_grants WHERE id = 'a'"#),
        r"\x908da16fbe175a91ca484da007f3e93b"
    );
}
