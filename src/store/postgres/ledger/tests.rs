//! Tests how many database pages the reports and the removal of expired rows read from large tables.

use std::sync::Arc;

use super::{charges, groups::by_index, usage};
use crate::{
    store::{
        Backend, ChargeQuery, ListedState, UsageQuery, Windows,
        postgres::{PostgresStore, expiry, statement::Statement},
        testing::{Postgres, postgres_backend},
    },
    telemetry::Metrics,
    time::{Clock, DAY, HOUR, SECOND},
};

const ROWS: u64 = 60_000;
const PAGE: usize = 10;

struct Fixture {
    store: Arc<PostgresStore>,
    server: Postgres,
}

impl Fixture {
    async fn filled_by(sql: &str) -> Self {
        let server = Postgres::start();
        server.set("autovacuum", "off");
        let metrics = Metrics::new().unwrap().of_store("test", false);
        let store = postgres_backend(&server, &Clock::manual(), metrics);
        store.clone().start().await;
        server.run(&format!(r#"SET search_path = "a ""test"""; {sql}"#));
        Self { store, server }
    }

    /// Asserts that a statement returns this many rows, and reads only a few of its table's pages.
    async fn check(&self, what: &str, mut statement: Statement, rows: usize) {
        statement.sql = format!("EXPLAIN (ANALYZE, BUFFERS) {}", statement.sql).leak();
        let reading = self.store.reports.0.run(vec![by_index(), statement], |lines| {
            Ok(lines.iter().map(|line| line.get(0)).collect::<Vec<String>>().join("\n"))
        });
        let plan = reading.await.unwrap();
        let first = |pattern: &str| -> Vec<usize> {
            let found = regex::Regex::new(pattern).unwrap().captures(&plan).unwrap();
            found.iter().skip(1).flatten().map(|number| number.as_str().parse().unwrap()).collect()
        };
        assert_eq!(first(r"actual \S+ rows=(\d+)"), [rows], "{what}: {plan}");
        let pages: usize = first(r"Buffers: shared(?: hit=(\d+))?(?: read=(\d+))?").iter().sum();
        assert!(pages < 200, "{what} reads {pages} pages: {plan}");
    }
}

#[tokio::test]
async fn a_page_of_charges_costs_the_same_after_any_history() {
    // Each filter's rows come after all the others, which is the worst case for a scan in order of time.
    let fixture = Fixture::filled_by(&format!(
        "INSERT INTO charge_rows SELECT n * 1e6, n, '', 0,
            CASE WHEN late = 1 THEN 'rare' ELSE 'test' END, CASE WHEN late = 2 THEN 'rare' ELSE 'spend' END,
            CASE WHEN late = 3 THEN 'rare' ELSE 'big' END, '[]', repeat('x', 100), '{{}}', 1,
            CASE WHEN late = 4 THEN 'void' WHEN late = 5 OR n % 2 = 0 THEN 'reserved' ELSE 'settled' END,
            n * 1e6 + CASE WHEN late = 5 THEN 6e8 ELSE 1 END, NULL, 1
        FROM generate_series(1, {ROWS}) AS n, LATERAL (SELECT (n - {ROWS} + 100) / 20 + 1 AS late) AS own"
    ))
    .await;
    let (now, rare) = ((ROWS + 1) * SECOND, || Some("rare".to_owned()));
    let all = || ChargeQuery {
        is_newest_first: false,
        domain: "test".into(),
        name: None,
        owner: None,
        state: None,
        times: 0..u64::MAX,
        after: None,
        most: PAGE,
    };
    let middle = ROWS / 2 * SECOND;
    let mut cases = vec![
        ("no filter", all(), PAGE),
        ("domain", ChargeQuery { domain: "rare".into(), ..all() }, PAGE),
        ("no such domain", ChargeQuery { domain: "none".into(), ..all() }, 0),
        ("name", ChargeQuery { name: rare(), ..all() }, PAGE),
        ("owner", ChargeQuery { owner: rare(), ..all() }, PAGE),
        ("owner and name", ChargeQuery { owner: Some("big".into()), name: rare(), ..all() }, PAGE),
        ("newest", ChargeQuery { owner: Some("big".into()), is_newest_first: true, ..all() }, PAGE),
        ("from", ChargeQuery { times: middle..u64::MAX, ..all() }, PAGE),
        ("from and to", ChargeQuery { times: middle..middle + 3 * SECOND, ..all() }, 3),
        ("a later page", ChargeQuery { after: Some((middle, 1)), ..all() }, PAGE),
    ];
    for state in ListedState::ALL {
        let of_state = ChargeQuery { state: Some(state), ..all() };
        cases.push((state.name(), of_state.clone(), PAGE));
        cases.push((state.name(), ChargeQuery { owner: Some("big".into()), ..of_state }, PAGE));
    }
    for _ in ["without statistics", "with them"] {
        for (what, query, rows) in cases.clone() {
            fixture.check(what, charges::page(query, now), rows).await;
        }
        for (before, rows) in [(middle, PAGE), (0, 0)] {
            let step = Statement::new(expiry::OLD_CHARGES).with(before as i64).with(PAGE as i64);
            fixture.check("a step of the expiry", step, rows).await;
        }
        fixture.server.run("ANALYZE");
    }
}

#[tokio::test]
async fn a_page_of_usage_costs_the_same_after_any_history() {
    // Ten owners have many days each, one month has many owners, and none of those is near its limit.
    let fixture = Fixture::filled_by(&format!(
        "INSERT INTO ended_windows SELECT decode(md5('d' || n % 10), 'hex'), n / 10 * {DAY}, (n / 10 + 1) * {DAY},
            9, 10, 'test', 'daily', 'a' FROM generate_series(0, {ROWS} - 1) AS n;
        INSERT INTO budgets SELECT decode(md5('m' || n), 'hex'), '', 9e18, 0, 30 * {DAY}, 1, 10, 1,
            'other', CASE WHEN n <= 3 THEN 'rare' ELSE 'monthly' END, 'a' FROM generate_series(1, {ROWS}) AS n;
        INSERT INTO charge_rows SELECT n, n, decode(md5('d' || n % 10), 'hex'), n / 10 * {DAY}, 'test', 'daily', 'a',
            '[]', NULL, '{{}}', 1, 'reserved', n, NULL, 1 FROM generate_series(1, {ROWS} / 2) AS n"
    ))
    .await;
    let of = |domain: &str, windows| UsageQuery {
        domain: domain.into(),
        name: None,
        windows,
        above: 0.0,
        by: None,
        after: None,
        most: PAGE,
    };
    let (early, ever) = (Windows::OpenAt(HOUR), Windows::Ended { after: 0, by: 9_000 * DAY });
    let one_day = Windows::Ended { after: 3_000 * DAY, by: 3_001 * DAY };
    let cases = [
        ("at, to the end", UsageQuery { most: 2 * PAGE, ..of("test", early) }, PAGE),
        ("at", of("test", Windows::OpenAt(5_000 * DAY)), PAGE),
        ("above", UsageQuery { above: 95.0, ..of("test", early) }, 0),
        ("a range", UsageQuery { most: 2 * PAGE, ..of("test", one_day) }, PAGE),
        ("a long range", of("test", ever), PAGE),
        ("many owners", of("other", ever), PAGE),
        (
            "a later page",
            UsageQuery { after: Some((30 * DAY, [200; 16])), ..of("other", ever) },
            PAGE,
        ),
        ("name", UsageQuery { name: Some("rare".into()), ..of("other", early) }, 3),
        ("no such domain", of("none", ever), 0),
    ];
    for _ in ["without statistics", "with them"] {
        for (what, query, rows) in cases.clone() {
            fixture.check(what, usage::page(query, 0), rows).await;
        }
        fixture.server.run("ANALYZE");
    }
}
