//! One customer's view, and the keyboard.

use serde_json::json;

use super::*;
use crate::support::{client::check_body, postgres::Postgres};

const TAB: char = '\u{e004}';
const ENTER: char = '\u{e007}';
const ESCAPE: char = '\u{e00c}';

const RULES: &str = "\
- key: plan
  descriptors:
  - { key: org, rate_limit: &plan { name: yearly, algorithm: fixed_window, limit: 1000, per: 365d, budget: b, by: [org], store: ledger } }
- key: plan
  value: pro
  descriptors:
  - { key: org, rate_limits: [{ <<: *plan, limit: 2000 }, { name: burst, algorithm: sliding_log, limit: 5000, per: 1d, by: [org] }] }
- { key: org, descriptors: [{ key: user, rate_limit: { name: seat, algorithm: sliding_log, limit: 5, per: 1d } }] }
- { key: api_key, rate_limit: { name: keyed, algorithm: fixed_window, limit: 50, per: 365d, store: ledger } }";

fn show(browser: &Browser, customer: &str) {
    browser.type_into("#domain", "test");
    browser.type_into("#descriptors", customer);
    browser.click("call", "Show the customer");
}

#[test]
fn it_shows_one_customers_limits_allowances_credit_and_latest_charges() {
    let postgres = Postgres::start();
    let server = Penstock::start(RULES, &[&format!("--store=ledger={}", postgres.url())]);
    let calls = (1..=12).map(|cost| format!("plan=pro,org=acme*{cost}"));
    for (number, call) in
        calls.chain(["plan=pro,org=acme2*9", "api_key=hunter2*7"].map(String::from)).enumerate()
    {
        let mut body = check_body("test", &call);
        body["requestId"] = format!("req-{}", number + 1).into();
        assert_eq!(server.post("/v1/check", body).status, 200);
    }
    for org in ["acme", "acme2"] {
        for command in [
            format!("grant test plan=pro,org={org} --name yearly --amount 100"),
            format!(
                "grant test plan=pro,org={org} --name yearly --amount 300 --expires never --id order-{org}"
            ),
            format!("override set test org={org},user=ada --limit 9"),
        ] {
            server.manage(&command).unwrap();
        }
    }
    server.manage("override set test api_key=hunter2 --limit 60").unwrap();

    let browser = open(&server);
    show(&browser, "org=acme");
    let limits = "^yearly 78 used; 2,022 of 2,100 left, by the limit that its latest call had; 300 of credit left; .* \
                  burst .* 4,922 of 5,000 left; .* seat is not shown.* Add user to see one.$";
    browser.shows("#customer-limits", limits);
    browser.shows("#customer-overrides tbody", "^org=acme,user=ada test · seat 9 policy: 5 never$");
    browser.shows("#customer-grants tbody", r"^plan=pro,org=acme test · yearly \+100 [^=]*$");
    browser.shows("#customer-credit tbody", "^order-acme yearly .* 300 of 300 never$");
    let charges = browser.shows(
        "#customer-charges tbody",
        "^plan=pro,org=acme yearly [^=]* req-12 12 settled .* req-3 3 settled$",
    );
    assert_eq!(charges.matches("req-").count(), 10);
    assert!(!browser.text("#customer").contains("acme2"));
    browser.assert_fits_a_desk_and_a_phone("customer");

    show(&browser, "plan=pro,org=acme");
    browser.shows("#customer-limits", "^yearly .* 2,022 of 2,100 left; 300 of credit left");
    show(&browser, "api_key=hunter2");
    browser
        .shows("#customer", "^api_key=#.* 53 of 60 left.* keyed 60 policy: 50 .* req-14 7 settled");
    assert!(!browser.text("#customer").contains("hunter2"));
    show(&browser, "orgg=acme");
    browser.shows("#customer", "^No limit in this domain counts by the keys of orgg=acme");
}

#[test]
fn the_keyboard_reaches_a_caller_its_answer_and_the_way_back() {
    let server = Penstock::start(&format!("- {{ key: user, rate_limit: {{ {ONCE} }} }}"), &[]);
    server.admitted("user=a", 2);
    let browser = open(&server);
    let focused = "const { id, innerText } = document.activeElement; return id || innerText";
    let focus = || browser.run(focused, json!([])).as_str().unwrap().to_owned();
    let tab_to = |wanted: &str| {
        let mut stops = (0..30).map(|_| (browser.press(&[TAB]), focus()).1);
        assert!(stops.any(|stop| stop == wanted), "Tab does not reach {wanted}");
    };
    tab_to("user=a");
    browser.press(&[' ']);
    browser.shows("#explanation", "^Denied by user");
    assert_eq!(focus(), "answer");
    browser.press(&[ESCAPE]);
    assert_eq!(focus(), "user=a");
    tab_to("show-customer");
    browser.press(&[ENTER]);
    browser.shows("#answer", "^user=a .* 0 of 1 left");
}
