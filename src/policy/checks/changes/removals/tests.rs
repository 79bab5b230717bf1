use super::*;
use crate::policy::testing::rules;

const OLD: &str = "\
- key: ip
  rate_limits:
  - { name: burst, algorithm: gcra, limit: 5, per: 1s }
  - { name: daily, algorithm: gcra, limit: 50, per: 1d }
- { key: path, regex: '/v[0-9]+', rate_limit: { name: api, algorithm: gcra, limit: 5, per: 1s } }
";

fn removed(new: &str) -> Vec<String> {
    find(&rules(OLD), &rules(new)).into_iter().map(|change| change.name).collect()
}

#[test]
fn a_rule_that_takes_callers_out_of_their_limits_is_found() {
    for added in [
        "{ key: ip, value: '*', rate_limit: { unlimited: true } }",
        "{ key: ip, regex: '.+', rate_limit: { unlimited: true } }",
        "{ key: ip, cidr: 0.0.0.0/0, rate_limit: { unlimited: true } }",
        "{ key: ip, value: 10.0.0.1 }",
        "{ key: ip, value: '1*', shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 1 } }",
        "{ key: any, rate_limit: { unlimited: true, replaces: [{ name: burst }, { name: daily }] } }",
    ] {
        let found = removed(&format!("{OLD}- {added}"));
        assert_eq!(found, ["remove:test/burst", "remove:test/daily"], "{added}");
    }
}

#[test]
fn a_limit_that_is_gone_is_found_and_one_that_has_a_successor_is_not() {
    for (from, to, expected) in [
        ("  - { name: daily, algorithm: gcra, limit: 50, per: 1d }\n", "", Some("test/daily")),
        ("name: daily,", "name: daily, shadow_mode: true,", Some("test/daily")),
        ("/v[0-9]+", "/w[0-9]+", Some("test/api")),
        ("key: path", "key: route", Some("test/api")),
        ("name: daily", "name: monthly", None),
        ("limit: 50", "limit: 5000", None),
        ("/v[0-9]+", "/.*", None),
        ("- key: ip", "- { key: new, rate_limit: { unlimited: true } }\n- key: ip", None),
        (
            "- key: ip",
            "- { key: ip, value: a, shadow_mode: true, rate_limit: { algorithm: gcra, limit: 1, per: 1s } }\n- key: ip",
            None,
        ),
    ] {
        let expected = Vec::from_iter(expected.map(|name| format!("remove:{name}")));
        assert_eq!(removed(&OLD.replace(from, to)), expected, "{to}");
    }
}

/// Compares two lists of rules, in which `L` stands for a limit and `U` for an exemption.
fn warnings(old: &str, new: &str) -> Vec<String> {
    let policy = |text: &str| {
        let limit = "rate_limit: { name: l, algorithm: sliding_log, limit: 5, per: 1s }";
        rules(
            &text
                .replace("; ", "\n")
                .replace('L', limit)
                .replace('U', "rate_limit: { unlimited: true }"),
        )
    };
    find(&policy(old), &policy(new)).into_iter().map(|change| change.warning.cause).collect()
}

#[test]
fn a_limit_that_only_some_of_its_callers_lose_is_found() {
    let (any, nested) = ("- { key: k, L }", "- { key: k, descriptors: [{ key: j, L }] }");
    let (png, api) = ("- { key: k, value: '*.png', U }", "- { key: k, value: '/api/*', L }");
    let exempt = |pattern| format!("{any}; - {{ key: k, {pattern}, U }}");
    let only = |pattern| format!("- {{ key: k, {pattern}, L }}");
    for (old, new, example) in [
        (exempt("cidr: 10.0.0.0/24"), exempt("cidr: 10.0.0.0/8"), "k=10.255.255.255"),
        (only("cidr: 10.0.0.0/8"), only("cidr: 10.0.0.0/9"), "k=10.255.255.255"),
        (
            only("cidr: 10.0.0.0/8"),
            format!("{}; {}", only("cidr: 10.0.0.0/10"), only("cidr: 10.128.0.0/9")),
            "k=10.64.0.0",
        ),
        (nested.into(), format!("{nested}; - {{ key: k, value: pro, L }}"), "k=pro,j=sample"),
        (api.into(), format!("{png}; {api}"), "k=/api/.png"),
        (format!("{api}; {png}"), format!("{png}; {api}"), "k=/api/.png"),
        (only("regex: 'in|reset|up'"), only("regex: 'in|up'"), "k=reset"),
        (exempt("regex: 'al|bo'"), exempt("regex: 'al|eve|bo'"), "k=eve"),
        (api.into(), only("regex: '/api/[^/]*'"), "k=/api//"),
        (any.into(), only("regex: '[^@]*'"), "k=@"),
        (any.into(), only("regex: '.+'"), "k="),
        (only("regex: '[ab]'") + "; - { key: k, value: a, L }", only("value: a"), "k=b"),
        (
            any.into(),
            "- { key: k, rate_limit: { algorithm: gcra, limit: 5, per: 1s, cost: 0 } }".into(),
            "k=sample",
        ),
        (
            only("value: hunter2"),
            "- { key: j, L }; keys: { k: { secret: true } }".into(),
            &format!("k={}", digest(b"hunter2")),
        ),
    ] {
        let expected = format!("\"l\" no longer limits calls such as `{example}`");
        assert_eq!(warnings(&old, &new).first(), Some(&expected), "{new}");
    }
}

