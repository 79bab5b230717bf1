//! Overrides and grants live in their budget's store, and operators can name a budget by its owner.

use std::fs;

use serde_json::{Value as Json, json};

use crate::support::{
    client::check_body,
    penstock::{Penstock, command},
    postgres::Postgres,
    process::{eventually, output_of},
    project,
    redis::Redis,
};

const QUOTA: &str = "\
- { key: org, rate_limit: { algorithm: fixed_window, limit: 1000, calendar: month, store: ledger, on_store_failure: closed } }
- { key: user, rate_limit: { algorithm: fixed_window, limit: 5, per: 365d, on_store_failure: closed } }";

fn start(rules: &str, redis: &Redis, postgres: &Postgres) -> Penstock {
    let ledger = format!("ledger={}", postgres.url());
    Penstock::start(rules, &["--redis", &redis.url(), "--store", &ledger])
}

fn serve_billing(redis: &Redis, postgres: &Postgres) -> Penstock {
    let ledger = format!("ledger={}", postgres.url());
    Penstock::serve(&project("config/billing"), &["--redis", &redis.url(), "--store", &ledger])
}

/// The first limit's status after a check.
fn first_limit(server: &Penstock, domain: &str, descriptor: &str) -> Json {
    server.post("/v1/check", check_body(domain, descriptor)).json()["limits"][0].take()
}

#[track_caller]
fn assert_says(answer: Result<String, String>, words: &str) {
    assert!(answer.as_ref().is_ok_and(|text| text.contains(words)), "{words} in {answer:?}");
}

#[track_caller]
fn assert_refused(answer: Result<String, String>, words: &str) {
    assert!(answer.as_ref().is_err_and(|text| text.contains(words)), "{words} in {answer:?}");
}

#[test]
fn a_grant_on_a_postgresql_budget_outlives_redis_and_the_replicas() {
    let (mut redis, postgres) = (Redis::start(), Postgres::start());
    let server = start(QUOTA, &redis, &postgres);
    assert_says(server.manage("grant test org=acme --amount 10000"), "the limit is 11000");
    drop(server);
    redis.restart();
    assert_eq!(start(QUOTA, &redis, &postgres).left("org=acme"), 11_000);
}

#[test]
fn a_replica_that_starts_without_redis_obeys_and_changes_postgresql_s_overrides() {
    let (mut redis, postgres) = (Redis::start(), Postgres::start());
    start(QUOTA, &redis, &postgres).set_override("org=acme", 0);
    redis.process.kill();
    let server = start(QUOTA, &redis, &postgres);
    assert_eq!(server.admitted("org=acme", 100), 0);
    assert_eq!([server.left("org=acme"), server.left("org=other")], [0, 1000]);
    server.remove_override("org=acme");
    assert_eq!(server.left("org=acme"), 1000);
}

#[test]
fn a_store_whose_overrides_are_unread_gives_no_verdict_and_holds_up_no_other() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    start(QUOTA, &redis, &postgres).set_override("org=acme", 7);
    postgres.run("ALTER TABLE penstock.overrides RENAME TO hidden");
    let server = start(QUOTA, &redis, &postgres);
    assert_eq!(server.logged("overrides cannot be read")[0]["store"], "ledger");
    let answer = server.check("org=acme");
    assert!(answer.degraded && !answer.allowed, "{answer:?}");
    assert_says(server.manage("explain test org=acme"), "state unknown");
    assert_eq!(server.left("user=ada"), 5);

    postgres.run("ALTER TABLE penstock.hidden RENAME TO overrides");
    assert_eq!(server.left("org=acme"), 7);
}

