//! Settles that come after later windows have drawn on the credit.

use super::{PREPAID, SMALL, in_march};
use crate::{features::credit::NEVER, limiter::tests::ledger::moment, time::MINUTE};

#[tokio::test]
async fn a_high_estimate_makes_the_next_window_spend_no_credit_that_lasts_longer() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, moment("04-02")).await;
    stage.give(PREPAID, "b", 100, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let high = stage.reserve(PREPAID, 100).await;
    stage.clock.set(moment("04-01") + MINUTE);
    stage.spend(PREPAID, 50).await;
    stage.settle(&high, 10).await;
    stage.clock.set(moment("04-03"));
    assert_eq!(stage.fates().await, [[60, 40, 0], [0, 0, 100]]);
}

#[tokio::test]
async fn a_late_settle_comes_before_the_calls_of_a_window_that_has_ended_too() {
    // A call in May moves April out of its budget's row.
    for has_call_in_may in [false, true] {
        let stage = in_march().await;
        stage.give(PREPAID, "a", 100, NEVER).await;
        stage.clock.set(moment("04-01") - MINUTE);
        let of_march = stage.reserve(PREPAID, 10).await;
        stage.clock.set(moment("04-30"));
        let of_april = stage.reserve(PREPAID, 90).await;
        stage.clock.set(moment("05-01") + MINUTE);
        if has_call_in_may {
            stage.spend(SMALL, 1).await;
        }
        stage.settle(&of_march, 60).await;
        stage.settle(&of_april, 10).await;
        assert_eq!(stage.window(moment("03-20")).await, [60, 60, 30]);
        assert_eq!(stage.window(moment("04-20")).await, [10, 10, 30]);
    }
}

#[tokio::test]
async fn a_late_refund_pays_for_the_overrun_of_a_window_that_has_ended_too() {
    let stage = in_march().await;
    stage.give(PREPAID, "a", 100, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let high = stage.reserve(PREPAID, 90).await;
    stage.clock.set(moment("04-30"));
    stage.settle(&stage.reserve(PREPAID, 10).await, 50).await;
    stage.clock.set(moment("05-01") + MINUTE);
    stage.settle(&high, 20).await;
    assert_eq!(stage.window(moment("04-20")).await, [50, 50, 30]);
}

#[tokio::test]
async fn a_late_settle_keeps_the_limit_that_its_check_saw() {
    let stage = in_march().await;
    stage.give(SMALL, "a", 500, NEVER).await;
    stage.clock.set(moment("04-01") - MINUTE);
    let open = stage.reserve("plan=large,org=a", 10).await;
    stage.spend(SMALL, 1).await;
    stage.clock.set(moment("04-01") + MINUTE);
    stage.settle(&open, 400).await;
    assert_eq!(stage.window(moment("03-20")).await, [401, 0, 500]);
}
