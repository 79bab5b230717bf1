//! Tests of the search for limits that would share a counter.

use crate::policy::testing::{compile, document};

/// Builds a policy from short rules. `a=1 > b` is the rule for `a=1` with `b` below it. Extra keys for
/// the limit come after `|`.
fn policy(rules: &[&str]) -> String {
    let rule = |text: &&str| {
        let (path, more) = text.split_once(" | ").unwrap_or((text, "name: plain"));
        let limit = format!("rate_limit: {{ algorithm: token_bucket, limit: 5, per: 1d, {more} }}");
        let nest = |(depth, step): (usize, &str), inner: String| {
            let step = match step.split_once(['=', '~']) {
                Some((key, text)) if step.contains('~') => {
                    format!("key: {key}, regex: '{text}'")
                }
                Some((key, text)) if text.contains('/') => {
                    format!("key: {key}, cidr: '{text}'")
                }
                Some((key, text)) => format!("key: {key}, value: '{text}'"),
                None => format!("key: {step}"),
            };
            let rule = format!("{{ {step}, {inner} }}");
            if depth == 0 { rule } else { format!("descriptors: [{rule}]") }
        };
        let steps: Vec<_> = path.split(" > ").enumerate().collect();
        format!("- {}\n", steps.into_iter().rfold(limit, |inner, step| nest(step, inner)))
    };
    document(&rules.iter().map(rule).collect::<String>())
}

#[test]
fn two_unnamed_limits_that_one_owner_can_reach_are_refused() {
    let rules = ["r=a > user | name: search, by: user", "r=b > user | name: export, by: user"];
    let error = compile(&policy(&rules)).unwrap_err().to_string();
    for words in ["\"search\" under `r=a,user`", "\"export\"", "the same `budget`", "of its own"] {
        assert!(error.contains(words), "{error}");
    }
    for rules in [
        ["user", "r > user | by: user"],
        ["a | by: []", "b | by: []"],
        ["r=a > user=ada | by: user", "r=b > user | by: user"],
        ["r=a > user=b* | by: user", "r=b > user=bot-* | by: user"],
        ["r=a > ip=10.0.0.0/8 | by: ip", "r=b > ip=10.1.0.0/16 | by: ip"],
        ["r=a > org=acme > user | by: [org, user]", "r=b > org > user=ada | by: [org, user]"],
        ["p~/a/(?<id>[0-9]{3}) | by: id", "p~/b/(?<id>[^/]+)/.* | by: id"],
        ["m=a > t | by: [], fair: t", "m=b > t | by: [], fair: t"],
        ["id", "p~/b/(?<id>[^/]+) | by: id"],
        ["a | by: [], shadow_mode: true", "b | by: [], shadow_mode: true"],
    ] {
        let error = compile(&policy(&rules)).map(drop).unwrap_err().cause;
        assert!(error.contains("the same counter"), "{rules:?}: {error}");
    }
}

#[test]
fn limits_that_name_their_budget_or_have_other_owners_load() {
    for rules in [
        ["r=a > user | by: user, budget: x", "r=b > user | by: user, budget: x"],
        ["r=a > user | by: user, budget: x", "r=b > user | by: user"],
        ["r=a > user | by: user, shadow_mode: true", "r=b > user | by: user"],
        ["r=a > user | by: user, store: far", "r=b > user | by: user"],
        ["r=a > user | by: user", "r=b > org | by: org"],
        ["r=a > user=ada | by: user", "r=b > user=bob | by: user"],
        ["r=a > user=a* | by: user", "r=b > user=b* | by: user"],
        ["org=acme > key | by: org", "org > key | by: org"],
        ["p~/a/(?<id>[0-9]+) | by: id", "p~/b/(?<id>[a-z]+) | by: id"],
        ["t=acme | fair: t, weight: 3", "t | fair: t"],
    ] {
        assert_eq!(compile(&policy(&rules)).unwrap().warnings, [], "{rules:?}");
    }
}

#[test]
fn rules_that_divide_one_callers_network_are_refused() {
    for (rules, options, loads) in [
        (["ip=2001:db8::1", "ip"], "", false),
        (["ip=2001:db8::/120", "ip=2001:db8::/32"], "", false),
        (["ip=192.0.2.1", "ip=192.0.2.2"], "v4: 24", false),
        (["ip=2001:db8::1", "ip"], "v6: 128", true),
        (["ip=2001:db8::/64", "ip"], "", true),
        (["ip=192.0.2.1", "ip"], "", true),
        (["ip=2001:db8::1 | budget: office", "ip"], "", true),
    ] {
        let text = format!("{}\nkeys: {{ ip: {{ type: address, {options} }} }}", policy(&rules));
        assert_eq!(compile(&text).is_ok(), loads, "{rules:?} {options}");
    }
}

#[test]
fn a_named_policy_is_one_limit_only_for_a_rule_and_those_below_it() {
    let policies = "\npolicies: { p: { algorithm: sliding_log, limit: 5, per: 1d, by: [user] } }";
    let nested =
        "- { key: user, policy: p, descriptors: [{ key: a, policy: p }, { key: b, policy: p }] }";
    assert!(compile(&document(&[nested, policies].concat())).is_ok());
    let beside = nested.replacen("policy: p, ", "", 1);
    assert!(compile(&document(&[&beside, policies].concat())).is_err());
}

#[test]
fn a_rule_for_each_of_many_owners_is_checked_in_full() {
    let mut rules: Vec<_> = (0..3_000).map(|n| format!("org=o{n} > key | by: org")).collect();
    rules.push("org > key | by: org".into());
    let compiled =
        |rules: &[String]| compile(&policy(&Vec::from_iter(rules.iter().map(|rule| &**rule))));
    assert_eq!(compiled(&rules).unwrap().warnings, []);
    rules.push("r > org=o2999 | by: org".into());
    assert!(compiled(&rules).unwrap_err().cause.contains("org=o2999,key"));
}
