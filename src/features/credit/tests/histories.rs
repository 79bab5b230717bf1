//! Seeded histories of grants, calls and late settles, held to a model that knows only the final costs.

use fastrand::Rng;

use super::{SMALL, in_march};
use crate::{
    features::credit::NEVER,
    limiter::tests::ledger::moment,
    time::{DAY, HOUR, Micros},
};

const LIMIT: u64 = 100;
const MONTH_ENDS: [&str; 4] = ["04-01", "05-01", "06-01", "07-01"];

/// Spends each call's final cost at the time of its check. Returns what is spent of each grant.
fn spent_by_model(calls: &[(Micros, u64)], grants: &[(u64, Micros)]) -> Vec<u64> {
    let (mut spent, mut own) = (vec![0; grants.len()], [0; MONTH_ENDS.len()]);
    for &(at, cost) in calls {
        let own = &mut own[MONTH_ENDS.iter().position(|end| at < moment(end)).unwrap()];
        let mut rest = cost - cost.min(LIMIT - *own);
        *own += cost - rest;
        for (spent, (amount, _)) in spent.iter_mut().zip(grants).filter(|(_, grant)| at < grant.1) {
            let taken = rest.min(amount - *spent);
            (*spent, rest) = (*spent + taken, rest - taken);
        }
        assert_eq!(rest, 0);
    }
    spent
}

/// The last grant is ample, so no call is denied. The first is too, until it expires.
#[tokio::test]
async fn estimates_and_the_order_of_settles_do_not_change_what_is_spent() {
    let stage = in_march().await;
    for seed in 0..12 {
        let (rng, whose) = (&mut Rng::with_seed(seed), SMALL.replace("=a", &format!("={seed}")));
        stage.clock.set(moment("03-25"));
        let grants = [(1_000_000, moment("04-01") + rng.u64(..40 * DAY)), (1_000_000, NEVER)];
        for (number, (amount, expires)) in grants.into_iter().enumerate() {
            stage.give(&whose, &format!("{seed:02}.{number}"), amount, expires).await;
        }
        let (mut calls, mut open) = (Vec::new(), Vec::new());
        for _ in 0..60 {
            stage.clock.set(stage.clock.now() + rng.u64(..40 * HOUR));
            // An estimate is never too low here, so that no settle takes the last of a limit out of turn.
            let cost = rng.u64(..15);
            open.push((stage.reserve(&whose, cost + rng.u64(1..60)).await, cost));
            calls.push((stage.clock.now(), cost));
            // None stays open for so long that it can no longer be settled.
            let is_clearing = calls.len() % 20 == 0;
            while !open.is_empty() && (is_clearing || rng.u8(..5) < 2) {
                let (id, cost) = open.swap_remove(rng.usize(..open.len()));
                stage.settle(&id, cost).await;
            }
        }
        let all = stage.grants().await;
        let spent: Vec<_> = all[all.len() - 2..].iter().map(|grant| grant.spent).collect();
        assert_eq!(spent, spent_by_model(&calls, &grants), "seed {seed}");
    }
}

#[tokio::test]
async fn what_the_grants_have_lost_is_what_the_windows_have_drawn() {
    let stage = in_march().await;
    let (rng, plans) = (&mut Rng::with_seed(1), ["prepaid", "small", "large"]);
    let (mut open, mut granted) = (Vec::new(), 0);
    for step in 0..1_500 {
        stage.clock.set(stage.clock.now() + rng.u64(..3 * HOUR));
        let whose = format!("plan={},org={}", plans[rng.usize(..3)], rng.u8(..2));
        match rng.u8(..12) {
            0 => {
                let expires =
                    if rng.bool() { NEVER } else { stage.clock.now() + rng.u64(1..9 * DAY) };
                let amount = rng.u64(1..300);
                stage.give(&whose, &step.to_string(), amount, expires).await;
                granted += amount;
            }
            1 => drop(stage.read(&format!("{whose}*-{}", rng.u64(1..40))).await),
            2..6 if !open.is_empty() => {
                let id: String = open.swap_remove(rng.usize(..open.len()));
                stage.settle(&id, rng.u64(..120)).await;
            }
            _ => {
                let (limiter, cost) = (&stage.replicas[step % 2], rng.u64(1..60));
                let call = crate::limiter::testing::request(&format!("{whose}*{cost} {whose}*1"));
                open.extend(
                    limiter.decide(&limiter.shared.rules(), &call).await.unwrap().reservation,
                );
            }
        }
    }
    let fates = stage.fates().await;
    let [spent, expired, left] =
        [0, 1, 2].map(|part| fates.iter().map(|fate| fate[part]).sum::<u64>());
    let windows =
        r#"SELECT sum(credit_used), bool_and(credit_used <= used) FROM "a ""test""".usage"#;
    assert_eq!(stage.server.run(windows), format!("{spent}|t"));
    assert_eq!(spent + expired + left, granted);
    assert!(spent > 0 && expired > 0, "{spent} spent and {expired} expired");
}
