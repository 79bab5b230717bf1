//! Gating a change of policy on a replay.

use super::*;

const LIMIT: &str = "algorithm: sliding_log, per: 1h, limit";

/// `new.yaml` allows each user one call, and the old policy allows a thousand.
fn tightened() -> Bench {
    let bench = Bench::new(&format!("{LIMIT}: 1000"));
    bench.write("new.yaml", policy(&format!("- {{ key: user, rate_limit: {{ {LIMIT}: 1 }} }}")));
    bench
}

#[test]
fn a_caller_is_who_the_policy_says_however_the_log_spells_it() {
    let (bench, keys) = (tightened(), "\nkeys: { user: { type: address } }");
    let trace =
        (1..=4).fold("time,user\n".to_owned(), |text, n| format!("{text}{n},10.0.0.1:{n}\n"));
    let typed =
        |limit| policy(&format!("- {{ key: user, rate_limit: {{ {LIMIT}: {limit} }} }}{keys}"));
    bench.write("new.yaml", typed(1));
    let losers = json!([{ "domain": "test", "descriptor": "user=10.0.0.1", "calls": 3 }]);
    assert_eq!(bench.report("--against new.yaml", &trace)["change"]["losers"], losers);
    bench.write("p.yaml", typed(1000));
    assert_eq!(bench.report("--against new.yaml", &trace)["change"]["losers"], losers);
}

#[test]
fn the_run_fails_only_past_the_share() {
    let rows = (0..10_000).map(|n| format!("{n},{}\n", if n < 30 { 0 } else { n }));
    let trace = "time,user\n".to_owned() + &rows.collect::<String>();
    let run = |flags: &str| tightened().run(&format!("--against new.yaml {flags}"), &trace);
    assert_eq!(run("--max-newly-denied 0.29%").0, 0);
    let (code, report, complaint) = run("--max-newly-denied 0.28%");
    assert!(code == 1 && report.contains("29 newly denied"), "{report}");
    assert!(complaint.contains("newly denies 29 of 10000 calls (0.29%)"), "{complaint}");
    for (flags, expected, cause) in [
        ("--max-newly-denied 0.1", 2, "with its sign"),
        ("--max-newly-denied 101%", 2, "from 0% to 100%"),
        ("--max-newly-denied 0 --descriptor usr=user", 1, "no call matches a rule"),
        ("--max-newly-denied 1% --descriptor user --descriptor usr=user", 1, "has the keys `usr`"),
    ] {
        let (code, _, complaint) = run(flags);
        assert!(code == expected && complaint.contains(cause), "{flags}: {complaint}");
    }
}

#[test]
fn where_picks_rows_in_every_format() {
    let rows = [("a", "/api/1"), ("a", "/api/2"), ("b", "/api/3"), ("a", "/health")];
    let each =
        |line: fn(&str, &str) -> String| rows.map(|(user, path)| line(user, path)).join("\n");
    let csv =
        "Time,Remote_Address,Path\n".to_owned() + &each(|user, path| format!("1,{user},{path}"));
    let lines =
        each(|user, path| json!({ "time": 1, "remote_address": user, "path": path }).to_string());
    let combined = each(|user, path| {
        format!(r#"{user} - - [01/Mar/2026:12:00:00 +0000] "GET {path} HTTP/1.1" 200 1 "-" "-""#)
    });
    for (format, trace) in [("", csv), ("", lines), ("--format combined", combined)] {
        let flags = |more: &str| format!("{format} --descriptor user=remote_address {more}");
        for (filters, calls) in [
            ("--where path=/api/*", 3),
            ("--where path!=/api/*", 1),
            ("--where path=/api/* --where user=a", 2),
        ] {
            let report = tightened().report(&flags(filters), &trace);
            let figures = [&report["calls"], &report["leftOutRows"]];
            assert_eq!(figures, [calls, 4 - calls], "{filters}: {trace}");
        }
        for (filter, cause) in [("pth!=/x", "\"pth\""), ("path=/API/*", "leaves out every row")] {
            let (code, _, complaint) =
                tightened().run(&flags(&format!("--where {filter}")), &trace);
            assert!(code == 1 && complaint.contains(cause), "{filter}: {complaint}");
        }
    }
}

#[test]
fn an_amount_that_only_the_new_policy_prices_counts_and_a_missing_one_is_pointed_out() {
    let bench = Bench::new(&format!("{LIMIT}: 100, cost: {{ tokens: 1 }}"));
    let limit = format!("name: spend, {LIMIT}: 100, cost: {{ tokens: 1, out: 15 }}");
    bench.write("new.yaml", policy(&format!("- {{ key: user, rate_limit: {{ {limit} }} }}")));
    let run = |columns: &str| {
        let trace = format!("time,user,{columns}\n0,a,10,5\n0,a,10,5\n");
        bench.run("--against new.yaml --descriptor user --max-newly-denied 0", trace)
    };
    let (code, _, complaint) = run("tokens,out");
    assert!(code == 1 && complaint.contains("newly denies 1 of 2 calls"), "{complaint}");
    let (code, report, _) = run("tokens,output");
    assert!(code == 0 && report.contains("no call gave \"spend\" an amount of out,"), "{report}");
    let (code, _, complaint) = run("toks,cost");
    assert!(code == 1 && complaint.contains("a column for out or tokens"), "{complaint}");
}

#[test]
fn a_looser_bucket_passes_though_it_admits_other_calls_and_a_tighter_one_fails() {
    let bucket = |limit| format!("algorithm: token_bucket, limit: {limit}, per: 1s, burst: 5");
    let (bench, rows) =
        (Bench::new(&bucket(2)), (0..1_000).map(|n| format!("{}.{},a\n", n / 10, n % 10)));
    let trace = "time,user\n".to_owned() + &rows.collect::<String>();
    for (limit, expected) in [(3, 0), (1, 1)] {
        bench.write(
            "new.yaml",
            policy(&format!("- {{ key: user, rate_limit: {{ {} }} }}", bucket(limit))),
        );
        let (code, report, _) = bench.run("--against new.yaml --max-newly-denied 0", &trace);
        assert!(code == expected && !report.contains(" and 0 newly denied"), "{report}");
    }
}
