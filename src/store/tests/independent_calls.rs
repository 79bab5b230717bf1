//! Tests of batches whose calls share no budget, which the Redis scripts decide on their fast paths.

use super::*;

/// A check that can be part of an independent call.
fn plain_check(rng: &mut Rng, rate: Rate) -> Check {
    let is_plain = |check: &Check| check.params.action != Action::Refund && !check.params.shadow;
    std::iter::repeat_with(|| random_check(rng, rate)).take(100).find(is_plain).unwrap()
}

#[tokio::test]
async fn independent_calls_of_any_width_answer_alike_under_one_limit_or_several() {
    let stores = StorePair::start().await;
    let (mut allowed, mut denied) = (0, 0);
    for seed in 0..150 {
        let (rng, mut now) = (&mut Rng::with_seed(seed), Clock::MANUAL_START);
        let small = std::iter::repeat_with(|| random_rate(rng));
        let rates: Vec<_> = small
            .filter(|rate| !rate.algorithm.kind().is_large())
            .take(1 + seed as usize % 3)
            .collect();
        for round in 0..20 {
            now += rng.u64(..rates[0].period / 4);
            stores.clock.set(now);
            let checks: Vec<_> = rates.iter().map(|&rate| plain_check(rng, rate)).collect();
            let (first, width) = (rng.usize(..3), rng.usize(1..=3));
            let call = |caller: u64| {
                let mut call = Call::default();
                for column in (first..first + width).map(|column| column % 3) {
                    let budget = key(100 * seed + 3 * caller + column as u64);
                    call.items.push(item(budget, checks[column % checks.len()]));
                }
                Arc::new(call)
            };
            let calls: Vec<_> = (0..rng.u64(1..6)).map(call).collect();
            for verdict in decide_alike(&stores, &calls, &format!("seed {seed}.{round}")).await {
                *if verdict.allowed { &mut allowed } else { &mut denied } += 1;
            }
        }
    }
    assert!(allowed > 1_000 && denied > 1_000, "{allowed} allowed and {denied} denied");
}

#[tokio::test]
async fn an_unreadable_key_keeps_the_rest_of_its_call_from_being_charged() {
    let stores = StorePair::start().await;
    let rate = Rate { algorithm: Algorithm::FixedWindow, limit: 10, period: HOUR };
    stores.remote.decide(&spend(0, &rate, 1)).await.unwrap();
    let name: String = stores.server.run("RANDOMKEY");
    stores.server.run::<()>(&format!("SET {name} something-else"));

    for budgets in [[0, 1, 2], [1, 0, 2], [1, 2, 0]] {
        let mut call = Call::default();
        call.items.extend(budgets.map(|number| spend(number, &rate, 1).items[0].clone()));
        let failure = stores.remote.decide(&Arc::new(call)).await.err();
        assert_eq!(failure, Some(Cause::Unreadable.not_run()));
        assert_eq!(stores.server.run::<u64>("DBSIZE"), 1);
    }
}
