//! Tests that Redis and PostgreSQL answer as the memory store does, and that each store keeps its bounds.

pub mod features;
mod independent_calls;
mod large_states;

use std::{num::NonZeroU16, sync::Arc};

use fastrand::Rng;
use futures_util::future::join_all;

use super::{testing::StorePair, *};
use crate::{
    algorithm::{
        Action, Algorithm, Check, Demand, Kind, Params, Rate, Reading,
        testing::{demand, random_limit, random_rate},
    },
    features::blocks::{BlockCheck, Schedule},
    policy::BudgetKey,
    time::{Clock, HOUR, MINUTE, SECOND},
};

const ALGORITHMS: [Algorithm; 4] = [
    Algorithm::FixedWindow,
    Algorithm::SlidingCounter,
    Algorithm::TokenBucket { burst: None },
    Algorithm::SlidingLog,
];

fn key(number: u64) -> BudgetKey {
    let hash: [u8; 32] = blake3::hash(&number.to_le_bytes()).into();
    BudgetKey::new(std::array::from_fn(|index| hash[index]), 0)
}

fn item(key: BudgetKey, check: Check) -> Item {
    Item { check, ..Item::new(StoreId::DEFAULT, key, check.params) }
}

fn readings(verdict: &Verdict) -> Vec<Reading> {
    verdict.outcomes.iter().map(|outcome| outcome.reading).collect()
}

fn single(number: u64, rate: &Rate, demand: Demand) -> Arc<Call> {
    Call::single(item(key(number), Params::new(rate, demand).into()))
}

fn spend(number: u64, rate: &Rate, cost: u64) -> Arc<Call> {
    single(number, rate, demand(Action::ChargeAdmitted, cost))
}

/// Sends the calls to the remote store as one batch and to memory one by one, and compares the answers.
async fn decide_alike<Server>(
    stores: &StorePair<Server>,
    calls: &[Arc<Call>],
    case: &str,
) -> Vec<Verdict> {
    let answers = join_all(calls.iter().map(|call| stores.remote.decide(call))).await;
    let compare = |(call, answer): (&Arc<Call>, Result<Verdict, _>)| {
        let expected = stores.memory.decide_now(call);
        let answer = answer.map(|verdict| (verdict.allowed, readings(&verdict)));
        assert_eq!(answer, Ok((expected.allowed, readings(&expected))), "{case}: {call:#?}");
        expected
    };
    calls.iter().zip(answers).map(compare).collect()
}

fn random_check(rng: &mut Rng, mut rate: Rate) -> Check {
    match rng.u8(..24) {
        0 => rate.limit = 0,
        1 | 2 => rate.limit = random_limit(rng),
        3 if rate.algorithm == Algorithm::FixedWindow => rate.algorithm = Algorithm::Classic,
        _ => {}
    }
    let queues = matches!(rate.algorithm, Algorithm::LeakyBucket { .. });
    let action = match rng.u8(..10) {
        0 => Action::Refund,
        1 if !queues => [Action::ChargeAlways, Action::ChargeOverrun][rng.usize(..2)],
        _ => Action::ChargeAdmitted,
    };
    let cost = match rng.u8(..24) {
        0 => 0,
        1 => u64::MAX,
        2 => rng.u64(..=2 * rate.quota()),
        3..12 => rng.u64(..=rate.quota() / 4 + 1),
        _ => 1,
    };
    let mut demand = Demand { shadow: rng.u8(..10) == 0, ..demand(action, cost) };
    match rng.u8(..16) {
        0 => demand.ahead = rng.u64(..=rate.quota()),
        1 => demand.max_wait = rng.u64(..rate.period),
        _ => {}
    }
    Params::new(&rate, demand).into()
}

