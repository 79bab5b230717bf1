//! The explain box.

use serde_json::json;

use super::*;

#[test]
fn it_gives_the_verdict_and_the_retry_time_and_stays_fresh() {
    let rules = "\
- key: user
  rate_limits:
  - { name: roomy, algorithm: sliding_log, limit: 5000000, per: 7d }
  - { name: daily, algorithm: sliding_log, limit: 100, per: 1d }";
    let server = Penstock::start(rules, &[]);
    server.check("user=a*60");
    let browser = open(&server);
    explain(&browser, "user=a");
    browser.shows(
        "#explanation",
        r"^Allowed As of \d.* 5,000,000 .*4,999,940 of 5,000,000 left.*40 of 100 left",
    );
    browser.type_into("#cost", "50\n");
    browser.shows("#explanation", r"^Denied by daily: retry in (1 d|23 h 5\d min) .*Retry-After: 86\d\d\d.*denies a cost of 50");
    server.reset("user=a");
    browser.shows("#explanation", "^Allowed .*100 of 100 left");
    browser.type_into("#cost", "101\n");
    browser
        .shows("#explanation", "^Denied by daily: this call costs more than the limit ever allows");
    explain(&browser, "usr=a");
    browser.shows("#explanation", "did you mean `user`");

    let script = "return import('./format.js').then(({ span }) => arguments[0].map((one) => span(one).replaceAll('\\u00a0', ' ')))";
    let spans = browser.run(script, json!([[0, 0.2, 59.5, 149, 3599.1, 3601, 4620, 86401]]));
    assert_eq!(
        spans,
        json!(["0 s", "1 s", "1 min", "2 min 29 s", "1 h", "1 h 1 min", "1 h 17 min", "1 d 1 h"])
    );
}

#[test]
fn a_listed_caller_is_explained_in_one_click_or_the_page_says_why_not() {
    let deep = (0..10).rev().fold(format!("rate_limit: {{ {ONCE} }}"), |inner, level| {
        format!("descriptors: [{{ key: k{level}, {inner} }}]")
    });
    let server = Penstock::start(
        &format!(
            "- {{ key: user, rate_limit: {{ {ONCE} }} }}\n- {{ key: deep, {deep} }}\n\
             - {{ key: api_key, redact: true, rate_limit: {{ {ONCE} }} }}\n\
             - {{ key: ip, rate_limit: {{ {ONCE} }} }}\nkeys: {{ ip: {{ type: address }} }}"
        ),
        &[],
    );
    let long = "long".repeat(30);
    let values = [
        ("user", "Ada L"),
        ("user", "b,c=d"),
        ("user", r"e\,f\"),
        ("user", "<img/src=x>"),
        ("ip", "2001:db8::1"),
        ("user", &long),
        ("api_key", "hunter2"),
    ];
    for (key, value) in values {
        let body = json!({ "domain": "test", "descriptors": [{ "entries": [{ "key": key, "value": value }] }] });
        assert_eq!([(); 2].map(|()| server.post("/v1/check", &body).status), [200, 429]);
    }
    server.admitted(
        &(0..10).fold("deep=x".to_owned(), |text, level| format!("{text},k{level}=v")),
        2,
    );

    let browser = open(&server);
    for listed in
        ["user=Ada L", r"user=b\,c=d", r"user=e\\\,f\\", "user=<img/src=x>", "ip=2001:db8::/64"]
    {
        let denied = format!("^Denied by .* {} .*0 of 1 left", regex::escape(listed));
        browser.click("denied", listed);
        browser.shows("#explanation", &denied);
        explain(&browser, "user=other");
        browser.shows("#explanation", "^Allowed");
        explain(&browser, listed);
        browser.shows("#explanation", &denied);
    }
    for (listed, cause) in
        [("api_key=#", "redacts"), ("long…", "cut short"), (",… 3 more", "first entries")]
    {
        browser.click("denied", listed);
        let text =
            browser.shows("#explanation", &format!("^This caller cannot be looked up.*{cause}"));
        assert!(!text.contains("left"), "{text}");
    }
    assert_eq!(browser.run("return document.querySelectorAll('main img').length", json!([])), 0);
    assert!(!browser.text("body").contains("hunter2"));
}