#[test]
fn a_rewrite_that_limits_the_same_callers_is_no_change() {
    let only = |pattern| format!("- {{ key: k, {pattern}, L }}");
    for (old, new) in [
        (only("value: '/api/*'"), only("regex: '/api/.*'")),
        (only("regex: 'a|b'"), format!("{}; {}", only("value: a"), only("value: b"))),
        ("- { key: k, L }".into(), only("regex: '.*'")),
        (
            only("cidr: 10.0.0.0/8"),
            format!("{}; {}", only("cidr: 10.0.0.0/9"), only("cidr: 10.128.0.0/9")),
        ),
    ] {
        assert_eq!(warnings(&old, &new), [""; 0], "{new}");
    }
}

#[test]
fn a_limit_that_is_renamed_into_a_replaces_or_leaves_the_gate_is_found() {
    let replacing = |name, replaced| {
        format!(
            "- {{ key: k, rate_limit: {{ name: {name}, algorithm: gcra, limit: 5, per: 1s }} }}; \
                 - {{ key: j, rate_limit: {{ unlimited: true, replaces: [{{ name: {replaced} }}] }} }}"
        )
    };
    let found = warnings(&replacing("a", "b"), &replacing("b", "b"));
    assert_eq!(found, ["\"b\" no longer limits the calls that match `j`, which `replaces` it"]);
    let with_namesake = |name| replacing(name, "l") + "; - { key: i, L }";
    assert_eq!(warnings(&with_namesake("a"), &with_namesake("l")).len(), 1);
    assert_eq!(warnings(&replacing("a", "a"), &replacing("b", "b")), [""; 0]);
    let gate = |source| format!("- {{ key: k, L }}; requests: [{{ k: {source} }}]");
    for new in ["- { key: k, L }".into(), gate("'$header.x?'"), gate("$method")] {
        let found = warnings(&gate("$header.x"), &new);
        assert!(found.len() == 1 && found[0].contains("an item of `requests`"), "{found:?}");
    }
    assert_eq!(warnings(&gate("'$header.x?'"), &gate("$header.x")), [""; 0]);
}

#[test]
fn a_limit_that_becomes_one_quota_of_several_is_found() {
    let found = warnings("- { key: k, L }", "- { key: k, quota_mode: true, L }");
    assert!(found.len() == 1 && found[0].contains("`quota_mode`"), "{found:?}");
}

#[test]
fn the_callers_of_an_address_key_are_tried_as_addresses() {
    let typed = |rules: &str| format!("{rules}; keys: {{ k: {{ type: address }} }}");
    let (any, ten) = ("- { key: k, L }", "- { key: k, value: '10.*', L }");
    for (old, new, example) in [
        (any, "- { key: k, L }; - { key: k, value: '10.*', U }", "`k=10.0.0.0`"),
        (ten, "- { key: k, value: '10.*' }", "`k=10.0.0.0`"),
        (any, "- { key: k, cidr: 0.0.0.0/0, L }", "`k=2001:db8::1`"),
    ] {
        let found = warnings(&typed(old), &typed(new));
        assert!(found.len() == 1 && found[0].ends_with(example), "{new}: {found:?}");
    }
}

#[test]
fn a_long_list_of_overlapping_wildcards_is_compared_in_full() {
    let words = "bot crawl spider curl wget python java scan probe agent fetch monitor check index search feed";
    let old: String =
        words.split(' ').map(|word| format!("- {{ key: k, value: '*{word}*', L }}; ")).collect();
    let exempt = "- { key: k, value: '*friend*', U }; ";
    assert_eq!(warnings(&old, &format!("{old}{exempt}")), [""; 0]);
    let found = warnings(&old, &format!("{exempt}{old}"));
    assert!(found.len() == 1 && found[0].contains("no longer limits"), "{found:?}");
}

#[test]
fn patterns_that_cannot_be_compared_are_not_passed_in_silence() {
    let [old, new] = ["a", "[ab]"].map(|one| format!("- {{ key: k, regex: '.*{one}.{{20}}', L }}"));
    let found = warnings(&old, &new);
    assert!(found.len() == 1 && found[0].contains("too complex"), "{found:?}");
    assert_eq!(warnings(&old, &old), [""; 0]);
}