fn random_call(rng: &mut Rng, budgets: &[(BudgetKey, Rate)]) -> Arc<Call> {
    let mut call = Call::default();
    call.vetoed = rng.u8(..16) == 0;
    for descriptor in 1..=[1, 1, 1, 2, 3][rng.usize(..5)] {
        let quota = NonZeroU16::new(descriptor).filter(|_| rng.u8(..3) == 0);
        for _ in 0..[1, 1, 1, 2][rng.usize(..4)] {
            let (key, rate) = budgets[rng.usize(..budgets.len())];
            call.items.push(item(key, Check { quota, ..random_check(rng, rate) }));
        }
    }
    Arc::new(call)
}

/// Adds a block check to most of a call's items. The blocks last up to one period.
fn with_blocks(rng: &mut Rng, call: &Call) -> Arc<Call> {
    let mut blocking = Call::of(call.items.clone());
    blocking.vetoed = call.vetoed;
    for item in blocking.items.iter_mut().filter(|item| item.params().action != Action::Refund) {
        let period = item.params().period;
        let spans = [period / 16, period / 4, period][..rng.usize(1..=3)].into();
        let schedule = Arc::new(Schedule { spans, forgive: period });
        let block = (rng.u8(..4) > 0).then(|| BlockCheck { schedule, can_offend: rng.u8(..4) > 0 });
        item.features = item.features.edited(|checks| checks.block = block);
    }
    Arc::new(blocking)
}

/// Makes a call that corrects one of the latest charges.
fn random_correction(rng: &mut Rng, charges: &[(BudgetKey, Params)]) -> Arc<Call> {
    let (key, made) = charges[charges.len() - 1 - rng.usize(..charges.len().min(300))];
    let amount = if rng.bool() { made.cost } else { rng.u64(..=made.cost) };
    let correct =
        if rng.u8(..3) == 0 && made.rate > 0 { Params::as_extra_charge } else { Params::as_refund };
    Call::single(item(key, correct(made, amount).into()))
}

/// Returns the calls' charges, each with its charge position.
fn charges_of(calls: &[Arc<Call>], verdicts: &[Verdict]) -> Vec<(BudgetKey, Params)> {
    let judged = calls.iter().zip(verdicts).flat_map(|(call, verdict)| verdict.with_items(call));
    let charged = judged.filter(|(_, outcome)| outcome.reading.charged);
    charged
        .map(|(item, outcome)| {
            (item.key, item.params().at_position(outcome.reading.charge_position))
        })
        .collect()
}

#[tokio::test]
async fn random_histories_give_the_same_answers_in_rust_and_lua() {
    let blocked = run_histories(&StorePair::start().await, true).await;
    assert!(blocked > 1_000, "{blocked} blocked");
}

#[tokio::test]
async fn random_histories_give_the_same_answers_in_postgres() {
    run_histories(&StorePair::on_postgres().await, false).await;
}

/// Sliding logs and blocks are used only if `everything` is set. Returns how many checks met a block.
async fn run_histories<Server>(stores: &StorePair<Server>, everything: bool) -> usize {
    let (mut allowed, mut denied, mut blocked) = (0, 0, 0);
    let seeds = std::env::var("PARITY_SEEDS")
        .map_or(if everything { 150 } else { 50 }, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let rates = std::iter::repeat_with(|| random_rate(rng));
        let rates = rates.filter(|rate| everything || !rate.algorithm.kind().is_large());
        let budgets: Vec<_> = (3 * seed..3 * seed + 3).map(key).zip(rates).collect();
        let (mut now, mut charges) = (Clock::MANUAL_START, Vec::new());
        for round in 0..60 {
            let period = budgets[rng.usize(..3)].1.period;
            now = match rng.u8(..16) {
                0 => now - rng.u64(..period),
                1 => now + period - now % period - rng.u64(..2),
                2 => now + period,
                3..6 => now + rng.u64(..3),
                _ => now + rng.u64(..period / 8),
            };
            stores.clock.set(now);
            let mut calls = Vec::new();
            for _ in 0..rng.usize(1..5) {
                let mut call = random_call(rng, &budgets);
                if everything && seed % 3 == 2 {
                    call = with_blocks(rng, &call);
                }
                calls.extend(vec![call; [1, 1, 2, 7][rng.usize(..4)]]);
            }
            if !charges.is_empty() && rng.bool() {
                calls.push(random_correction(rng, &charges[charges.len().saturating_sub(12)..]));
            }
            rng.shuffle(&mut calls);
            let verdicts = decide_alike(stores, &calls, &format!("seed {seed}.{round}")).await;
            charges.extend(charges_of(&calls, &verdicts));
            for verdict in verdicts {
                *if verdict.allowed { &mut allowed } else { &mut denied } += 1;
                blocked +=
                    readings(&verdict).iter().filter(|reading| reading.blocked_for > 0).count();
            }
        }
    }
    assert!(allowed > 67 * seeds && denied > 67 * seeds, "{allowed} allowed and {denied} denied");
    blocked
}

