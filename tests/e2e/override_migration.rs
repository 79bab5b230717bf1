//! Overrides and grants that 0.2.0 kept in the default store, for budgets in another.

use crate::support::{
    penstock::{Penstock, earlier_command},
    postgres::Postgres,
    process::eventually,
    proxy::Proxy,
    redis::Redis,
};

const RULES: &str = "\
- { key: org, rate_limit: { name: quota, algorithm: fixed_window, limit: 10, per: 365d, store: ledger, on_store_failure: closed } }
- { key: token, redact: true, rate_limit: { algorithm: fixed_window, limit: 20, per: 365d, store: ledger, on_store_failure: closed } }
- key: team
  descriptors:
  - key: since
    rate_limits:
    - { name: monthly, algorithm: fixed_window, limit: 30, calendar: month, anchor: { key: since }, store: ledger, on_store_failure: closed }
    - { name: pace, algorithm: sliding_log, limit: 40, per: 1d }";

/// A key, and then each field and value of the hash that 0.2.0 wrote there under [`RULES`], in hex.
/// Only the grant's end has been changed, to a later one.
const STORED: &str = include_str!("../overrides-0.2.0.txt");

/// The descriptors of [`STORED`], and then one with another billing date.
const CALLERS: &str = "org=banned*0 org=big*0 org=paid*0 token=hunter2*0 team=a,since=2026-02-20*0";
const AS_STORED: [u64; 6] = [0, 500, 100, 7, 300, 400];
/// All but the one for `pace`.
const FOR_THE_LEDGER: &str = "5";

fn store_as_0_2_0_did(redis: &Redis) {
    let bytes = |hex: &str| -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    let (key, fields) = STORED.split_once('\n').unwrap();
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let words: Vec<_> = fields.split_whitespace().map(bytes).collect();
    redis::cmd("HSET").arg(key).arg(words).exec(&mut connection).unwrap();
}

fn start(redis: &str, postgres: &str) -> Penstock {
    Penstock::start(RULES, &["--redis", redis, "--store", &format!("ledger={postgres}")])
}

#[track_caller]
fn await_limits(replica: &Penstock, callers: &str, limits: &[u64]) {
    eventually(&format!("{callers} have {limits:?} left"), || {
        let answer = replica.check(callers);
        (!answer.degraded && answer.remaining == limits).then_some(())
    });
}

#[track_caller]
fn await_in_ledger(postgres: &Postgres, count: &str) {
    let sql = "SELECT count(*) FROM penstock.overrides \
        WHERE is_set AND expires > extract(epoch FROM now()) * 1e6";
    eventually(&format!("the ledger has {count}"), || {
        (postgres.try_run(sql).ok()? == count).then_some(())
    });
}

#[test]
fn several_replicas_copy_each_once_and_the_copies_outlive_redis() {
    let (mut redis, postgres) = (Redis::start(), Postgres::start());
    store_as_0_2_0_did(&redis);
    let urls = (redis.url(), postgres.url());
    let replicas = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| start(&urls.0, &urls.1))).map(|own| own.join().unwrap())
    });
    for replica in &replicas {
        await_limits(replica, CALLERS, &AS_STORED);
        let listed = replica.listed_overrides().unwrap();
        assert_eq!(listed[1..], ["a:300", "a:400", "banned:0", "big:500"]);
    }
    await_in_ledger(&postgres, FOR_THE_LEDGER);
    let again = replicas[0].manage("grant test org=paid --amount 90 --id order-1").unwrap();
    assert!(again.starts_with("already granted 90"), "{again}");
    assert_eq!(postgres.run("SELECT version FROM penstock.override_log"), FOR_THE_LEDGER);

    drop(replicas);
    redis.restart();
    let replica = start(&urls.0, &urls.1);
    assert_eq!(replica.check(CALLERS).remaining, [0, 500, 100, 7, 300, 40]);
}

#[test]
fn they_are_copied_whichever_store_was_away_at_the_start() {
    for is_redis_away in [true, false] {
        let (redis, postgres) = (Redis::start(), Postgres::start());
        store_as_0_2_0_did(&redis);
        let (to_redis, to_postgres) = (Proxy::start(redis.port), Proxy::start(postgres.port));
        let (away, port) =
            if is_redis_away { (&to_redis, redis.port) } else { (&to_postgres, postgres.port) };
        away.point_at(None);
        let ledger = to_postgres.url().replace("redis://", "postgres://postgres@") + "/postgres";
        let replica = start(&to_redis.url(), &ledger);
        away.point_at(Some(port));
        await_limits(&replica, CALLERS, &AS_STORED);
        await_in_ledger(&postgres, FOR_THE_LEDGER);
    }
}

#[test]
fn what_was_replaced_or_removed_does_not_come_back_with_an_old_redis() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    store_as_0_2_0_did(&redis);
    let replica = start(&redis.url(), &postgres.url());
    for change in [
        "override remove test org=banned",
        "override set test org=big --limit 600",
        "grant test org=paid --id order-1 --take-back",
        "override remove test token=hunter2",
        "override remove test team=a,since=2026-01-10 --name monthly",
    ] {
        replica.manage(change).unwrap();
    }
    let changed = [10, 600, 10, 20, 30, 400];
    await_limits(&replica, CALLERS, &changed);
    drop(replica);

    redis.run::<()>("FLUSHALL");
    store_as_0_2_0_did(&redis);
    let replica = start(&redis.url(), &postgres.url());
    await_limits(&replica, CALLERS, &changed);
    assert_eq!(replica.left("team=a,since=2026-01-10"), 30);
    assert_eq!(replica.listed_overrides().unwrap(), ["a:400", "big:600"]);
}

#[test]
#[ignore = "needs release 0.2.0"]
fn an_earlier_replica_keeps_its_overrides_and_its_changes_reach_a_later_one() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let ledger = format!("ledger={}", postgres.url());
    let earlier = Penstock::start_with(
        earlier_command(),
        RULES,
        &["--redis", &redis.url(), "--store", &ledger],
    );
    let callers = "org=a*0 org=b*0 org=c*0 team=a,since=2026-01-10*0";
    for (descriptor, limit) in [("org=a", 1), ("org=b", 2), ("team=a,since=2026-01-10", 3)] {
        earlier.set_override(descriptor, limit);
    }
    earlier.manage("grant test org=c --amount 5").unwrap();
    let current = start(&redis.url(), &postgres.url());
    await_in_ledger(&postgres, "4");
    let await_both = |limits: [u64; 5]| {
        [&current, &earlier].map(|replica| await_limits(replica, callers, &limits))
    };
    await_both([1, 2, 15, 3, 40]);

    earlier.set_override("org=a", 100);
    earlier.remove_override("org=b");
    await_both([100, 10, 15, 3, 40]);
    current.remove_override("org=a");
    current.remove_override("team=a,since=2026-01-10");
    await_both([10, 10, 15, 30, 40]);
}
