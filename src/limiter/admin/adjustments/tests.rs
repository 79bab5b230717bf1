//! Tests of adjustments, and that a window's listed charges add up to its usage.

use std::collections::BTreeMap;

use fastrand::Rng;
use futures_util::future::join_all;

use crate::{
    algorithm::MAX_USED,
    features::pricing::tests::reserve,
    limiter::{
        AdjustError::{self, *},
        Adjusted, Adjustment, Request,
        testing::request,
        tests::ledger::{Stage, moment},
    },
    policy::{Naming, testing::entries},
    store::{ChargeQuery, ListedCharge, ListedState, UsageQuery, Windows},
    time::{DAY, Micros},
};

const WHOLE: &str = "org=a,since=2026-01-10";

fn by(amount: i64, id: &str) -> Adjustment<'_> {
    Adjustment { id, amount, at: None, reason: "a test" }
}

impl Stage {
    async fn adjust(
        &self,
        whose: &str,
        adjustment: Adjustment<'_>,
    ) -> Result<Adjusted, AdjustError> {
        let limiter = &self.replicas[adjustment.id.len() % 2];
        let (rules, name) =
            (limiter.shared.rules(), if whose.contains("org") { "spend" } else { "" });
        let target = rules.policy.target("test", entries(whose), name, Naming::Either).unwrap();
        limiter.adjust(&rules, &target, adjustment).await
    }

    async fn charges(&self) -> Vec<ListedCharge> {
        let (name, owner, state, after) = Default::default();
        let (domain, times) = ("test".into(), 0..Micros::MAX);
        let all = ChargeQuery {
            domain,
            name,
            owner,
            state,
            times,
            after,
            most: 100_000,
            is_newest_first: false,
        };
        self.ledger().charges(all).await.unwrap()
    }
}

#[tokio::test]
async fn an_id_adjusts_once_whenever_and_wherever_it_is_repeated() {
    let stage = Stage::set().await;
    stage.clock.set(moment("03-15"));
    reserve(&stage.replicas[0], &format!("{WHOLE}*900")).await;
    let at_once = stage.replicas.iter().cycle().take(6).map(async |limiter| {
        let rules = limiter.shared.rules();
        let target = rules.policy.target("test", entries(WHOLE), "", Naming::Either).unwrap();
        limiter.adjust(&rules, &target, by(-500, "one")).await.unwrap()
    });
    assert_eq!(join_all(at_once).await.iter().filter(|made| made.is_new).count(), 1);

    stage.clock.set(moment("12-15"));
    stage.remove_expired().await;
    let same = Adjusted { is_new: false, window_end: moment("04-10"), used: 400 };
    assert_eq!(stage.adjust("org=a", by(-500, "one")).await, Ok(same));
    for (whose, other) in [
        ("org=b", by(-500, "one")),
        ("org=a", by(-5, "one")),
        ("org=a", Adjustment { reason: "another", ..by(-500, "one") }),
        ("org=a", Adjustment { at: Some(moment("02-15")), ..by(-500, "one") }),
    ] {
        assert_eq!(stage.adjust(whose, other).await, Err(IdIsUsed));
    }
}

#[tokio::test]
async fn an_owner_adjusts_an_ended_window_and_leaves_the_billing_date_alone() {
    let stage = Stage::set().await;
    let month = |start, end, used| [("org=a".to_owned(), moment(start), moment(end), used)];
    stage.clock.set(moment("03-15"));
    reserve(&stage.replicas[0], &format!("{WHOLE}*900")).await;
    stage.clock.set(moment("04-12"));
    let on = |day, amount, id| Adjustment { at: Some(moment(day)), ..by(amount, id) };
    // The first adjustment finds the ended month still in its budget's row.
    for (amount, id, used) in [(50, "a", 950), (-150, "b", 800)] {
        assert_eq!(stage.adjust("org=a", on("04-01", amount, id)).await.unwrap().used, used);
        assert_eq!(stage.report(moment("04-01")).await, month("03-10", "04-10", used));
    }
    reserve(&stage.replicas[0], &format!("{WHOLE}*7")).await;
    assert_eq!(stage.report(moment("04-01")).await, month("03-10", "04-10", 800));
    // This one exceeds the limit, and names a future time in the open window.
    stage.adjust("org=a", on("05-09", 2_000_000, "c")).await.unwrap();
    assert_eq!(stage.report(moment("04-12")).await, month("04-10", "05-10", 2_000_007));
    stage.adjust(WHOLE, on("01-20", 5, "d")).await.unwrap();
    assert_eq!(stage.report(moment("01-20")).await, month("01-10", "02-10", 5));
}

