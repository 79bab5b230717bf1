//! Tests of policy compilation, rule matching and budget identity.

mod problems;

use super::{
    testing::{compile, document, entries, rules},
    *,
};
use crate::{
    algorithm::{Action, Algorithm, Rate},
    time::{DAY, MINUTE},
};

const ONE: &str = "rate_limit: { unit: hour, requests_per_unit: 1 }";

fn rule<'p>(policy: &'p PolicySet, descriptor: &[Entry]) -> Option<&'p Rule> {
    policy.find(policy.domain(b"test").unwrap(), descriptor)
}

fn label(policy: &PolicySet, descriptor: &str) -> String {
    rule(policy, &entries(descriptor)).map_or("none", |rule| &rule.label).to_owned()
}

fn budget(policy: &PolicySet, descriptor: &[Entry]) -> BudgetKey {
    let rule = rule(policy, descriptor).unwrap();
    Owners::new("test", descriptor, &rule.path).key(&rule.limits[0])
}

#[test]
fn exact_comes_first_then_the_longest_network_then_patterns_in_order_then_the_bare_key() {
    let patterns = [
        "value: ''",
        "regex: '1.*9'",
        "value: '1*'",
        "cidr: 10.0.0.0/8",
        "cidr: 10.1.0.0/16",
        "cidr: '2001:db8::/32'",
        "value: 10.1.2.3",
        "value: 'a*b*c'",
    ];
    let policy = rules(&patterns.map(|one| format!("- {{ key: k, {one}, {ONE} }}\n")).concat());
    for (value, expected) in [
        ("10.1.2.3", "k=10.1.2.3"),
        ("10.1.2.9", "k=10.1.0.0/16"),
        ("::ffff:10.1.2.9", "k=10.1.0.0/16"),
        ("10.2.0.0/24", "k=10.0.0.0/8"),
        ("2001:db8::7", "k=2001:db8::/32"),
        ("11.0.0.9", "k~1.*9"),
        ("11.0.0.90", "k=1*"),
        ("a-b-b-c", "k=a*b*c"),
        ("abc", "k=a*b*c"),
        ("ac", "k"),
        ("219", "k"),
        ("", "k"),
    ] {
        assert_eq!(label(&policy, &format!("k={value}")), expected, "{value}");
    }
    let stray = [Entry::new("k".into(), (&b"1\xff\n9"[..]).into())];
    assert_eq!(&*rule(&policy, &stray).unwrap().label, "k~1.*9");
}

#[test]
fn a_descriptor_must_end_on_its_rule_and_never_backtracks() {
    let policy = rules(&format!(
        "- {{ key: a, descriptors: [{{ key: b, {ONE} }}] }}\n\
         - {{ key: a, value: x, {ONE}, descriptors: [{{ key: c, {ONE} }}] }}"
    ));
    for (descriptor, expected) in [
        ("a=y,b=1", "a,b"),
        ("a=x", "a=x"),
        ("a=x,c=1", "a=x,c"),
        ("a=x,b=1", "none"),
        ("a=y", "none"),
        ("a=y,b=1,c=1", "none"),
        ("b=1,a=y", "none"),
        ("A=x", "none"),
    ] {
        assert_eq!(label(&policy, descriptor), expected, "{descriptor}");
    }
}

