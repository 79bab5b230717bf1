//! Tests of calendar windows and billing dates, on memory and Redis.

use fastrand::Rng;
use jiff::{Timestamp, civil::date};

use super::algorithm::Calendar;
use crate::{
    features::{
        overrides::{Edit, Grant},
        pricing::tests::{reserve, used},
    },
    limiter::{
        testing::{Rig, request},
        tests::one_limit,
    },
    policy::Naming,
    store::StoreId,
    time::{Clock, Micros, YEAR, format_span},
};

async fn anchored(calendar: &str) -> Rig {
    let limit = format!("algorithm: fixed_window, limit: 1, {calendar}, anchor: {{ key: since }}");
    Rig::start(&format!(
        "- {{ key: k, descriptors: [{{ key: since, rate_limit: {{ {limit} }} }}] }}"
    ))
    .await
}

fn moment(text: &str) -> Micros {
    text.parse::<Timestamp>().unwrap().as_microsecond() as Micros
}

impl Rig {
    /// Spends the budget at `start`, and asserts that it stays spent until `end`.
    async fn expect_window(&self, call: &str, start: Micros, end: Micros) {
        self.clock.set(start);
        assert_eq!(self.ask(&request(call)).await, "ok 0", "{call} at {start}");
        let retry = format!("retry {}", format_span(end - start));
        assert_eq!(self.ask(&request(call)).await, retry, "{call} at {start}");
    }
}

#[tokio::test]
async fn the_31st_falls_on_the_last_day_and_returns_however_it_is_spelt() {
    let rig = anchored("calendar: month, timezone: Asia/Tokyo").await;
    let spellings =
        ["2026-01-31", "20260131", "2026-01-31T00:00", "2026-01-30T15:00:00Z", "1769785200"];
    let starts =
        ["2072-01-31", "2072-02-29", "2072-03-31", "2072-04-30", "2072-05-31", "2072-06-30"];
    let starts = starts.map(|day| moment(&format!("{day}T00:00+09:00")));
    for (since, window) in spellings.iter().zip(starts.windows(2)) {
        rig.expect_window(&format!("k,since={since}"), window[0], window[1]).await;
    }
}

#[tokio::test]
async fn a_billing_date_may_be_in_unix_milliseconds() {
    let rig = anchored("calendar: month").await;
    let (start, end) = (moment("2072-03-11T00:00Z"), moment("2072-03-30T15:00Z"));
    rig.expect_window("k,since=1769785200000", start, end).await;
}

