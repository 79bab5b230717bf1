//! Tests of windows, reservations and overrides in PostgreSQL, on a manual clock.

use std::sync::Arc;

use fastrand::Rng;
use futures_util::FutureExt;
use jiff::Timestamp;

use super::outcome;
use crate::{
    features::{
        overrides::{Allowance, Edit, Edited},
        pricing::tests::{reserve, used},
        reservations::SettleState::{AlreadySettled, Settled, Unknown},
    },
    limiter::{
        Limiter,
        testing::{SETTINGS, replica, request, total},
    },
    policy::DEFAULT_STORE,
    store::{
        Backend, Cause, Failure, Ledger, StoreId, UsageQuery, UsageRow, Windows,
        testing::{Postgres, postgres_backend},
    },
    telemetry::Metrics,
    time::{Clock, DAY, HOUR, MINUTE, Micros},
};

const RULES: &str = "\
- key: org
  descriptors:
  - key: since
    rate_limit: { name: spend, algorithm: fixed_window, limit: 1000000, calendar: month, anchor: { key: since }, hold: 1d }
- { key: priced, redact: true, rate_limit: { algorithm: fixed_window, limit: 9, per: 1d, hold: 1h, cost: { a: 1 } } }
- { key: daily, rate_limit: { algorithm: fixed_window, limit: 3000, per: 1d, hold: 1h } }
- { key: pace, rate_limit: { algorithm: token_bucket, limit: 10, per: 1h } }
- { key: trial, shadow_mode: true, rate_limit: { algorithm: fixed_window, limit: 9, per: 1d } }";

pub struct Stage {
    pub clock: Clock,
    pub replicas: [Arc<Limiter>; 2],
    pub server: Postgres,
}

pub fn moment(day: &str) -> Micros {
    format!("2072-{day}T00:00Z").parse::<Timestamp>().unwrap().as_microsecond() as Micros
}

impl Stage {
    pub async fn set() -> Self {
        Self::with(RULES).await
    }

    pub async fn with(rules: &str) -> Self {
        let (clock, server) = (Clock::manual(), Postgres::start());
        let start = || {
            replica(rules, SETTINGS, &clock, &[DEFAULT_STORE], |_, _, metrics| {
                postgres_backend(&server, &clock, metrics) as Arc<dyn Backend>
            })
        };
        let replicas = tokio::join!(start(), start()).into();
        Self { clock, replicas, server }
    }

    pub fn ledger(&self) -> &dyn Ledger {
        self.replicas[0].shared.catalog.stores[0].backend.ledger().unwrap()
    }

    pub async fn usage(&self, at: Micros) -> Result<Vec<UsageRow>, Failure> {
        let query = UsageQuery {
            domain: "test".into(),
            name: None,
            windows: Windows::OpenAt(at),
            above: 0.0,
            by: None,
            after: None,
            most: 100,
        };
        self.ledger().usage(query).await
    }

    /// Returns the owner, start, end and usage of each window that is open at `at`.
    pub async fn report(&self, at: Micros) -> Vec<(String, Micros, Micros, u64)> {
        let rows = self.usage(at).await.unwrap();
        rows.into_iter().map(|row| (row.owner, row.starts, row.ends, row.used)).collect()
    }

    pub async fn remove_expired(&self) {
        let store = postgres_backend(
            &self.server,
            &self.clock,
            Metrics::new().unwrap().of_store("test", false),
        );
        store.clone().start().await;
        store.remove_expired().await;
    }

