//! Both releases on one PostgreSQL, whose tables release 0.2.0 has made.

use serde_json::Value as Json;

use super::{Pair, start_earlier};
use crate::support::{
    client::admitted_across, penstock::Penstock, postgres::Postgres, process::eventually,
    redis::Redis,
};

/// The algorithms that PostgreSQL keeps.
const KEYS: [&str; 4] = ["fixed_window", "calendar", "sliding_counter", "token_bucket"];

/// Runs a test with PostgreSQL as the default store, and then as a further one beside Redis. The test
/// gets the database, what puts a limit there, and the replicas' flags.
fn in_each_role(test: impl Fn(&Postgres, &str, &[&str])) {
    let postgres = Postgres::start();
    test(&postgres, "", &[&format!("--store=default={}", postgres.url())]);
    let (postgres, redis) = (Postgres::start(), Redis::start());
    let flags = ["--redis", &redis.url(), &format!("--store=ledger={}", postgres.url())];
    test(&postgres, "store: ledger", &flags);
}

fn rules(limit: u64, store: &str) -> String {
    let is_kept = |rule: &&str| KEYS.iter().any(|key| rule.contains(&format!("key: {key},")));
    super::meter_rules(limit, store).lines().filter(is_kept).collect::<Vec<_>>().join("\n")
}

#[test]
#[ignore = "needs release 0.2.0"]
fn an_earlier_replica_decides_and_restarts_after_the_new_tables_are_added() {
    in_each_role(|postgres, store, flags| {
        let rules = &rules(10, store);
        let has_new_tables = || postgres.try_run("SELECT FROM penstock.charge_rows").is_ok();
        let mut earlier = start_earlier(rules, flags);
        for key in KEYS {
            assert_eq!(earlier.admitted(&format!("{key}=running {key}=restarted"), 4), 4);
        }
        assert!(!has_new_tables());
        let current = Penstock::start(rules, flags);
        assert!(has_new_tables());

        let assert_shares_the_rest = |earlier: &Penstock, owner: &str| {
            let pair = Pair { first: earlier, second: &current, url: &postgres.url(), owner };
            KEYS.iter().for_each(|key| pair.assert_admits_in_turn(&format!("{key}={owner}"), 6));
            assert_eq!(earlier.get("/readyz").status, 200);
            assert_eq!(earlier.metric("penstock_store_failures_total"), 0.0);
        };
        assert_shares_the_rest(&earlier, "running");
        earlier.stop();
        assert_shares_the_rest(&start_earlier(rules, flags), "restarted");
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn parallel_calls_to_both_admit_exactly_the_limit() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    in_each_role(|_, store, flags| {
        let rules = &rules(10, store);
        // In this order, so that 0.2.0 also starts on tables that it has not made.
        let (current, earlier) = (Penstock::start(rules, flags), start_earlier(rules, flags));
        runtime.block_on(async {
            let replicas = [earlier.grpc().await, current.grpc().await];
            for key in KEYS {
                assert_eq!(admitted_across(&replicas, key, 50).await, 10, "{key}");
            }
        });
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn ended_windows_carry_over_and_a_late_settle_corrects_its_own() {
    in_each_role(|postgres, store, flags| {
        let limit =
            format!("name: n, algorithm: fixed_window, limit: 100, per: 1s, hold: 1h, {store}");
        let rules = &format!("- {{ key: org, rate_limit: {{ {limit} }} }}");
        let mut earlier = start_earlier(rules, flags);
        let reservation = earlier.reserve("org=a*30");
        eventually("its window ends", || (earlier.left("org=a") == 100).then_some(()));
        // This moves the first window among the ended ones.
        assert!(earlier.settle(&earlier.reserve("org=a*7"), None));
        assert_eq!(postgres.run("SELECT used FROM penstock.ended_windows"), "30");
        earlier.stop();

        let current = Penstock::start(rules, flags);
        let starts = postgres.run(
            r#"SELECT to_char(window_start AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
            FROM penstock.usage ORDER BY 1"#,
        );
        let used_at = |start: &str| {
            let report = current.manage(&format!("usage test --json --at {start}")).unwrap();
            serde_json::from_str::<Json>(&report).unwrap()["used"].as_u64().unwrap()
        };
        let used = || starts.lines().map(used_at).collect::<Vec<_>>();
        assert_eq!(used(), [30, 7]);
        assert!(current.settle(&reservation, Some(12)) && !current.settle(&reservation, Some(1)));
        assert_eq!(used(), [12, 7]);
    });
}
