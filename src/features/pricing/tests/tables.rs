//! Price tables, on memory and Redis.

use num_bigint::BigInt;
use num_rational::BigRational;

use super::{actual, reserve, used};
use crate::{
    features::reservations::SettleState::Settled,
    limiter::{
        testing::{Rig, request, total},
        tests::outcome,
    },
    policy::testing::{compile, document},
    time::{Clock, DAY},
};

const LIMIT: &str =
    "algorithm: fixed_window, limit: 1000000000000, per: 365d, hold: 7d, prices: t, by: []";

fn with_rows(limit: &str, rows: &str) -> String {
    format!(
        "- {{ key: model, rate_limit: {{ {limit} }} }}\nprices:\n  t:\n    key: model\n    rows:\n{rows}"
    )
}

/// The date so many days after the tests' clock starts.
fn day(number: u64) -> String {
    let time = jiff::Timestamp::from_microsecond((Clock::MANUAL_START + number * DAY) as i64);
    time.unwrap().to_string()[..10].to_owned()
}

#[tokio::test]
async fn tiers_discounts_and_a_change_in_mid_call_match_exact_rationals() {
    let rng = &mut fastrand::Rng::with_seed(29);
    // For each day and tier, the weights of `in`, `cached` and `out` as digits and a negative power of ten.
    let mut weight = |sign: i64| (sign * rng.i64(1..100_000_000), rng.u32(5..=12));
    let weights = [(); 20].map(|()| [(); 3].map(|()| [weight(1), weight(-1), weight(1)]));
    let thresholds = [None, Some(1_000), Some(200_000)];
    let mut rows = String::new();
    for (number, tiers) in (0..).zip(&weights) {
        for (threshold, tier) in thresholds.iter().zip(tiers).rev() {
            let [input, cached, out] = tier.map(|(digits, places)| format!("{digits}e-{places}"));
            let above =
                threshold.map(|least| format!("above: {{ in: {least} }},")).unwrap_or_default();
            let from = day(number);
            rows += &format!(
                "    - {{ value: m, from: {from}, {above} cost: {{ in: {input}, cached: {cached}, out: {out} }} }}\n"
            );
        }
    }
    let exact = |number: usize, amounts: [u64; 3]| -> u64 {
        let tier =
            thresholds.iter().rposition(|least| least.is_none_or(|least| amounts[0] > least));
        let term = |(&(digits, places), amount): (&(i64, u32), u64)| {
            BigRational::new(BigInt::from(digits) * amount, BigInt::from(10).pow(places))
        };
        let sum: BigRational = weights[number][tier.unwrap()].iter().zip(amounts).map(term).sum();
        sum.ceil().to_integer().max(0.into()).try_into().unwrap()
    };
    let rig = Rig::start(&with_rows(LIMIT, &rows)).await;
    let mut amounts = || {
        let input = [999, 1_000, 1_001, 200_000, 200_001, rng.u64(..400_000)][rng.usize(..6)];
        [input, rng.u64(..=input), rng.u64(..5_000)]
    };
    let (mut bill, mut open) = (0, Vec::new());
    for number in 0..weights.len() {
        rig.at(&format!("{number}d"));
        // Yesterday's calls are settled today, at yesterday's prices. `cached` keeps its estimate.
        for (ids, estimate) in std::mem::take(&mut open) {
            let ([input, _, out], [_, cached, _]): ([u64; 3], [u64; 3]) = (amounts(), estimate);
            rig.settle_all(ids, actual(None, &[("in", input), ("out", out)])).await;
            bill = bill + exact(number - 1, [input, cached, out]) - exact(number - 1, estimate);
        }
        for _ in 0..10 {
            let estimate @ [input, cached, out] = amounts();
            let call = format!(
                "model=m penstock.amount=in*{input} penstock.amount=cached*{cached} penstock.amount=out*{out}"
            );
            open.push((rig.reserve_all(&request(&call), 1).await, estimate));
            bill += exact(number, estimate);
        }
        for limiter in &rig.limiters {
            assert_eq!(used(limiter, "model=m").await, [bill], "day {number}");
        }
    }
}