#[tokio::test]
async fn no_key_expires_before_its_budget_is_full() {
    let stores = StorePair::start().await;
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let (rate, mut now) = (random_rate(rng), Clock::MANUAL_START);
        stores.server.run::<()>("FLUSHALL");
        for _ in 0..40 {
            now += rng.u64(..rate.period / 4);
            stores.clock.set(now);
            let calls = [random_call(rng, &[(key(seed), rate)]), spend(seed, &rate, 0)];
            let verdict = decide_alike(&stores, &calls[..1], "").await;
            let read = decide_alike(&stores, &calls[1..], "").await[0].outcomes[0].reading;
            let Some(name) = stores.server.run::<Option<String>>("RANDOMKEY") else { continue };
            let full = (now + read.reset) / SECOND;
            assert!(read.reset == 0 || stores.expiry(&name) >= full, "seed {seed}: {verdict:?}");
        }
    }
}

#[tokio::test]
async fn a_log_of_many_pages_answers_alike() {
    let stores = StorePair::start().await;
    let rate = Rate { algorithm: Algorithm::SlidingLog, limit: 4_000, period: MINUTE };
    let (rng, mut now) = (&mut Rng::with_seed(1), Clock::MANUAL_START);
    let mut charges = Vec::new();
    for round in 0..12_000 {
        now += if rng.u16(..2_500) == 0 { rng.u64(..MINUTE) } else { rng.u64(..40_000) };
        stores.clock.set(now);
        let demand = match rng.u16(..400) {
            0 => demand(Action::Refund, rng.u64(..900)),
            1..20 => demand(Action::ChargeAdmitted, 3_000 + rng.u64(..1_000)),
            _ => demand(Action::ChargeAdmitted, rng.u64(..4)),
        };
        let mut calls = vec![single(0, &rate, demand)];
        // Now and then enough at once to empty whole pages.
        for _ in 0..if round % 3_000 == 1_000 { 2_000 } else { usize::from(round % 4 == 3) } {
            calls.push(random_correction(rng, &charges));
        }
        let verdicts = decide_alike(&stores, &calls, &format!("round {round}")).await;
        charges.extend(charges_of(&calls[..1], &verdicts));
    }
    let name: String = stores.server.run("RANDOMKEY");
    let fields: usize = stores.server.run(&format!("HLEN {name}"));
    assert!((5..40).contains(&fields), "expired pages must go: {fields} fields");
}

#[tokio::test]
async fn the_widest_call_is_decided_whole() {
    let stores = StorePair::start().await;
    let mut call = Call::default();
    for number in 0..1024 * 16 {
        let rate = Rate { algorithm: ALGORITHMS[number % 4], limit: 1, period: HOUR };
        call.items.push(spend(number as u64, &rate, 1).items[0].clone());
    }
    let call = Arc::new(call);
    let verdicts = decide_alike(&stores, &[call.clone(), call], "wide").await;
    assert!(verdicts[0].allowed && !verdicts[1].allowed);
}