#[test]
fn a_team_s_override_stops_it_whichever_key_it_calls_with() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let server = serve_billing(&redis, &postgres);
    let admits = |team: &str, key: u32| {
        let mut call =
            check_body("llm", &format!("org=acme,since=2026-01-31,team={team},key={key}"));
        call["amounts"] = json!({ "input_tokens": 100 });
        server.post("/v1/check", call).json()["allowed"] == true
    };
    assert_says(
        server.manage("override set llm team=search,org=acme --name team-spend --limit 1000"),
        "It covers every call that draws on the team-spend budget of org=acme,team=search",
    );
    // Each call costs 300.
    assert_eq!((0..10).filter(|&key| admits("search", key)).count(), 3);
    assert!((0..10).all(|key| admits("ads", key)));

    let owner = "llm org=acme,team=search --name team-spend";
    let explained = server.manage(&format!("explain {owner} --amount input_tokens=100"));
    for words in ["denied by team-spend", "(overridden for its owner)", "100 of 1000 left"] {
        assert_says(explained.clone(), words);
    }
    assert_says(server.manage(&format!("grant {owner} --amount 200")), "the limit is 1200");
    assert_eq!([admits("search", 10), admits("search", 11)], [true, false]);

    let ends = || {
        postgres.run("SELECT window_end FROM penstock.usage WHERE owner = 'org=acme,team=search'")
    };
    let before = ends();
    assert_eq!(server.manage(&format!("reset {owner}")).unwrap(), "reset: team-spend\n");
    assert_eq!((0..10).filter(|&key| admits("search", key)).count(), 4);
    assert_eq!(ends(), before, "the window still ends on the billing date");

    server.manage(&format!("override remove {owner}")).unwrap();
    assert!(admits("search", 0));
}

#[test]
fn an_override_in_one_region_applies_in_every_region_that_shares_the_store() {
    let rules =
        "- { key: org, rate_limit: { algorithm: sliding_log, limit: 600, per: 1d, store: world } }";
    let [world, east, west] = [(); 3].map(|()| Redis::start());
    let shared = format!("world={}", world.url());
    let regions = [&east, &west]
        .map(|own| Penstock::start(rules, &["--redis", &own.url(), "--store", &shared]));
    regions[0].set_override("org=acme", 5000);
    for region in &regions {
        eventually("the override spreads", || (region.left("org=acme") == 5000).then_some(()));
        assert_eq!(region.listed_overrides().unwrap(), ["acme:5000"]);
    }
    assert_eq!(regions[1].admitted("org=acme*1000", 6), 5);

    let listed: Json =
        serde_json::from_str(&regions[1].manage("override export").unwrap()).unwrap();
    regions[1].manage(&format!("override remove --id {}", listed["id"].as_str().unwrap())).unwrap();

    regions[0].await_metric("penstock_overrides", 0.0);
}

#[test]
fn a_descriptor_s_override_wins_over_its_owner_s_and_survives_a_new_billing_date() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let server = serve_billing(&redis, &postgres);
    let limit =
        |descriptor: &str| first_limit(&server, "saas", &format!("{descriptor}*0"))["limit"].take();
    assert_says(
        server.manage("explain saas org=acme --name monthly"),
        "other rules give the budget another",
    );
    server.manage("override set saas org=acme --name monthly --limit 50").unwrap();
    assert_says(
        server.manage("override set saas plan=pro,org=acme,since=2026-01-31 --limit 70"),
        "It covers only calls with exactly plan=pro,org=acme, and any since; other descriptors",
    );
    assert_eq!(limit("plan=free,org=acme,since=2026-01-31"), "50");
    assert_eq!(limit("plan=pro,org=acme,since=2026-03-05"), "70");
    assert_eq!(limit("plan=pro,org=other,since=2026-01-31"), "100000");
    server.manage("override remove saas plan=pro,org=acme,since=2026-03-05").unwrap();
    assert_eq!(limit("plan=pro,org=acme,since=2026-01-31"), "50");
}

#[test]
fn a_grant_or_an_adjustment_with_a_mistyped_billing_date_is_refused() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let server = serve_billing(&redis, &postgres);
    let target =
        "saas plan=free,org=acme,since=2026-13-15 --name monthly --amount 5 --id a --reason r";
    for command in ["adjust", "grant"] {
        let refusal = server.manage(&format!("{command} {target}")).unwrap_err();
        assert!(refusal.contains("`since` is not a date or a time"), "{refusal}");
    }
    assert_eq!(postgres.run("SELECT count(*) FROM penstock.usage"), "0");
}