#[tokio::test]
async fn a_value_with_no_row_is_denied_and_charges_nothing_even_without_the_store() {
    let rows = format!(
        "    - {{ value: m, cost: {{ a: 1 }} }}\n    - {{ value: soon, from: {}, cost: {{ a: 2 }} }}",
        day(1)
    );
    let mut rig = Rig::start(&with_rows(&format!("{LIMIT}, on_store_failure: open"), &rows)).await;
    for limiter in &rig.limiters {
        reserve(limiter, "model=m penstock.amount=a*5").await;
        for call in ["model=x", "model=soon", "model=m model=x model=y", "model=x*-1"] {
            let (rules, call) =
                (limiter.shared.rules(), request(&format!("{call} penstock.amount=a*3")));
            let decision = limiter.decide(&rules, &call).await.unwrap();
            assert_eq!(decision.denying_limit().unwrap().shortage(), Some("no_price"));
            assert_eq!(outcome(limiter, &call).await, "never");
        }
        assert_eq!(used(limiter, "model=x").await, [5]);
    }
    rig.at("1d");
    for limiter in &rig.limiters {
        reserve(limiter, "model=soon penstock.amount=a*5").await;
        assert_eq!(used(limiter, "model=m").await, [15]);
        limiter.reset(&limiter.shared.rules(), &request("model=x")).await.unwrap();
        assert_eq!(used(limiter, "model=m").await, [0]);
    }
    rig.stop_redis().await;
    assert!(!outcome(&rig.limiters[1], &request("model=z")).await.starts_with("ok"));
}

#[tokio::test]
async fn a_free_row_passes_a_spent_budget_and_a_row_with_no_value_prices_the_rest() {
    let rows = "    - { value: Local, cost: {} }\n    - { cost: { a: 10 } }\nkeys: { model: { type: caseless } }";
    let rig = Rig::start(&with_rows(&LIMIT.replace("1000000000000", "10"), rows)).await;
    for limiter in &rig.limiters {
        reserve(limiter, "model=other penstock.amount=a*1").await;
        let id = reserve(limiter, "model=LOCAL penstock.amount=a*100").await;
        assert_eq!(
            limiter.settle_state(id.as_bytes(), actual(Some(9), &[("a", 500)])).await,
            Ok(Settled)
        );
        assert_eq!(used(limiter, "model=other").await, [10]);
        assert_eq!(total(limiter, "penstock_unpriced_amounts_total"), 0);
    }
}

#[tokio::test]
async fn a_shadow_with_no_price_denies_nothing() {
    let rig = Rig::start(&with_rows(
        &format!("{LIMIT}, shadow_mode: true"),
        "    - { value: m, cost: { a: 1 } }",
    ))
    .await;
    for limiter in &rig.limiters {
        let rules = limiter.shared.rules();
        let decision =
            limiter.decide(&rules, &request("model=x penstock.amount=a*5")).await.unwrap();
        assert!(
            decision.allowed && !decision.limits[0].reading.fits && decision.reservation.is_none()
        );
    }
}

#[test]
fn a_bad_table_is_refused_with_its_file_and_line() {
    let refusal = |text: &str| compile(&document(text)).unwrap_err().to_string();
    for (row, cause) in [
        ("value: n", "needs a `cost`"),
        ("value: m, cost: { a: 2 }", "the row at p.yaml:8 has the same"),
        ("value: n, cost: { a: $2 }", "`a` must be a number"),
        ("value: n, cost: { a: 1e-13 }", "12 decimal places"),
        ("value: n, cost: { a: 2e12 }", "`a` must be a number"),
        ("value: n, cost: { a: -1, b: 0 }", "needs a positive one"),
        ("value: 'n*', cost: {}", "one exact value"),
        ("value: , cost: {}", "one exact value"),
        ("value: m, from: 01/02/2027, cost: {}", "must be a date"),
        ("value: m, from: 2027-02-30, cost: {}", "must be a date"),
        ("value: m, from: , cost: {}", "must be a date"),
        ("value: n, above: { a: 5 }, cost: {}", "smaller calls have no price"),
        ("value: m, above: { a: 200k }, cost: {}", "a whole number"),
        ("value: m, above: { a: 5, b: 5 }, cost: {}", "names one amount"),
        ("value: m, above: { b: 5 }, cost: {}", "all must go by one amount"),
        ("model: n, cost: {}", "unknown key"),
    ] {
        let rows = format!(
            "    - {{ value: m, cost: {{ a: 1 }} }}\n    - {{ value: m, above: {{ a: 9 }}, cost: {{}} }}\n    - {{ {row} }}"
        );
        let error = refusal(&with_rows(LIMIT, &rows));
        assert!(error.starts_with("p.yaml:10: ") && error.contains(cause), "{row}: {error}");
    }
    let good = with_rows(LIMIT, "    - { cost: { a: 1 } }");
    for (from, to, line, cause) in [
        ("prices: t,", "prices: u,", 3, "no price table \"u\""),
        ("prices: t,", "prices: t, cost: 1,", 3, "not both"),
        ("    key: model", "    key: modle", 3, "not a key of the rule"),
        (
            "algorithm: fixed_window, limit: 1000000000000, per: 365d",
            "algorithm: concurrency, limit: 1",
            3,
            "limits a rate",
        ),
        ("    key: model\n", "", 5, "needs a `key`"),
        ("{ a: 1 }", "{}", 5, "price some amount"),
    ] {
        let error = refusal(&good.replace(from, to));
        assert!(
            error.starts_with(&format!("p.yaml:{line}: ")) && error.contains(cause),
            "{to}: {error}"
        );
    }
}