#[test]
fn a_file_means_what_it_means_to_envoyproxy_ratelimit() {
    let text = document(
        "- &base { key: code, value: 404, shadow_mode: yes, rate_limit: { unit: Minute, requests_per_unit: 1_000 } }\n\n\
         - { <<: *base, value: 1.10, shadow_mode: Off }\n\
         - { key: code, value: true, rate_limit: { unit: MONTH, requests_per_unit: 0x10 } }\n",
    );
    for text in [
        text.clone(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        format!("---\n{text}---\n"),
    ] {
        let policy = compile(&text).unwrap();
        for (value, limit, period, shadow) in [
            ("404", 1000, MINUTE, true),
            ("1.10", 1000, MINUTE, false),
            ("true", 16, 30 * DAY, false),
        ] {
            let found = &rule(&policy, &entries(&format!("code={value}"))).unwrap().limits[0];
            assert_eq!(found.rate, Rate { algorithm: Algorithm::Classic, limit, period });
            assert_eq!((found.shadow, found.charge), (shadow, Action::ChargeAlways));
        }
        assert_eq!(label(&policy, "code=1.1"), "none");
    }
}

#[test]
fn a_domain_may_span_files_but_a_rule_may_not_repeat() {
    let source = |name: &str, key: &str| Source {
        name: name.into(),
        text: document(&format!("- key: {key}\n  {ONE}")),
    };
    let policy = PolicySet::compile(&[source("a.yaml", "a"), source("b.yaml", "b")]).unwrap();
    assert_eq!([label(&policy, "a=1"), label(&policy, "b=1")], ["a", "b"]);
    let twice = PolicySet::compile(&[source("a.yaml", "a"), source("b.yaml", "a")]).unwrap_err();
    assert_eq!(twice.to_string(), "b.yaml:3: the rule \"a\" is also at a.yaml:3");
}

#[test]
fn a_miss_is_explained() {
    let policy = rules(&format!(
        "- {{ key: route, value: /login, descriptors: [{{ key: account, {ONE} }}] }}\n\
         - {{ key: plan, descriptors: [{{ key: id, {ONE} }}] }}\n- {{ key: plan, value: gold }}"
    ));
    for (domain, descriptor, steps, cause) in [
        ("tset", "k=v", 0, "did you mean `test`?"),
        ("test", "rout=/login", 0, "did you mean `route`?"),
        ("test", "Route=/login", 0, "case-sensitive"),
        ("test", "route=/Login", 0, "letter case and spaces: the rule is `route=/login`"),
        ("test", "route=/", 0, "there is `route=/login`"),
        ("test", "account=a,route=/login", 0, "wrong order: they match as route=/login,account"),
        ("test", "route=/login", 1, "too shallow: the next entry must be `account`"),
        ("test", "route=/login,account=a,x=y", 2, "too deep"),
        ("test", "plan=gold,id=1", 1, "`plan` at p.yaml:4 would match, but `plan=gold` wins"),
        ("test", "plan=gold", 1, "has no limit"),
    ] {
        let trail = policy.trail(domain.as_bytes(), &entries(descriptor));
        assert!(
            trail.steps.len() == steps && trail.miss.as_ref().unwrap().contains(cause),
            "{descriptor}: {:?}",
            trail.miss
        );
    }
    assert_eq!(policy.trail(b"test", &entries("plan=free,id=1")).miss, None);
}

#[test]
fn values_that_differ_never_share_a_budget() {
    let policy = rules(&format!("- {{ key: a, {ONE}, descriptors: [{{ key: b, {ONE} }}] }}"));
    let long = "x".repeat(50_000);
    let mut values: Vec<Vec<u8>> = vec![b"\xff".into(), b"\xfe".into(), "\u{fffd}".into()];
    values.extend(["", "x", "X", "\0", "_b_", "x_b_x", ",b=", "{x}", ":", &long].map(Into::into));
    values.push(format!("{long}y").into());
    let entry = |key: &'static str, value: &Vec<u8>| Entry::new(key.into(), value.clone().into());
    let mut budgets = std::collections::HashSet::new();
    for first in &values {
        assert!(budgets.insert(budget(&policy, &[entry("a", first)])));
        for second in &values {
            assert!(budgets.insert(budget(&policy, &[entry("a", first), entry("b", second)])));
        }
    }
}

#[test]
fn a_budget_follows_its_identity_and_not_its_numbers() {
    let key = |limit: &str| {
        budget(&rules(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}")), &entries("k=v"))
    };
    let bucket = key("algorithm: token_bucket, limit: 5, per: 1h");
    for same in [
        "algorithm: token_bucket, limit: 9, per: 60m, burst: 2, name: other, cost: 3",
        "algorithm: gcra, limit: 5, per: 1h, by: [k]",
        "algorithm: leaky_bucket, limit: 5, per: 1h, max_delay: 1s",
    ] {
        assert_eq!(key(same), bucket, "{same}");
    }
    for other in ["per: 2h", "per: 1h, budget: b", "per: 1h, shadow_mode: on", "per: 1h, by: []"] {
        assert_ne!(key(&format!("algorithm: token_bucket, limit: 5, {other}")), bucket, "{other}");
    }
    let window = key("algorithm: fixed_window, limit: 5, per: 1h");
    assert_ne!(window, bucket);
    assert_eq!(window, key("unit: hour, requests_per_unit: 1"));
}

#[test]
fn share_threshold_gives_a_pattern_one_budget() {
    let policy = rules(&format!(
        "- {{ key: own, value: 'a*', {ONE} }}\n- {{ key: all, value: 'a*', share_threshold: true, {ONE} }}"
    ));
    let key = |descriptor| budget(&policy, &entries(descriptor));
    assert_ne!(key("own=a1"), key("own=a2"));
    assert_eq!(key("all=a1"), key("all=a2"));
}

#[test]
fn the_json_schema_names_every_algorithm() {
    let schema: serde_json::Value =
        serde_json::from_str(include_str!("../../deploy/policy.schema.json")).unwrap();
    let names = crate::algorithm::Algorithm::ALL.iter().map(|algorithm| algorithm.name());
    let listed = &schema["$defs"]["limit"]["properties"]["algorithm"]["enum"];
    assert_eq!(*listed, names.collect::<serde_json::Value>());
}