    fn count(&self, table: &str) -> String {
        self.server.run(&format!(r#"SELECT count(*) FROM "a ""test""".{table}"#))
    }
}

#[tokio::test]
async fn a_month_that_has_ended_holds_the_sum_of_its_settled_costs() {
    let (stage, rng) = (Stage::set().await, &mut Rng::with_seed(1));
    let (start, end, mut settled) = (moment("01-31"), moment("02-29"), 0);
    let call = |estimate: u64| format!("org=a,since=2026-01-31*{estimate}");
    for step in 0..28 {
        stage.clock.set(start + step * DAY);
        let (id, cost) =
            (reserve(&stage.replicas[0], &call(rng.u64(1..900))).await, rng.u64(..2_000));
        assert_eq!(
            stage.replicas[1].settle_state(id.as_bytes(), Some(cost).into()).await,
            Ok(Settled)
        );
        settled += cost;
    }
    stage.clock.set(end - MINUTE);
    let mut late = Vec::new();
    for _ in 0..3 {
        late.push(reserve(&stage.replicas[0], &call(500)).await);
    }
    stage.clock.set(end + MINUTE);
    let month = |used| [("org=a".to_owned(), start, end, used)];
    assert_eq!(stage.report(start).await, month(settled + 1_500));
    // The first settle finds the month still in its budget's row, and the second finds it moved out.
    for (id, cost) in late.iter().zip([30, 7, 600]) {
        assert_eq!(
            stage.replicas[1].settle_state(id.as_bytes(), Some(cost).into()).await,
            Ok(Settled)
        );
    }
    assert_eq!(stage.report(end - 1).await, month(settled + 30 + 7 + 600));
    assert_eq!(stage.report(end).await, []);

    stage.replicas[0].reset(&stage.replicas[0].shared.rules(), &request(&call(1))).await.unwrap();
    assert_eq!(used(&stage.replicas[1], "org=a,since=2026-01-31").await, [0]);
    for (days, kept) in [(400, 1), (401, 0)] {
        stage.clock.set(end + days * DAY);
        stage.remove_expired().await;
        assert_eq!(stage.report(start).await.len(), kept);
    }
}

#[tokio::test]
async fn consecutive_ranges_hold_each_window_once_though_windows_move_between_pages() {
    let stage = Stage::set().await;
    let call = async |org: usize| {
        let since = ["01", "15"][org % 2];
        outcome(&stage.replicas[0], &request(&format!("org={org},since=2026-01-{since}"))).await;
    };
    for day in ["01-20", "02-20"] {
        stage.clock.set(moment(day));
        futures_util::future::join_all((0..8).map(call)).await;
    }
    stage.clock.set(moment("04-02"));
    let (mut listed, mut to_move) = (Vec::new(), 0..8);
    for [from, to] in [["01-01", "02-01"], ["02-01", "03-01"], ["03-01", "04-01"]] {
        let windows = Windows::Ended { after: moment(from), by: moment(to) };
        let mut query = UsageQuery {
            domain: "test".into(),
            name: None,
            windows,
            above: 0.0,
            by: None,
            after: None,
            most: 1,
        };
        while let Some(row) = stage.ledger().usage(query.clone()).await.unwrap().pop() {
            assert!(moment(from) < row.ends && row.ends <= moment(to));
            query.after = Some((row.ends, row.key));
            listed.push((row.owner, row.ends));
            if let Some(org) = (row.ends >= moment("03-01")).then(|| to_move.next()).flatten() {
                call(org).await;
            }
        }
    }
    let ends = |org: usize| [["02-01", "03-01"], ["02-15", "03-15"]][org % 2];
    let expected = (0..8).flat_map(|org| ends(org).map(|end| (format!("org={org}"), moment(end))));
    listed.sort();
    assert_eq!(listed, expected.collect::<Vec<_>>());
    assert_eq!(stage.count("ended_windows"), "16");
}

#[tokio::test]
async fn an_estimate_is_reserved_until_it_is_settled_or_its_window_is_reset() {
    let (stage, start) = (Stage::set().await, moment("03-15"));
    let limiter = &stage.replicas[0];
    let call = |cost: u64| format!("org=a,since=2026-01-10*{cost}");
    let figures = async || {
        let rows = stage.usage(start).await.unwrap();
        rows.iter().map(|row| [row.used, row.reserved]).collect::<Vec<_>>()
    };
    stage.clock.set(start);
    let (first, second) = (reserve(limiter, &call(100)).await, reserve(limiter, &call(20)).await);
    assert_eq!(figures().await, [[120, 120]]);
    limiter.settle_state(first.as_bytes(), Some(70).into()).await.unwrap();
    stage.clock.set(start + 2 * DAY);
    assert_eq!(figures().await, [[90, 20]]);

    limiter.reset(&limiter.shared.rules(), &request(&call(1))).await.unwrap();
    stage.clock.set(start + 3 * DAY);
    let (third, _) = (reserve(limiter, &call(50)).await, reserve(limiter, &call(3)).await);
    limiter.settle_state(third.as_bytes(), None.into()).await.unwrap();
    assert_eq!(figures().await, [[53, 3]]);
    limiter.settle_state(second.as_bytes(), Some(0).into()).await.unwrap();
    stage.clock.set(moment("04-15"));
    reserve(limiter, &call(9)).await;
    assert_eq!(figures().await, [[53, 3]]);
}

#[tokio::test]
async fn after_a_change_of_anchor_the_report_has_neither_gap_nor_overlap() {
    let stage = Stage::set().await;
    for (day, since) in [("03-15", "10"), ("04-12", "20"), ("04-25", "20")] {
        stage.clock.set(moment(day));
        outcome(&stage.replicas[0], &request(&format!("org=a,since=2026-01-{since}"))).await;
    }
    for [start, end] in [["03-10", "04-10"], ["04-10", "04-20"], ["04-20", "05-20"]] {
        assert_eq!(
            stage.report(moment(start)).await,
            [("org=a".to_owned(), moment(start), moment(end), 1)]
        );
    }
}

#[tokio::test]
async fn only_enforced_windows_are_reported_and_a_settle_alone_can_name_its_owner() {
    let (stage, start) = (Stage::set().await, Clock::MANUAL_START);
    let id = reserve(&stage.replicas[0], "priced=hunter2 pace trial").await;
    outcome(&stage.replicas[1], &request(&format!("penstock.settle={id} penstock.amount=a*15")))
        .await;
    let digest = crate::telemetry::shown(b"hunter2", true);
    assert_eq!(stage.report(start).await, [(format!("priced={digest}"), start, start + DAY, 15)]);
    stage.clock.set(start + 2 * DAY);
    stage.remove_expired().await;
    // The second budget is the probe's, which the store started by `remove_expired` has just charged.
    assert_eq!([stage.count("budgets"), stage.count("usage")], ["2", "1"]);
}

#[tokio::test]
async fn only_so_many_reports_wait_and_one_that_is_given_up_leaves_the_queue() {
    let (stage, mut waiting) = (Stage::set().await, Vec::new());
    // Expiry and index building may each hold a place in the queue too.
    while waiting.len() < 62 {
        let mut report = Box::pin(stage.usage(0));
        match (&mut report).now_or_never() {
            None => waiting.push(report),
            Some(answer) => assert!(answer.is_ok()),
        }
    }
    let mut more = [(); 3].map(|()| Box::pin(stage.usage(0)));
    let [.., last] = more.each_mut().map(FutureExt::now_or_never);
    assert_eq!(last.and_then(Result::err), Some(Cause::Overloaded.not_run()));
    drop((waiting, more));
    assert_eq!(stage.report(0).await, []);
}

#[tokio::test]
async fn reservations_are_renewed_settled_once_and_kept_as_long_as_their_charges() {
    let (stage, start) = (Stage::set().await, Clock::MANUAL_START);
    let [first, second] = &stage.replicas;
    let (renewed, ended) = (reserve(first, "priced").await, reserve(first, "priced").await);
    stage.clock.set(start + 50 * MINUTE);
    assert_eq!(second.renew(renewed.as_bytes()).await, Ok(true));
    stage.clock.set(start + HOUR + 49 * MINUTE);
    assert_eq!(second.renew(ended.as_bytes()).await, Ok(false));
    let settle = |limiter: &Arc<Limiter>| limiter.settle_state(renewed.as_bytes(), None.into());
    let settled = futures_util::future::join_all([first, second, first].map(settle)).await;
    let count = |state| settled.iter().filter(|result| **result == Ok(state)).count();
    assert_eq!([count(Settled), count(AlreadySettled)], [1, 2]);

    for (days, state, kept) in [(44, AlreadySettled, "2"), (46, Unknown, "0")] {
        stage.clock.set(start + days * DAY);
        stage.remove_expired().await;
        assert_eq!([stage.count("records"), stage.count("charge_rows")], [kept, kept]);
        assert_eq!(settle(first).await, Ok(state));
    }
}

#[tokio::test]
async fn replicas_follow_each_others_overrides_and_put_back_those_that_are_lost() {
    let stage = Stage::set().await;
    let [first, second] =
        stage.replicas.each_ref().map(|replica| replica.overrides.of(StoreId::DEFAULT));
    let limit =
        |replica: usize, key| stage.replicas[replica].overrides.get(StoreId::DEFAULT, key)?.limit;
    let allowance = |limit| Allowance { limit, expires: Micros::MAX };
    assert_eq!(second.catch_up().await, Ok(1));
    for (key, edit, edited) in [
        (1, Edit::Set(allowance(5), b"one"), Edited::WasAbsent),
        (1, Edit::Set(allowance(6), b"one"), Edited::WasThere),
        (1, Edit::Expire(allowance(5)), Edited::WasAbsent),
        (u128::MAX, Edit::Set(allowance(7), b"two"), Edited::WasAbsent),
        (u128::MAX, Edit::Remove, Edited::WasThere),
        (u128::MAX, Edit::Remove, Edited::WasAbsent),
    ] {
        assert_eq!(first.edit(key, edit).await, Ok(edited));
        assert_eq!(second.catch_up().await, Ok(0));
        assert_eq!(limit(1, key), limit(0, key));
    }
    assert_eq!([limit(1, 1), limit(1, u128::MAX)], [Some(6), None]);

    stage.server.run(r#"SET search_path = "a ""test"""; TRUNCATE overrides; UPDATE override_log SET epoch = 1, version = 0"#);
    second.catch_up().await.unwrap();
    let page = first.page(0).await.unwrap().overrides;
    assert_eq!(
        (page.len(), page[0].allowance, &page[0].description[..]),
        (1, allowance(6), &b"one"[..])
    );
    assert_eq!(total(&stage.replicas[1], "penstock_store_losses_total"), 1);
}

/// Every release must be able to read what earlier ones stored.
#[tokio::test]
async fn a_row_keeps_its_form() {
    let stage = Stage::set().await;
    stage.clock.set(moment("03-15"));
    outcome(&stage.replicas[0], &request("org=a\\\u{0}é,since=2026-01-10*7 pace*3")).await;
    let columns = "key, state, expires, starts, ends, used, allowance, label, domain, name, owner";
    let rows = stage.server.run(&format!(
        r#"SELECT {columns} FROM "a ""test""".budgets WHERE used > 2 ORDER BY used"#
    ));
    assert_eq!(rows, include_str!("../../../tests/postgres-1.txt").trim());
}