#[tokio::test]
async fn a_changed_anchor_waits_for_the_open_window_and_an_unreadable_one_is_counted() {
    let rig = anchored("calendar: month").await;
    let day = |day: &str| moment(&format!("2072-{day}T00:00Z"));
    rig.expect_window("k,since=2026-01-10", day("03-11"), day("04-10")).await;
    rig.clock.set(day("03-21"));
    assert_eq!(rig.ask(&request("k,since=2026-01-20")).await, "retry 20d");
    rig.expect_window("k,since=2026-01-20", day("04-10"), day("04-20")).await;
    // Neither a bare year nor an ambiguous date is a valid anchor.
    rig.expect_window("k,since=2026", day("04-20"), day("05-01")).await;
    rig.expect_window("k,since=01/02/2026", day("05-01"), day("06-01")).await;
    assert_eq!(rig.metric(r#"penstock_unreadable_anchors_total{domain="test"}"#), Some(4.0));
}

#[tokio::test]
async fn a_settle_that_opens_the_next_window_ends_it_on_the_customers_date() {
    let (rig, call) = (anchored("calendar: month, hold: 1h").await, "k,since=2026-01-10");
    for limiter in &rig.limiters {
        rig.clock.set(moment("2072-03-09T23:59Z"));
        let id = reserve(limiter, call).await;
        rig.clock.set(moment("2072-03-10T00:01Z"));
        limiter.settle_state(id.as_bytes(), Some(8).into()).await.unwrap();
        rig.clock.set(moment("2072-04-09T23:59Z"));
        assert_eq!(used(limiter, call).await, [7]);
    }
}

#[tokio::test]
async fn over_ten_years_windows_meet_exactly_and_both_stores_keep_to_them() {
    let rng = &mut Rng::with_seed(1);
    for zone in
        ["UTC", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "Pacific/Apia"]
    {
        for (unit, count) in [("day", 3652), ("week", 521), ("month", 120), ("year", 10)] {
            let rig = anchored(&format!("calendar: {unit}, timezone: {zone}")).await;
            // Late in the month, and at an hour that clocks skip or repeat.
            let anchor = date(2028, [1, 2, 8][rng.usize(..3)], 29).at(rng.i8(0..3), 30, 0, 0);
            let anchor = anchor.saturating_add(jiff::Span::new().days(rng.i8(0..3))).to_string();
            let calendar = Calendar::parse(&format!("{unit} in {zone}")).unwrap();
            let calendar = calendar.anchored_at(anchor.as_bytes()).unwrap();
            // The first decade includes a day that Samoa skipped. It is not run on the stores, since Redis
            // would expire its keys.
            for first in [35 * YEAR, Clock::MANUAL_START] {
                let start = calendar.window(first).end;
                let mut at = start;
                for _ in 0..count {
                    let window = calendar.window(at);
                    assert!(window.start == at && window.end > at, "{anchor} in {zone} at {at}");
                    for inside in [rng.u64(window.clone()), window.end - 1] {
                        assert_eq!(calendar.window(inside), window, "{anchor} in {zone}");
                    }
                    let is_odd = window.end - at != calendar.period();
                    if first == Clock::MANUAL_START && (is_odd || rng.u8(..64) == 0) {
                        rig.expect_window(&format!("k,since={anchor}"), at, window.end).await;
                    }
                    at = window.end;
                }
                assert!((at - start).abs_diff(10 * YEAR) < YEAR / 50, "{anchor} in {zone}");
            }
        }
    }
}

#[tokio::test]
async fn a_grant_lasts_until_the_window_that_is_open_ends() {
    let (rig, call) = (anchored("calendar: month").await, "k,since=2026-01-20");
    rig.expect_window(
        "k,since=2026-01-10",
        moment("2072-03-11T00:00Z"),
        moment("2072-04-10T00:00Z"),
    )
    .await;
    for limiter in &rig.limiters {
        let (rules, entries) = (limiter.shared.rules(), crate::policy::testing::entries(call));
        let target = rules.policy.target("test", entries, "", Naming::Either).unwrap();
        let ends = limiter.open_window(&rules, &target).await.unwrap().ends.unwrap();
        let key = Grant::key(target.budget(), "order");
        let allowance = Grant { amount: 5, ends, made_at: None }.allowance();
        limiter.overrides.of(StoreId::DEFAULT).edit(key, Edit::Set(allowance, b"")).await.unwrap();
    }
    rig.clock.set(moment("2072-04-09T23:59:59Z"));
    assert_eq!(rig.ask(&request(call)).await, "ok 4");
    rig.expect_window(call, moment("2072-04-10T00:00Z"), moment("2072-04-20T00:00Z")).await;
}

impl Rig {
    fn at_utc(&self, moment: &str) {
        self.clock.set(moment.parse::<jiff::Timestamp>().unwrap().as_microsecond() as Micros);
    }
}

#[tokio::test]
async fn calendar_windows_end_at_local_midnight() {
    for (calendar, spent_at, told, refilled_at) in [
        ("month", "2071-01-31T23:59:00Z", "retry 1m", "2071-02-01T00:00:00Z"),
        ("month", "2072-02-28T23:59:00Z", "retry 1441m", "2072-03-01T00:00:00Z"),
        ("month", "2071-03-01T00:00:00Z", "retry 31d", "2071-04-01T00:00:00Z"),
        ("year", "2072-01-01T00:00:00Z", "retry 366d", "2073-01-01T00:00:00Z"),
        ("week", "2071-01-04T23:00:00Z", "retry 1h", "2071-01-05T00:00:00Z"),
        (
            "day, timezone: Europe/Paris",
            "2071-03-28T23:00:00Z",
            "retry 23h",
            "2071-03-29T22:00:00Z",
        ),
        (
            "day, timezone: europe/paris",
            "2071-10-24T22:00:00Z",
            "retry 25h",
            "2071-10-25T23:00:00Z",
        ),
        (
            "month, timezone: Asia/Kolkata",
            "2071-01-31T18:29:00Z",
            "retry 1m",
            "2071-01-31T18:30:00Z",
        ),
        // Here the clocks jump over midnight.
        (
            "day, timezone: America/Havana",
            "2071-03-07T05:00:00Z",
            "retry 1d",
            "2071-03-08T05:00:00Z",
        ),
    ] {
        let rig =
            one_limit(&format!("algorithm: fixed_window, limit: 2, calendar: {calendar}")).await;
        rig.at_utc(spent_at);
        assert_eq!(rig.admitted("k", 2).await, 2);
        assert_eq!(rig.ask(&request("k")).await, told, "{calendar} at {spent_at}");
        rig.at_utc(refilled_at);
        assert_eq!(rig.admitted("k", 3).await, 2, "{calendar} at {refilled_at}");
    }
}
