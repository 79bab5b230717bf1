//! Tests of which rule a path matches.

use crate::policy::{
    Entry, PolicySet,
    testing::{compile, document, entries},
};

const LIMIT: &str = "rate_limit: { unit: day, requests_per_unit: 1 }";
const UNLIMITED: &str = "rate_limit: { unlimited: true }";

fn policy(rules: &str, options: &str) -> PolicySet {
    compile(&document(&format!("{rules}\nkeys: {{ p: {{ type: path, {options} }} }}"))).unwrap()
}

fn respelt(policy: &PolicySet, descriptor: &str) -> Vec<Entry> {
    let mut entries = entries(descriptor);
    policy.domains()[0].keys.normalize(&mut entries);
    entries
}

/// Each case is a path and the label of the rule that it should match, or "" for no rule.
#[track_caller]
fn assert_reach(policy: &PolicySet, cases: &[(&str, &str)]) {
    for (path, label) in cases {
        let rule = policy.find(&policy.domains()[0], &respelt(policy, &format!("p={path}")));
        assert_eq!(rule.map_or("", |rule| &rule.label), *label, "{path}");
    }
}

#[test]
fn patterns_ignore_what_their_key_folds_alone_and_in_a_set() {
    for others in [0, 20] {
        // These patterns have no required literal, so the pattern set must run its DFA.
        let other = |count| format!("- {{ key: p, regex: '[0-9]{{{count}}}', {LIMIT} }}\n");
        let rules = (1..=others).map(other).collect::<String>()
            + &format!(
                "- {{ key: p, value: /Login/, {LIMIT} }}\n\
                 - {{ key: p, value: '/API/*', {LIMIT} }}\n\
                 - {{ key: p, regex: '/Users/[A-Z]+/', {LIMIT} }}\n\
                 - {{ key: p, value: '/cart;id=*', {LIMIT} }}\n\
                 - {{ key: p, value: '/*', {LIMIT} }}"
            );
        let users = "p~/Users/[A-Z]+/";
        assert_reach(
            &policy(&rules, ""),
            &[
                ("/LOGIN;a", "p=/login"),
                ("/api/x", "p=/api/*"),
                ("/api/", "p=/api/*"),
                ("/apiary", "p=/*"),
                ("/users/ada", users),
                ("/Users/ADA/", users),
                ("/cart;id=7", "p=/cart"),
                ("/carts", "p=/*"),
            ],
        );
        assert_reach(
            &policy(&rules, "exact: true"),
            &[
                ("//Login/", "p=/Login/"),
                ("/Login", "p=/*"),
                ("/API", "p=/*"),
                ("/Users/ADA/", users),
                ("/Users/ada/", "p=/*"),
            ],
        );
    }
}

#[test]
fn a_group_is_the_same_with_and_without_a_final_slash() {
    let policy = policy(&format!("- {{ key: p, regex: '/P/(?<id>[^/]+)/.*', {LIMIT} }}"), "");
    for path in ["p=/p/a/x", "p=/P/A/", "p=/p/a"] {
        let entry = &respelt(&policy, path)[0];
        assert_eq!(policy.rules[0].path[0].group("id", entry), Some(&b"a"[..]), "{path}");
    }
}

#[test]
fn a_path_that_servers_read_differently_is_read_as_the_one_with_a_limit() {
    let rules = format!(
        "- {{ key: p, value: /login, {LIMIT} }}\n- {{ key: p, value: '/search/*', {LIMIT} }}\n\
         - {{ key: p, value: '/*', {LIMIT} }}"
    );
    let policy = policy(&rules, "");
    for path in [
        "/login;%2F..%2Fx",
        "/x;%2F..%2Flogin",
        "/x/..;/login",
        "/login/..;/..",
        "/login/a%2Fb/..",
        "/login//..",
    ] {
        assert_eq!(respelt(&policy, &format!("p={path}"))[0].value, "/login", "{path}");
    }
    assert_reach(&policy, &[("/search/..%2F..%2Fx", "p=/search/*"), ("/a%2F..%2Fb", "p=/*")]);
}

