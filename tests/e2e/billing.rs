//! The examples of docs/billing.md and docs/metering.md, and usage reports.

use std::{collections::HashSet, fs, process::Command, time::Duration};

use serde_json::Value as Json;
use tempfile::TempDir;

use crate::support::{
    load::{Load, Record},
    penstock::{Penstock, command},
    postgres::Postgres,
    process::{is_strict, now, output_of},
    project,
    redis::Redis,
    webhook::Receiver,
};

fn serve_examples(redis: &Redis, postgres: &Postgres) -> Penstock {
    let ledger = format!("ledger={}", postgres.url());
    Penstock::serve(&project("config/billing"), &["--redis", &redis.url(), "--store", &ledger])
}

/// Runs some of a page's shell blocks, and gives what they print.
fn run_examples(server: &Penstock, page: &str, is_runnable: fn(&str) -> bool) -> String {
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let script: String = blocks.filter(|block| is_runnable(block)).collect();
    let script = script.replace("localhost:8080", server.address("http"));
    let (files, mut shell) = (TempDir::new().unwrap(), Command::new("bash"));
    std::os::unix::fs::symlink(project("config"), files.path().join("config")).unwrap();
    fs::copy(project("config/llm/plans.yaml"), files.path().join("plans.yaml")).unwrap();
    shell.current_dir(&files).env("no_proxy", "*").env("BINARY", command().get_program());
    shell.envs(
        [("PENSTOCK_ADMIN_ADDR", "admin"), ("PENSTOCK_GRPC_ADDR", "grpc")]
            .map(|(name, own)| (name, server.address(own))),
    );
    let output =
        output_of(shell.args(["-ec", &format!("penstock() {{ \"$BINARY\" \"$@\"; }}\n{script}")]));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The walk-through, and the rest.
fn billing_guide() -> [String; 2] {
    let page = fs::read_to_string(project("docs/billing.md")).unwrap();
    <[_; 2]>::from(page.split_once("## Quotas in requests").unwrap()).map(String::from)
}

#[test]
fn the_month_of_billing_prints_what_the_guide_shows() {
    let (postgres, receiver, [guide, _]) = (Postgres::start(), Receiver::new(), billing_guide());
    receiver.listen();
    let ([url, secret], ledger) = (receiver.flags(), format!("--store=ledger={}", postgres.url()));
    let server = Penstock::serve(&project("config/llm/plans.yaml"), &[&url, &secret, &ledger]);
    let times = regex::Regex::new(r"20[2-8]\d-[\d-]+T[\d:.]+Z|\s+").unwrap();
    let plain = |text: &str| times.replace_all(text, "").into_owned();
    let printed = run_examples(&server, &guide, |block| !block.contains(" serve "));
    let outputs = guide.split("```").skip(1).step_by(2).filter(|block| block.starts_with('\n'));
    assert_eq!(plain(&printed), plain(&outputs.collect::<String>()), "{printed}");
    receiver.await_delivery(|one| one.event()["data"]["used"] == 40_584_000);
}

#[test]
fn the_commands_of_both_pages_work() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let server = serve_examples(&redis, &postgres);
    let printed = run_examples(&server, &billing_guide()[1], |block| !block.contains(" serve "));
    for expected in [
        r"(?m)^monthly +org=acme +\S+ +\S+ +900 +1000 +0 +0 +0$",
        r"\(id order-1042\): the limit is 11000",
        r"\(id ticket-77\): .* has used 400",
    ] {
        assert!(regex::Regex::new(expected).unwrap().is_match(&printed), "{expected} in {printed}");
    }
    let printed =
        run_examples(&server, &fs::read_to_string(project("docs/metering.md")).unwrap(), |block| {
            block.contains("curl")
        });
    assert!(
        printed.contains(r#"{"settled":true,"state":"settled"}"#) && printed.contains(" 7500 "),
        "{printed}"
    );
}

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