const SHARED: &str = "\
- key: org
  rate_limit: &pace { name: pace, algorithm: token_bucket, limit: 1, per: 1d, burst: 3, budget: pace, by: [org] }
  descriptors: [{ key: route, rate_limit: *pace }]
- key: token
  descriptors: [{ key: route, redact: true, rate_limit: { name: keyed, algorithm: sliding_log, limit: 4, per: 1d, by: [token] } }]
- { key: path, regex: '/t/(?<tenant>[a-z]+)/.*', rate_limit: { name: tenant, algorithm: sliding_log, limit: 5, per: 1d, by: [tenant] } }
- { key: any, rate_limit: { name: all, algorithm: sliding_log, limit: 6, per: 1d, budget: all, by: [] } }
- { key: ip, rate_limit: { algorithm: sliding_log, limit: 7, per: 1d } }
- { key: peer, cidr: 10.0.0.0/8, rate_limit: { algorithm: sliding_log, limit: 8, per: 1d } }
- key: plan
  value: daily
  descriptors: [{ key: user, rate_limit: { name: split, algorithm: sliding_log, limit: 9, per: 1d, by: [user] } }]
- key: plan
  value: weekly
  descriptors: [{ key: user, rate_limit: { name: split, algorithm: sliding_log, limit: 9, per: 7d, by: [user] } }]
keys: { ip: { type: address } }";

#[test]
fn every_kind_of_owner_and_a_burst_can_be_overridden_exported_and_imported() {
    let [first, second] = [(); 2].map(|()| Penstock::start(SHARED, &[]));
    for arguments in [
        "org=a --name pace --burst 10",
        "org=b --name pace --owner --limit 2 --burst 20",
        "token=hunter2 --name keyed --limit 30",
        "tenant=acme --name tenant --limit 40",
        "--name all --limit 50",
    ] {
        first.manage(&format!("override set test {arguments}")).unwrap();
    }
    let (exported, file) =
        (first.manage("override export").unwrap(), tempfile::NamedTempFile::new().unwrap());
    assert!(!exported.contains("hunter2") && !first.process.log().contains("hunter2"));
    fs::write(&file, &exported).unwrap();
    second.manage(&format!("override import {}", file.path().display())).unwrap();
    assert_eq!(second.manage("override export").unwrap(), exported);
    for server in [&first, &second] {
        let callers = [
            "org=a",
            "org=a,route=x",
            "org=b,route=x",
            "token=hunter2,route=x",
            "path=/t/acme/x",
            "any=x",
        ];
        assert_eq!(callers.map(|caller| server.left(caller)), [10, 3, 20, 30, 40, 50]);
    }
    assert_says(first.manage("override list"), "owner org=b");

    let mut offline = command();
    offline
        .args(["explain", "test", "tenant=acme", "--name", "tenant", "--config"])
        .arg(&first.config);
    assert!(String::from_utf8(output_of(&mut offline).stdout).unwrap().contains("limit tenant"));
}

#[test]
fn an_override_that_could_never_apply_is_refused() {
    let server = Penstock::start(SHARED, &[]);
    for (arguments, cause) in [
        ("token=#0123456789abcdef,route=x --limit 1", "is a digest"),
        ("token=#0123456789abcdef --name keyed --limit 1", "is a digest"),
        ("ip=10.0.0.0/8 --limit 1", "is a network"),
        ("ip=2001:db8::/32 --limit 1", "is a network"),
        ("peer=10.1.0.0/16 --limit 1", "is a network"),
        ("route=x --name keyed --limit 1", "which has the keys token"),
        ("user=ada --name split --limit 1", "give a whole descriptor"),
        ("user=ada --name typo --limit 1", "`name` must be one of pace, keyed"),
        ("any=x --burst 1", "`burst` is for token_bucket and gcra"),
        ("org=a --burst 0", "`burst` must be from 1"),
    ] {
        assert_refused(server.manage(&format!("override set test {arguments}")), cause);
    }
    assert_refused(server.manage("reset test token=#0123456789abcdef,route=x"), "is a digest");
    assert_eq!(server.listed_overrides(), Some(Vec::new()));
}