#[tokio::test]
async fn an_adjustment_that_is_refused_changes_nothing_and_leaves_its_id_free() {
    let stage = Stage::set().await;
    for day in ["03-15", "04-15"] {
        stage.clock.set(moment(day));
        reserve(&stage.replicas[0], &format!("{WHOLE}*900")).await;
    }
    let everything = || {
        let tables =
            ["usage", "charges", "records"].map(|table| format!(r#"TABLE "a ""test""".{table};"#));
        tables.map(|sql| stage.server.run(&sql))
    };
    let (before, now) = (everything(), moment("04-15"));
    for (whose, at, amount, error) in [
        ("org=a", now, -901, MoreThanUsed(900)),
        ("org=a", moment("03-15"), -901, MoreThanUsed(900)),
        ("org=a", moment("02-15"), -1, MoreThanUsed(0)),
        ("org=a", now, MAX_USED as i64, TooMuch),
        ("org=a", moment("05-10"), 1, Future),
        (WHOLE, now - 440 * DAY, 1, TooOld),
        ("org=b", now, 1, NoBillingDate),
        ("pace", now, 1, NotInLedger("pace".into())),
        ("trial", now, 1, NotInLedger("trial".into())),
    ] {
        let adjustment = Adjustment { at: Some(at), ..by(amount, "one") };
        assert_eq!(stage.adjust(whose, adjustment).await, Err(error));
    }
    assert_eq!(everything(), before);
    assert_eq!(stage.adjust("org=a", by(-900, "one")).await.unwrap().used, 0);
}

/// Each step does several things at once, so that they share transactions.
#[tokio::test]
async fn the_charges_and_adjustments_of_each_window_add_up_to_what_it_has_used() {
    let seed = std::env::var("LEDGER_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (stage, mut rng, mut now) = (Stage::set().await, Rng::with_seed(seed), moment("01-01"));
    stage.server.set("fsync", "off");
    let mut open = Vec::<String>::new();
    for step in 0..150 {
        now += if rng.u8(..8) == 0 { rng.u64(..2 * DAY) } else { 1 };
        stage.clock.set(now);
        let actions = (0..4).map(|turn| {
            let chosen =
                (rng.bool() && !open.is_empty()).then(|| open.swap_remove(rng.usize(..open.len())));
            act(&stage, rng.fork(), format!("{step}-{turn}"), chosen, now)
        });
        let opened = join_all(actions.collect::<Vec<_>>()).await;
        open.extend(opened.into_iter().flatten());
    }
    join_all(stage.replicas.iter().map(|limiter| limiter.finish())).await;

    let (charges, mut sums) = (stage.charges().await, BTreeMap::new());
    for charge in &charges {
        *sums.entry((charge.owner.clone(), charge.window_end)).or_insert(0) += charge.cost;
    }
    sums.retain(|_, sum| *sum != 0);
    let windows = Windows::Ended { after: 0, by: Micros::MAX };
    let all = UsageQuery {
        domain: "test".into(),
        name: None,
        windows,
        above: 0.0,
        by: None,
        after: None,
        most: 5_000,
    };
    let rows = stage.ledger().usage(all).await.unwrap();
    let used: BTreeMap<_, _> =
        rows.iter().map(|row| ((row.owner.clone(), row.ends), row.used as i64)).collect();
    assert_eq!((sums, rows.len()), (used.clone(), used.len()), "LEDGER_SEED={seed}");

    let has = |test: &dyn Fn(&ListedCharge) -> bool| charges.iter().any(test);
    for state in [ListedState::Expired, ListedState::Settled, ListedState::Void] {
        assert!(has(&|charge| charge.state == state), "{state:?}");
    }
    for reason in ["reset", "a test", "the budget had been reset"] {
        assert!(
            has(&|charge| charge.reason.as_ref().is_some_and(|given| given.starts_with(reason))),
            "{reason}"
        );
    }
    assert!(has(&|charge| charge.reason.is_none() && charge.cost < 0), "a refund");
    assert!(
        has(&|charge| charge.reason.is_some() && charge.at > charge.window_end),
        "an ended window"
    );
}

/// Takes one random action. Returns the reservation that it opened or left open, if any.
async fn act(
    stage: &Stage,
    mut rng: Rng,
    id: String,
    open: Option<String>,
    now: Micros,
) -> Option<String> {
    let limiter = &stage.replicas[rng.usize(..2)];
    let (rules, whose) = (limiter.shared.rules(), format!("daily={}", rng.u8(..2)));
    let costing = |cost: i64| request(&format!("{whose}*{cost}"));
    if let Some(reservation) = open.as_ref().filter(|_| rng.u8(..3) == 0) {
        limiter.settle_state(reservation.as_bytes(), Some(rng.u64(..600)).into()).await.unwrap();
        return None;
    }
    match rng.u8(..12) {
        _ if open.is_some() => return open,
        0 => drop(limiter.reset(&rules, &costing(1)).await.unwrap()),
        1 => drop(limiter.decide(&rules, &costing(-rng.i64(1..900))).await.unwrap()),
        2 => {
            let refund = Request { request_id: Some(id), ..costing(-rng.i64(1..900)) };
            limiter.decide(&rules, &refund).await.unwrap();
        }
        3 => {
            // The caller disconnects as soon as the call has been sent, or as soon as it is charged.
            let call = costing(rng.i64(1..500));
            let mut deciding = Box::pin(limiter.decide(&rules, &call));
            if let Some(decided) = futures_util::FutureExt::now_or_never(&mut deciding) {
                return decided.unwrap().reservation;
            }
            if rng.bool() {
                limiter.chain.stores.flush().await;
            }
        }
        4..=6 => {
            let at = rng.bool().then(|| now - rng.u64(..4 * DAY));
            let amount = rng.i64(1..900) * [-1, -1, 1][rng.usize(..3)];
            let made = stage.adjust(&whose, Adjustment { at, ..by(amount, &id) }).await;
            assert!(matches!(made, Ok(_) | Err(MoreThanUsed(_))), "{made:?}");
        }
        _ => return limiter.decide(&rules, &costing(rng.i64(1..500))).await.unwrap().reservation,
    }
    None
}
