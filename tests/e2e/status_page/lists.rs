//! The lists of rules, callers and allowances.

use serde_json::json;

use super::*;
use crate::support::load::Load;

#[test]
fn callers_who_were_never_refused_are_listed_apart() {
    let rules = format!(
        "- {{ key: live, rate_limit: {{ {ONCE} }} }}\n- {{ key: trial, shadow_mode: true, rate_limit: {{ {ONCE} }} }}\n\
         - {{ key: small, quota_mode: true, rate_limit: {{ {ONCE} }} }}\n\
         - {{ key: large, quota_mode: true, rate_limit: {{ algorithm: sliding_log, limit: 10000000, per: 1d }} }}"
    );
    let server = Penstock::start(&rules, &[]);
    assert_eq!(
        ["live=a", "trial=a", "small=a large=a"].map(|call| server.admitted(call, 5)),
        [1, 5, 5]
    );
    let browser = open(&server);
    assert_eq!(browser.text("#denied tbody"), "live=a test 5 4");
    assert_eq!(browser.text("#waived tbody"), "small=a test 5 4 trial=a test 5 4");
    let _load =
        Load::start_within(1, server.address("grpc"), None, |_| "small=a large=a trial=a".into());
    browser.shows("#rules tr[data-key*=small]", r"quota.* 0 0 [\d.]*[1-9][\d.]* 0$");
    browser.shows("#rules tr[data-key*=trial]", r"shadow.* 0 0 [\d.]*[1-9][\d.]* 0$");

    let server = Penstock::start(&rules, &["--shadow"]);
    server.admitted("live=a", 3);
    let browser = open(&server);
    browser.shows("#alarms", "^Enforcement is off");
    browser.shows("#denied", "Nobody has been denied");
    browser.click("waived", "live=a");
    browser.shows("#explanation", "^Allowed under --shadow, though live would deny it");
}

#[test]
fn the_rule_that_is_busy_now_is_first_and_a_search_finds_any_row() {
    let rule = |number| format!("- {{ key: k, value: v{number}, rate_limit: {{ {ONCE} }} }}\n");
    let rules = (0..230).map(rule).collect::<String>();
    let server = Penstock::start(&rules, &[]);
    for number in 0..11 {
        server.admitted(&format!("k=v{number}"), 30 - number);
    }
    let _load = Load::start_within(1, server.address("grpc"), None, |_| "k=v229*0".into());
    let browser = open(&server);
    browser.shows("#rules tbody tr", "^k=v229 .* peak");
    assert!(!browser.text("#denied").contains("k=v10"));
    browser.click("denied", "Show 1 more");
    browser.shows("#denied", "k=v10 test 20 19");
    browser.click("rules", "Show 90 more");
    browser.shows("#rules", "The first 100 of 230");
    browser.type_into("#search", "V217");
    browser.shows("#rules tbody", "^k=v217 [^=]*$");
    browser.shows("#denied", "Nothing matches the search");
}

#[test]
fn a_search_finds_a_caller_by_its_real_value() {
    let rules = format!(
        "- {{ key: api_key, redact: true, rate_limit: {{ {ONCE} }} }}\n- {{ key: ip, rate_limit: {{ {ONCE} }} }}\n\
         keys: {{ ip: {{ type: address }} }}"
    );
    let server = Penstock::start(&rules, &[]);
    for (call, times) in
        [("api_key=Hunter2", 2), ("api_key=other", 3), ("ip=2001:db8::7", 4), ("ip=x", 5)]
    {
        server.admitted(call, times);
    }
    let browser = open(&server);
    for (search, row) in [
        ("Hunter2", "^api_key=#[0-9a-f]+ test 2 1$"),
        ("api_key=other", "^api_key=#[0-9a-f]+ test 3 2$"),
        ("2001:DB8::7", "^ip=2001:db8::/64 test 4 3$"),
    ] {
        browser.type_into("#search", search);
        browser.shows("#denied tbody", row);
        browser.click("denied", "=");
        browser.shows("#explanation", "^Denied by .* 0 of 1 left");
    }
}

#[test]
fn overrides_are_listed_with_their_end_and_the_policys_number() {
    let rules = "\
- { key: org, rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d } }
- { key: api_key, redact: true, rate_limit: { algorithm: sliding_log, limit: 70, per: 1d } }";
    let server = Penstock::start(rules, &[]);
    let browser = open(&server);
    browser.shows("#overrides", "None is set");
    server.manage("override set test org=acme --limit 2500000 --ttl 30d").unwrap();
    server.manage("override set test api_key=hunter2 --limit 0").unwrap();
    browser.shows(
        "#overrides tbody",
        "^api_key=#[0-9a-f]+ test · api_key 0 policy: 70 never org=acme test · org 2,500,000 policy: 1,000 30 d$",
    );
    browser.click("overrides", "org=acme");
    browser.shows("#explanation", "overridden 2,500,000 of 2,500,000 left");
    explain(&browser, "orgg=acme");
    browser.shows("#explanation", "^No rule matches");

    server.manage("override set test org=globex --name org --owner --limit 70").unwrap();
    browser.shows("#overrides tbody", "org=globex .* whole budget");
    browser.click("overrides", "org=globex");
    browser.shows("#explanation", "overridden for its owner 70 of 70 left");
}

#[test]
fn rules_with_one_label_keep_their_own_rates_and_untracked_callers_are_called_that() {
    let rules = format!(
        "- {{ key: a, value: 'x,b', rate_limit: {{ {ONCE} }} }}\n\
         - {{ key: a, value: x, descriptors: [{{ key: b, rate_limit: {{ {ONCE} }} }}] }}"
    );
    let server = Penstock::start(&rules, &["--top-size", "0"]);
    let _load = Load::start_within(1, server.address("grpc"), None, |_| "a=x,b=y".into());
    let browser = open(&server);
    browser.shows("#rules tbody tr", "^a=x,b .*policy.yaml:4 .* peak");
    server.rewrite(&format!("{rules}\n- {{ key: c, rate_limit: {{ {ONCE} }} }}"));
    let text = browser.shows("#rules tbody", "policy.yaml:5");
    assert_eq!(text.matches("peak").count(), 1, "{text}");
    browser.shows("#rules tbody tr:nth-child(2)", "^a=x,b .*policy.yaml:3 .* 0 0 0 0$");
    browser.shows("#denied", "Callers are not tracked: --top-size is 0");
}

#[test]
fn a_selection_outlasts_the_refreshes() {
    let server = Penstock::start(&format!("- {{ key: k, rate_limit: {{ {ONCE} }} }}"), &[]);
    server.admitted("k=first", 2);
    let browser = open(&server);
    browser.run(
        "getSelection().selectAllChildren(document.querySelector('#denied tbody code'))",
        json!([]),
    );
    server.admitted("k=second", 9);
    browser.shows("#busiest tbody", "^k=second test 9");
    assert_eq!(browser.run("return getSelection().toString()", json!([])), "k=first");
    assert!(browser.text("#denied.paused").contains("k=first"));
    browser.run("getSelection().removeAllRanges()", json!([]));
    browser.shows("#denied tbody", "^k=second");
}
