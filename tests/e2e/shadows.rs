//! Trying a policy changes nothing for live callers.

use crate::support::{penstock::Penstock, postgres::Postgres, process::eventually, redis::Redis};

const BILLED: &str = "\
- { key: org, rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, hold: 1h, store: ledger } }
- { key: user, rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, block: 1h } }";

#[test]
fn a_shadow_replica_has_budgets_blocks_and_usage_of_its_own_and_the_live_overrides() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let stores = ["--redis", &redis.url(), "--store", &format!("ledger={}", postgres.url())];
    let trial = BILLED.replace("100, per: 365d, block", "2, per: 365d, block");
    // First, so that it finds no live schema.
    let shadow = Penstock::start(&trial, &[&stores[..], &["--shadow"]].concat());
    let live = Penstock::start(BILLED, &stores);
    for _ in 0..10 {
        let reservation = live.reserve("org=acme user=ada");
        assert!(shadow.check("org=acme").allowed && shadow.check("user=ada").allowed);
        assert!(!shadow.settle(&reservation, Some(50)));
    }
    assert_eq!([live.left("org=acme"), live.left("user=ada")], [90, 90]);
    assert_eq!(
        shadow.metric(
            r#"penstock_decisions_total{domain="test",rule="user",result="shadow_denied"}"#
        ),
        8.0
    );
    for schema in ["penstock", "penstock_shadow"] {
        assert_eq!(postgres.run(&format!("SELECT used FROM {schema}.usage")), "10");
        assert_eq!(postgres.run(&format!("SELECT count(*) FROM {schema}.charges")), "10");
    }

    for descriptor in ["org=big", "user=big"] {
        live.set_override(descriptor, 500);
        eventually("the shadow follows", || (shadow.left(descriptor) == 500).then_some(()));
    }
}

#[test]
fn a_shadow_limit_switches_no_live_one_off() {
    let live = "{ name: live, algorithm: sliding_log, limit: 3, per: 1d }";
    let shadow = "name: trial, algorithm: sliding_log, limit: 1, per: 1d, shadow_mode: true";
    let rules = format!(
        "- {{ key: user, quota_mode: true, rate_limit: {live} }}\n\
         - {{ key: user, value: 'bot-*', rate_limit: {{ {shadow} }} }}\n\
         - {{ key: replacing, rate_limit: {{ {shadow}, replaces: [{{ name: live }}] }} }}\n\
         - {{ key: quota, quota_mode: true, rate_limit: {{ {shadow} }} }}"
    );
    let server = Penstock::start(&rules, &[]);
    for call in ["user=bot-1", "user=ada replacing", "user=bob quota"] {
        assert_eq!(server.admitted(call, 20), 3, "{call}");
    }
    let count = |rule: &str, result: &str| {
        server.metric(&format!(
            r#"penstock_decisions_total{{domain="test",rule="{rule}",result="{result}"}}"#
        ))
    };
    assert_eq!([count("user=bot-*", "shadow_denied"), count("user", "denied")], [19.0, 51.0]);

    let explained = server.manage("explain test user=bot-1").unwrap();
    assert!(explained.contains("denied by live") && explained.contains("trial"), "{explained}");
    server.manage("override set test user=bot-1 --limit 4").unwrap();
    assert_eq!(server.admitted("user=bot-1", 20), 1);
    server.manage("reset test user=bot-1 --name live").unwrap();
    assert_eq!(server.admitted("user=bot-1", 20), 4);
}
