//! Usage reports.

use std::{collections::HashSet, fs, time::Duration};

use serde_json::Value as Json;

use crate::support::{
    load::{Load, Record},
    penstock::Penstock,
    postgres::Postgres,
    process::{is_strict, now},
};

#[test]
fn a_report_filters_keeps_formulas_as_text_and_says_what_it_cannot_give() {
    let postgres = Postgres::start();
    let rules = "\
- { key: '@org', rate_limit: { name: '=1+1', algorithm: fixed_window, limit: 10, per: 365d, store: ledger } }
- { key: other, rate_limit: { algorithm: fixed_window, limit: 10, per: 365d } }";
    let server = Penstock::start(rules, &["--store", &format!("ledger={}", postgres.url())]);
    for call in ["@org=a;=\"b\"\n*8", "@org=c*7", "other"] {
        server.check(call);
    }
    let csv = server.manage("usage test --above 80% --csv").unwrap();
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(
        lines[0],
        r#""name","owner","start","end","used","limit","reserved","credit_used","credit""#
    );
    assert!(
        lines.len() == 2
            && lines[1].starts_with(r#""'=1+1","'@org=a;=""b""\x0a","#)
            && lines[1].ends_with(",8,10,0,0,0"),
        "{csv}"
    );
    assert_eq!(server.manage("usage test --at 2020-01-01").unwrap(), "nothing was used\n");
    for (arguments, cause) in [
        (
            "test --name other",
            "only for enforced fixed windows in PostgreSQL: other is a fixed_window in the store \"default\"",
        ),
        ("test --name typo", "`name` must be one of"),
        ("tset", "`domain`"),
        ("test --above 0.8", "as in 80%"),
        ("test --at yesterday", "`at` must be"),
    ] {
        let error = server.manage(&format!("usage {arguments}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_long_report_has_each_row_once_in_little_memory_and_holds_no_decision_up() {
    let postgres = Postgres::start();
    let rules =
        "- { key: org, rate_limit: { algorithm: fixed_window, limit: 1000000, per: 365d } }";
    let server = Penstock::start(rules, &["--store", &format!("default={}", postgres.url())]);
    let half = if is_strict() { 500_000 } else { 6_000 };
    postgres.run(&format!(
        "INSERT INTO penstock.budgets SELECT decode(md5('a' || n), 'hex'), '', 9e18, 0, 1e15, n, 9, 1, 'test', 'org', 'a' || n
            FROM generate_series(1, {half}) AS n;
        INSERT INTO penstock.ended_windows SELECT decode(md5('b' || n), 'hex'), 0, 4e15, n, 9, 'test', 'org', 'b' || n
            FROM generate_series(1, {half}) AS n"
    ));
    if is_strict() {
        postgres.run("CHECKPOINT");
    }
    let deadline = is_strict().then_some(Duration::from_millis(250));
    let load = Load::start_within(16, server.address("grpc"), deadline, |_| "org=busy".into());
    let started = now();
    let report = server.manage("usage test --at 2000-01-01 --json").unwrap();
    let (took, records) = (started.elapsed(), load.finish());
    let owners: HashSet<_> = report
        .lines()
        .map(|line| serde_json::from_str::<Json>(line).unwrap()["owner"].to_string())
        .collect();
    assert_eq!([owners.len(), report.lines().count()], [2 * half; 2]);
    assert!(records.iter().all(Record::is_exact));

    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    let in_time = server.metric(r#"penstock_call_duration_seconds_bucket{le="0.015"}"#);
    eprintln!(
        "{} rows in {took:.1?}; peak {peak} KiB; {in_time} of {} calls within 15 ms",
        2 * half,
        records.len()
    );
    assert!(peak.parse::<u64>().unwrap() < 100_000_000 / 1024);
}