#[tokio::test]
async fn a_key_expires_just_after_its_budget_is_full_and_is_small() {
    let stores = StorePair::start().await;
    stores.clock.set(Clock::MANUAL_START + 20 * MINUTE);
    for (number, algorithm) in (0..).zip(ALGORITHMS) {
        let call = spend(number, &Rate { algorithm, limit: 10, period: HOUR }, 5);
        let reset = decide_alike(&stores, &[call], "first").await[0].outcomes[0].reading.reset;
        let name: String = stores.server.run("RANDOMKEY");
        let expires = stores.expiry(&name);
        let full = (stores.clock.now() + reset) / SECOND;
        let late = if algorithm.kind() == Kind::Bucket { HOUR / 4 / SECOND } else { 0 };
        assert!(
            (full - 1..full + late + 4).contains(&expires),
            "{algorithm:?}: {expires} for {full}"
        );
        assert!(stores.server.run::<u64>(&format!("MEMORY USAGE {name}")) <= 200);
        stores.server.run::<()>("FLUSHALL");
    }
}

#[tokio::test]
async fn a_read_or_a_denial_stores_nothing() {
    let stores = StorePair::start().await;
    for (number, algorithm) in (0..).zip(ALGORITHMS) {
        let rate = Rate { algorithm, limit: 10, period: HOUR };
        let refund = single(number, &rate, demand(Action::Refund, 5));
        decide_alike(&stores, &[spend(number, &rate, 0), spend(number, &rate, 11), refund], "")
            .await;
    }
    assert_eq!((stores.server.run("DBSIZE"), stores.memory.keys()), (0, 0));
}

#[tokio::test]
async fn an_unreadable_key_fails_only_its_own_calls() {
    let stores = StorePair::start().await;
    for (number, algorithm) in (1..).zip(ALGORITHMS) {
        let rate = Rate { algorithm, limit: 10, period: HOUR };
        stores.server.run::<()>("FLUSHALL");
        stores.remote.decide(&spend(0, &rate, 1)).await.unwrap();
        let name: String = stores.server.run("RANDOMKEY");
        stores.server.run::<()>(&format!("SET {name} something-else"));

        let calls = [spend(number, &rate, 1), spend(0, &rate, 1), spend(number, &rate, 1)];
        let answers = join_all(calls.iter().map(|call| stores.remote.decide(call))).await;
        let left = answers.into_iter().map(|answer| Ok(answer?.outcomes[0].reading.remaining));
        assert_eq!(left.collect::<Vec<_>>(), [Ok(9), Err(Cause::Unreadable.not_run()), Ok(8)]);
    }
}

#[test]
fn memory_is_bounded_and_a_flood_of_keys_frees_nobody() {
    let store = MemoryStore::new(MemoryBounds { budgets: 5_000, reservations: 1 }, Clock::manual());
    let rate = Rate { algorithm: Algorithm::FixedWindow, limit: 10, period: HOUR };
    assert!(store.decide_now(&spend(0, &rate, 10)).allowed);
    for number in 1..50_000 {
        assert!(store.decide_now(&spend(number, &rate, 1)).allowed);
    }
    assert_eq!((store.keys(), store.evicted()), (5_000, 45_000));
    assert!(!store.decide_now(&spend(0, &rate, 1)).allowed);
}

#[test]
fn memory_drops_a_budget_once_it_is_full_again() {
    let clock = Clock::manual();
    let store = MemoryStore::new(MemoryBounds { budgets: 100, reservations: 1 }, clock.clone());
    for (number, algorithm) in (0..).zip(ALGORITHMS) {
        store.decide_now(&spend(number, &Rate { algorithm, limit: 10, period: HOUR }, 10));
    }
    for (after, kept) in [(HOUR - 1, 4), (HOUR, 1), (2 * HOUR, 0)] {
        clock.set(Clock::MANUAL_START + after);
        store.remove_expired();
        assert_eq!(store.keys(), kept);
    }
}
