//! Tests of the errors and warnings that a policy gives when it is loaded.

use super::*;

#[track_caller]
fn assert_refused(text: &str, line: usize, cause: &str) {
    let problem = compile(text).expect_err(text);
    assert!(problem.origin.line == line && problem.cause.contains(cause), "{text}\n{problem}");
}

#[test]
fn a_denials_header_is_refused_unless_it_is_plain_text_and_the_operators_to_set() {
    for (headers, cause) in [
        ("'a b': c", "not the name of a header"),
        ("Content-Length: 1", "set by Penstock"),
        ("X-RateLimit-Limit: 1", "set by Penstock"),
        (r#"a: "b\r\nset-cookie: c""#, "one line"),
        ("a: b, A: c", "twice"),
        (&format!("a: {}", "b".repeat(2048)), "2 KiB"),
    ] {
        assert_refused(&format!("domain: d\ndenial: {{ headers: {{ {headers} }} }}"), 2, cause);
    }
}

#[test]
fn a_bad_limit_is_refused_with_its_line_and_cause() {
    for (limit, cause) in [
        ("algorithm: gcra, limit: 0.5, per: 1s", "`limit: 30, per: 1m`"),
        ("algorithm: gcra, limit: -1, per: 1s", "whole number from 0 to 1000000000000"),
        ("algorithm: gcra, limit: 1000000000001, per: 1s", "whole number"),
        ("algorithm: gcra, limit: 1, per: 9ms", "from 10ms to 365d"),
        ("algorithm: gcra, limit: 1, per: 60", "not a duration"),
        ("algorithm: gcra, limit: 1", "needs `per`"),
        ("algorithm: token-bucket, limit: 1, per: 1s", "did you mean `token_bucket`?"),
        ("limit: 1, per: 1s", "`limit` needs `algorithm`"),
        ("algorithm: gcra, limit: 1, per: 1s, brust: 2", "did you mean `burst`?"),
        ("algorithm: gcra, limit: 1, window: 1s", "did you mean `per`?"),
        ("algorithm: sliding_log, limit: 1, per: 1s, burst: 2", "use token_bucket or gcra"),
        ("algorithm: leaky_bucket, limit: 1, per: 1s", "needs `max_delay`"),
        ("algorithm: gcra, limit: 1, per: 1s, max_delay: 1s", "only leaky_bucket"),
        ("algorithm: gcra, limit: 1, calendar: day", "use fixed_window"),
        (
            "algorithm: fixed_window, limit: 1, per: 1d, calendar: day",
            "cannot be used with `calendar`",
        ),
        ("algorithm: fixed_window, limit: 1, per: 1d, timezone: UTC", "needs `calendar`"),
        (
            "algorithm: fixed_window, limit: 1, calendar: day, timezone: Europe/Pariss",
            "mean `Europe/Paris`",
        ),
        ("algorithm: sliding_log, limit: 1, per: 1s, lease: 5", "`lease` needs `algorithm`"),
        (
            "algorithm: gcra, limit: 1, per: 1s, lease: 5, hold: 1m",
            "`lease` cannot be used with `hold`",
        ),
        ("algorithm: concurrency, limit: 1", "needs `hold`"),
        (
            "algorithm: concurrency, limit: 1, hold: 1m, per: 1m",
            "`per` cannot be used with concurrency",
        ),
        (
            "algorithm: leaky_bucket, limit: 1, per: 1s, max_delay: 1s, hold: 1m",
            "`hold` cannot be used with",
        ),
        ("algorithm: concurrency, limit: 1, hold: 1m, block: 1m", "needs a limit on a rate"),
        (
            "algorithm: fixed_window, limit: 9, per: 1s, lease: 2, block: 1m",
            "cannot be used with `lease`",
        ),
        ("unit: hour, requests_per_unit: 1, block: [1m, 0s]", "from 10ms to 365d, not \"0s\""),
        ("unit: hour, requests_per_unit: 1, block: []", "from 1 to 16 durations"),
        ("unit: hour, requests_per_unit: 1, forgive: 1d", "needs `block`"),
        (
            "algorithm: fixed_window, limit: 9, per: 1s, cost: { a: 0.0000000000001 }",
            "12 decimal places",
        ),
        ("algorithm: fixed_window, limit: 9, per: 1s, cost: { a: -1 }", "needs a positive one"),
        ("algorithm: fixed_window, limit: 9, per: 1s, cost: { a: }", "`a` must be a number"),
        ("algorithm: fixed_window, limit: 9, per: 1s, cost: {}", "1 to 16 amounts"),
        ("unit: hour, requests_per_unit: 1, cost: { a: 1 }", "needs `algorithm`"),
        ("algorithm: fixed_window, limit: 9, per: 1d, anchor: 2026-01-31", "needs `calendar`"),
        (
            "algorithm: fixed_window, limit: 9, calendar: month, anchor: 2026-02-30",
            "must be a date",
        ),
        (
            "algorithm: fixed_window, limit: 9, calendar: month, anchor: { key: j }",
            "not a key of this",
        ),
        (
            "algorithm: token_bucket, limit: 9, per: 1s, fair: [j]",
            "`fair` names \"j\", which is not a key",
        ),
        (
            "algorithm: token_bucket, limit: 9, per: 1s, fair: []",
            "the keys that tell tenants apart",
        ),
        ("algorithm: token_bucket, limit: 9, per: 1s, fair: k, by: k", "a pool to itself"),
        ("algorithm: token_bucket, limit: 9, per: 1s, fair: k, weight: 0", "from 1 to 1000"),
        ("algorithm: token_bucket, limit: 9, per: 1s, weight: 2", "needs `fair`"),
        (
            "algorithm: token_bucket, limit: 9, per: 1s, fair: k, lease: 2",
            "cannot be used with `lease`",
        ),
        (
            "algorithm: token_bucket, limit: 9, per: 1s, fair: k, block: 1m",
            "cannot be used with `block`",
        ),
        ("algorithm: token_bucket, limit: 9, per: 1s, fair: k, charge: always", "`charge: always`"),
        ("algorithm: fixed_window, limit: 9, per: 1s, fair: k", "token_bucket or concurrency"),
        (
            "algorithm: gcra, limit: 9, per: 1s, adaptive: { latency: 1s }",
            "`algorithm: concurrency`",
        ),
        (
            "algorithm: concurrency, limit: 9, hold: 1m, adaptive: { min: 10, latency: 1s }",
            "above the `limit`",
        ),
        (
            "algorithm: concurrency, limit: 9, hold: 1m, adaptive: { min: 0, latency: 1s }",
            "from 1 to",
        ),
        ("algorithm: concurrency, limit: 9, hold: 1m, adaptive: { min: 1 }", "needs `latency`"),
        (
            "algorithm: concurrency, limit: 9, hold: 1m, adaptive: { latency: 1m }",
            "shorter than `hold`",
        ),
        ("unit: fortnight, requests_per_unit: 1", "expected one of second, minute"),
        ("unit: hour, unlimited: true", "cannot be used with `unlimited`"),
        ("unit: hour, requests_per_unit: 1, by: [j]", "not a key of this rule"),
        ("unit: hour, requests_per_unit: 1, name: a, replaces: [{ name: a }]", "replace itself"),
        ("unit: hour, requests_per_unit: 1, on_store_failure: shut", "expected one of open"),
    ] {
        assert_refused(&document(&format!("- key: k\n  rate_limit: {{ {limit} }}")), 4, cause);
    }
}

#[test]
fn limits_that_share_permits_must_adapt_alike() {
    let rule = |key, more| {
        format!(
            "- {{ key: {key}, rate_limit: {{ algorithm: concurrency, limit: 9, hold: 1m, budget: b{more} }} }}\n"
        )
    };
    let rules = rule("k", ", adaptive: { latency: 1s }") + &rule("j", "");
    assert_refused(&document(&rules), 4, "give both `adaptive`");
}

#[test]
fn a_bad_rule_or_file_is_refused_with_its_line_and_cause() {
    for (rule, line, cause) in [
        ("- value: v", 3, "`key` is missing"),
        ("- key: k\n  cidr: 10.0.0.0/33", 4, "such as 10.0.0.0/8"),
        ("- key: k\n  regex: 'a)|(b'", 4, "unopened group"),
        ("- key: k\n  regex: a\n  value: a", 3, "only one of"),
        ("- key: k\n  share_threshold: true", 3, "needs a pattern"),
        ("- key: k\n  shadow_mode: maybe", 4, "true or false"),
        ("- key: k\n  policy: logn\npolicies:\n  login: { unit: day }", 4, "did you mean `login`?"),
        ("- key: k\n  burst: 2", 4, "belongs in a rate_limit"),
        ("- key: k\n  headers: [draft_7]", 4, "draft_"),
        ("- key: k\n  headers: [x_ratelimit, x_ratelimit_epoch]", 4, "choose one"),
        ("- key: k\n\tvalue: v", 4, "has a tab"),
        ("- key: k\n  rate_limits: [{ unit: day }, { unit: day }]", 3, "its own `budget` name"),
        ("  key: k", 2, "a list, with `-`"),
        ("- &a { key: k }\n- &a { key: j }\n- &b { key: i }\n- *a", 4, "anchor"),
    ] {
        assert_refused(&document(rule), line, cause);
    }
    assert_refused("# nothing\n", 1, "empty");
    assert_refused("descriptors: []", 1, "`domain` is missing");
    let nested = |depth| "[{ key: k, descriptors: ".repeat(depth) + "[]" + &" }]".repeat(depth);
    assert!(compile(&document(&format!("  {}", nested(32)))).is_ok());
    assert_refused(&document(&format!("  {}", nested(33))), 3, "32 levels");
    assert_refused(&document(&format!("  {}", "[".repeat(1_000_000))), 3, "deep");
}

#[test]
fn text_that_looks_like_an_anchor_or_a_bracket_is_text() {
    let rule =
        |n| format!("- key: k{n} &b # : &a [\n  regex: a\\[\n  metadata: {{ m: ', &a [' }}\n");
    let text = document(&(0..300).map(rule).collect::<String>());
    compile(&format!("{text}- &a {{ key: a }}\n---\n{}", document("- &a { key: b }"))).unwrap();
}

#[test]
fn an_alias_bomb_is_refused() {
    let level = |n| format!("    l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(9));
    let bomb: String = (1..12).map(level).collect();
    let problem = compile(&document(&format!("- key: k\n  metadata:\n    l0: &l0 x\n{bomb}")));
    assert!(problem.unwrap_err().cause.contains("aliases expand"));
}

#[test]
fn surprises_load_with_a_warning() {
    for (limit, cause) in [
        ("algorithm: gcra, limit: 5, per: 1s", "traffic at its limit is uneven"),
        ("algorithm: sliding_counter, limit: 2, per: 1s", "half of even traffic"),
        ("algorithm: token_bucket, limit: 5, per: 1s, charge: always", "overloaded"),
        ("unit: hour, requests_per_unit: 1, block: [1d, 7d]", "raise `forgive`"),
        ("unit: hour", "denies everything"),
        ("unit: hour, requests_per_unit: 1, requests_per_unit: 2", "given again"),
        ("unit: hour, requests_per_unit: 1, detailed_metric: true", "no effect"),
    ] {
        let warnings = rules(&format!("- key: k\n  rate_limit: {{ {limit} }}")).warnings;
        assert!(matches!(&warnings[..], [one] if one.cause.contains(cause)), "{warnings:?}");
    }
}

#[test]
fn what_can_never_take_effect_loads_with_a_warning() {
    for (text, line, cause) in [
        (
            "- { key: k, value: 'a*' }\n- { key: k, value: 'ab*c' }",
            4,
            "`k=a*` at p.yaml:3 takes every value",
        ),
        (
            "- { key: k, rate_limit: { algorithm: token_bucket, limit: 9, per: 1s, fair: k, budget: b } }\n\
             - { key: k, value: v, rate_limit: { algorithm: token_bucket, limit: 9, per: 1s, fair: k } }",
            4,
            "add `budget: b`",
        ),
        ("- { key: k }\n- { key: k, regex: '.*' }", 3, "`k` can never match"),
        (
            "- key: j\n  descriptors:\n  - { key: k, value: '*' }\n  - { key: k, regex: a }",
            6,
            "can never match",
        ),
        ("- key: k\n  rate_limit:", 4, "limits nothing"),
        (
            "- { key: k, rate_limit: { unit: day, requests_per_unit: 5, cost: 6 } }",
            3,
            "every call is denied",
        ),
        ("- { key: penstock.settle }", 3, "settles reservations"),
        (
            "- { key: k, rate_limit: { unlimited: true, replaces: [{ name: x }] } }",
            3,
            "`replaces` names \"x\"",
        ),
    ] {
        let warnings = rules(text).warnings;
        assert!(
            matches!(&warnings[..], [one] if one.origin.line == line && one.cause.contains(cause)),
            "{warnings:?}"
        );
    }
    assert_eq!(
        rules("- { key: k, value: 'ab*' }\n- { key: k, value: 'a*' }\n- { key: k }").warnings,
        []
    );
}