#[test]
fn a_repaired_path_is_never_exempt() {
    let rules = format!(
        "- {{ key: p, value: /health, {UNLIMITED} }}\n- {{ key: p, value: /bare }}\n\
         - {{ key: p, value: /Docs/, {UNLIMITED} }}\n\
         - {{ key: p, value: '/static/*', {UNLIMITED} }}\n\
         - {{ key: p, regex: '/img/.*', {UNLIMITED} }}\n\
         - {{ key: p, value: /open, descriptors: [{{ key: user, {UNLIMITED} }}] }}\n\
         - {{ key: p, {LIMIT}, descriptors: [{{ key: user, {LIMIT} }}] }}"
    );
    let repaired = [
        ("//health", "p"),
        ("/admin/../health", "p"),
        ("/%68ealth", "p"),
        ("/health#/../admin", "p"),
        ("/static/..\\admin", "p"),
        ("/static/..%5cadmin", "p"),
        ("/admin/../bare", "p"),
        ("/admin/../bare,user=ada", "p,user"),
        ("/admin/../open,user=ada", "p,user"),
    ];
    let as_written = [
        ("/health?full", "p=/health"),
        ("/bare", ""),
        ("/static/Logo.PNG", "p=/static/*"),
        ("/img/A/", "p~/img/.*"),
        ("/open,user=ada", "p=/open,user"),
    ];
    let [folding, exact] = ["", "exact: true"].map(|options| policy(&rules, options));
    for policy in [&folding, &exact] {
        assert_reach(policy, &repaired);
        assert_reach(policy, &as_written);
    }
    assert_reach(
        &folding,
        &[
            ("/Docs/", "p=/docs"),
            ("/admin%2F..%2Fhealth", "p"),
            ("/static/..;/admin", "p"),
            ("/health;x", "p"),
            ("/HEALTH", "p"),
            ("/STATIC/a", "p"),
            ("/IMG/a", "p"),
        ],
    );
}

#[test]
fn the_trail_follows_a_repaired_path_past_its_exemption() {
    let health = format!("- {{ key: p, value: /health, {UNLIMITED} }}");
    let alone = policy(&health, "");
    let miss = alone.trail(b"test", &respelt(&alone, "p=//health")).miss.unwrap();
    assert!(miss.contains("does not match a path that had to be normalized"), "{miss}");
    let both = policy(&format!("{health}\n- {{ key: p, {LIMIT} }}"), "");
    let trail = both.trail(b"test", &respelt(&both, "p=//health"));
    assert_eq!((trail.steps[0].to_string(), trail.miss), ("p".into(), None));
}

#[test]
fn two_rules_that_fold_to_one_are_refused_with_the_way_out() {
    let rules = "- { key: p, value: /login }\n- { key: p, value: /Login/ }";
    let text = document(&format!("{rules}\nkeys: {{ p: {{ type: path }} }}"));
    let error = compile(&text).unwrap_err().to_string();
    assert!(error.starts_with("p.yaml:4: the rule \"p=/login\" is also at p.yaml:3: "), "{error}");
    assert!(error.contains("`exact: true`"), "{error}");
    assert!(compile(&text.replace("type: path", "type: path, exact: true")).is_ok());
}

#[test]
fn an_escape_takes_no_path_away_from_its_limit() {
    let rules = [
        "regex: '/projects/[^/]+/export'",
        "regex: '/m;v=[0-9]+'",
        "value: /café",
        "value: '/v1/*:run'",
    ];
    let rules = rules.map(|pattern| format!("- {{ key: p, {pattern}, {LIMIT} }}\n"));
    let policy = policy(&format!("{}- {{ key: p, value: '/*', {LIMIT} }}", rules.concat()), "");
    assert_reach(
        &policy,
        &[
            ("/projects/a%2fb/export", "p~/projects/[^/]+/export"),
            ("/M;v=1", "p~/m;v=[0-9]+"),
            ("/caf%c3%a9/", "p=/café"),
            ("/v1/m%3Arun", "p=/v1/*:run"),
        ],
    );
    // If no reading matches a rule more closely than the others, the most normalized one is used.
    assert_eq!(respelt(&policy, "p=/a%2Fb%40c;x")[0].value, "/a/b%40c");
}
