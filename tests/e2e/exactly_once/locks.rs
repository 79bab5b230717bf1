//! A row that somebody's open SQL transaction has locked.

use std::{io::Write, process::Stdio, thread};

use crate::support::{
    penstock::Penstock,
    postgres::{self, Postgres},
    process::eventually,
};

const RULES: &str =
    "- { key: org, rate_limit: { algorithm: fixed_window, limit: 1000, per: 365d, hold: 1h } }";

#[test]
fn a_locked_row_delays_only_the_calls_on_its_own_budget() {
    let postgres = Postgres::start();
    let server = Penstock::start(RULES, &["--store", &format!("default={}", postgres.url())]);
    let reservation = server.reserve("org=stuck*10");

    let mut psql = postgres::program("psql");
    let mut session = psql.args(["-Xq", &postgres.url()]).stdin(Stdio::piped()).spawn().unwrap();
    let mut input = session.stdin.take().unwrap();
    writeln!(input, "BEGIN; UPDATE penstock.budgets SET used = used WHERE owner = 'org=stuck';")
        .unwrap();
    let holding = "SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'psql' AND state = 'idle in transaction' AND backend_xid IS NOT NULL";
    eventually("the row is locked", || (postgres.run(holding) == "1").then_some(()));

    thread::scope(|scope| {
        let checking = scope.spawn(|| server.check("org=stuck*5"));
        let settling = scope.spawn(|| server.settle(&reservation, Some(3)));
        for number in 0..100 {
            let answer = server.check(&format!("org={}", number % 10));
            assert!(
                answer.allowed && !answer.degraded && server.settle(&answer.reservation, Some(2))
            );
        }
        assert!(!checking.is_finished() && !settling.is_finished());
        writeln!(input, "COMMIT;").unwrap();
        let answer = checking.join().unwrap();
        assert!(answer.allowed && !answer.degraded && settling.join().unwrap());
    });
    drop(input);
    session.wait().unwrap();
    assert_eq!([server.left("org=stuck"), server.left("org=0")], [992, 980]);
    assert_eq!(server.metric("penstock_store_failures_total"), 0.0);
}

#[test]
fn a_limit_in_postgres_is_closed_unless_someone_has_said_otherwise() {
    let mut postgres = Postgres::start();
    let rules = format!(
        "{RULES}\n{}",
        RULES.replace("org", "open").replace("hold", "on_store_failure: open, hold")
    );
    let store = format!("default={}", postgres.url());
    let usual = Penstock::start(&rules, &["--store", &store]);
    let told = Penstock::start(&rules, &["--store", &store, "--on-store-failure", "open"]);
    postgres.kill();
    for server in [&usual, &told] {
        server.await_metric("penstock_store_up", 0.0);
    }
    let admitted = [usual.admitted("org", 1), usual.admitted("open", 1), told.admitted("org", 1)];
    assert_eq!(admitted, [0, 1, 1]);
}
