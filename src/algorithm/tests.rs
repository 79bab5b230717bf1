//! Property tests of the algorithms on seeded random traffic. The store's tests extend them to the Lua
//! versions, by checking that those give the same answers.

use fastrand::Rng;
use num_bigint::BigInt;
use num_rational::BigRational;

use super::{
    testing::{demand, random_rate},
    *,
};
use crate::time::{Clock, MINUTE, Micros, SECOND, whole_seconds};

const SEEDS: u64 = 400;

/// One budget, kept as a store keeps it.
#[derive(Clone, Debug)]
struct Budget {
    rate: Rate,
    action: Action,
    state: AnyState,
}

impl Budget {
    fn new(rate: Rate) -> Self {
        let state = AnyState::untouched(rate.algorithm.kind());
        Self { rate, action: Action::ChargeAdmitted, state }
    }

    fn call(&mut self, now: Micros, cost: u64) -> Reading {
        let check = Check::from(Params::new(&self.rate, demand(self.action, cost)));
        let mut meters = [Meter::open(self.state.clone(), check.params.cycle(), now)];
        let (_, readings) = decide([(&check, 0)].into_iter(), &mut meters, false);
        if let [Meter { state, changed: true, .. }] = meters {
            self.state = state;
        }
        readings[0]
    }

    fn probe(&self, now: Micros, cost: u64) -> Reading {
        self.clone().call(now, cost)
    }
}

/// Generates the times and costs of calls: bursts, slow traffic and gaps, often right at a window boundary.
fn traffic(rng: &mut Rng, rate: &Rate) -> Vec<(Micros, u64)> {
    let (mut now, period) = (Clock::MANUAL_START, rate.period);
    let max_cost = [1, rate.limit / 10 + 1, rate.quota() + 1][rng.usize(..3)];
    let call = |_| {
        now += match rng.u8(..20) {
            0 => period - 1 - now % period,
            1 => rng.u64(..period / 2),
            2..8 => rng.u64(..=period / 20),
            8..12 => 1,
            _ => 0,
        };
        (now, rng.u64(1..=max_cost))
    };
    (0..200).map(call).collect()
}

#[test]
fn no_algorithm_passes_its_worst_case() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rate = random_rate(rng);
        let mut budget = Budget::new(rate);
        let mut released = Vec::new();
        for (now, cost) in traffic(rng, &rate) {
            let reading = budget.call(now, cost);
            if reading.fits {
                released.push((now + reading.delay, cost));
            }
        }
        let max_cost = released.iter().map(|(_, cost)| *cost).max().unwrap_or(0);
        let worst_case = match rate.algorithm {
            Algorithm::Classic | Algorithm::FixedWindow => 2 * rate.limit,
            Algorithm::SlidingLog | Algorithm::Concurrency => rate.limit,
            Algorithm::SlidingCounter => 2 * rate.limit - 1,
            Algorithm::TokenBucket { .. } | Algorithm::Gcra { .. } => rate.quota() + rate.limit,
            Algorithm::LeakyBucket { .. } => rate.limit + max_cost,
        };
        for (start, _) in &released {
            let span = released.iter().filter(|(at, _)| (*start..start + rate.period).contains(at));
            let sum: u64 = span.map(|(_, cost)| cost).sum();
            assert!(sum <= worst_case, "seed {seed}: {rate:?} let {sum} through");
        }
    }
}

#[test]
fn a_retry_passes_at_the_advertised_time_and_no_sooner() {
    let mut denials = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rate = random_rate(rng);
        let mut budget = Budget::new(rate);
        if rng.bool() && !matches!(rate.algorithm, Algorithm::LeakyBucket { .. }) {
            budget.action = Action::ChargeAlways;
        }
        for (now, cost) in traffic(rng, &rate) {
            let reading = budget.call(now, cost);
            let passes_after = |wait| budget.probe(now + wait, cost).fits;
            let case = || format!("seed {seed}: {budget:?} at {now}, cost {cost}: {reading:?}");
            match reading.retry {
                _ if reading.fits => assert_eq!(reading.retry, Wait::NONE, "{}", case()),
                Wait::Never => assert!(!Budget::new(rate).call(now, cost).fits, "{}", case()),
                Wait::For(state::MAX_WAIT) => assert!(!passes_after(state::MAX_WAIT - 1)),
                Wait::For(wait) => {
                    let advertised = whole_seconds(wait) * SECOND;
                    assert!(passes_after(wait) && passes_after(advertised), "{}", case());
                    assert!(!passes_after(wait - 1), "{}", case());
                    assert!(!passes_after(advertised - SECOND), "{}", case());
                    denials += 1;
                }
            }
        }
    }
    assert!(denials > 10_000, "only {denials} denials were tried");
}

#[test]
fn what_remains_can_be_spent_and_the_budget_is_full_at_its_reset() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rate = random_rate(rng);
        let mut budget = Budget::new(rate);
        for (now, cost) in traffic(rng, &rate) {
            let Reading { remaining, reset, .. } = budget.call(now, cost);
            let case = || format!("seed {seed}: {budget:?} at {now}");
            if !matches!(rate.algorithm, Algorithm::LeakyBucket { .. }) {
                assert!(remaining == 0 || budget.probe(now, remaining).fits, "{}", case());
                assert!(!budget.probe(now, remaining + 1).fits, "{}", case());
            }
            let left_after = |wait| budget.probe(now + wait, 0).remaining;
            assert!(reset == state::MAX_WAIT || left_after(reset) >= rate.quota(), "{}", case());
        }
    }
}

#[test]
fn even_traffic_at_the_limit_is_never_denied_by_a_bucket_or_a_log() {
    let algorithms = [
        Algorithm::SlidingLog,
        Algorithm::TokenBucket { burst: None },
        Algorithm::Gcra { burst: 1 },
        Algorithm::LeakyBucket { max_delay: 0 },
    ];
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (limit, period) = (rng.u64(1..200), random_rate(rng).period);
        let algorithm = algorithms[seed as usize % algorithms.len()];
        let mut budget = Budget::new(Rate { algorithm, limit, period });
        for number in 0..5 * limit {
            // The ideal time of the call, rounded up to a whole microsecond.
            let now = Clock::MANUAL_START + (number * period).div_ceil(limit);
            assert!(budget.call(now, 1).fits, "seed {seed}: call {number} to {budget:?}");
        }
    }
}

fn ratio(top: u64, bottom: u64) -> BigRational {
    BigRational::new(BigInt::from(top), BigInt::from(bottom))
}

/// Computes usage from each algorithm's definition, using the whole history and no rounding.
fn exactly_used(rate: &Rate, admitted: &[(Micros, u64)], now: Micros) -> BigRational {
    let Rate { limit, period, .. } = *rate;
    let since = |start| admitted.iter().filter(|(at, _)| *at >= start).map(|(_, cost)| cost).sum();
    let window = now - now % period;
    match rate.algorithm.kind() {
        Kind::FixedWindow => ratio(since(window), 1),
        Kind::SlidingLog | Kind::Concurrency => ratio(since(now - period + 1), 1),
        Kind::SlidingCounter => {
            let previous = ratio(since(window - period) - since(window), 1);
            previous * ratio(window + period - now, period) + ratio(since(window), 1)
        }
        Kind::Bucket => {
            // `level` is the usage times `period`. A bucket keeps the credit for the rest of the microsecond
            // in which it becomes full.
            let (mut level, mut previous_at) = (BigInt::ZERO, 0);
            for &(at, cost) in admitted.iter().chain([&(now, 0)]) {
                level -= BigInt::from(at - previous_at) * limit;
                if level <= -BigInt::from(limit.min(period)) {
                    level = BigInt::ZERO;
                }
                (level, previous_at) = (level + BigInt::from(cost) * period, at);
            }
            BigRational::new(level, period.into())
        }
    }
}

#[test]
fn verdicts_and_remainders_are_those_of_exact_rationals() {
    for seed in 0..SEEDS / 4 {
        let rng = &mut Rng::with_seed(seed);
        let rate = random_rate(rng);
        let (mut budget, mut admitted) = (Budget::new(rate), Vec::new());
        for (now, cost) in traffic(rng, &rate) {
            let used = exactly_used(&rate, &admitted, now);
            let reading = budget.call(now, cost);
            let case = format!("seed {seed}: {rate:?} at {now}, cost {cost}");
            if let Algorithm::LeakyBucket { max_delay } = rate.algorithm {
                let wait = (used * ratio(rate.period, rate.limit)).max(ratio(0, 1));
                let fits = wait <= ratio(max_delay, 1) && reading.retry != Wait::Never;
                assert_eq!(reading.fits, fits, "{case}");
                assert!(!fits || ratio(reading.delay, 1) == wait.ceil(), "{case}");
            } else {
                let left = ratio(rate.quota(), 1) - used;
                assert_eq!(reading.fits, ratio(cost, 1) <= left, "{case}");
                let left = left - ratio(if reading.fits { cost } else { 0 }, 1);
                assert_eq!(ratio(reading.remaining, 1), left.floor(), "{case}");
            }
            if reading.fits {
                admitted.push((now, cost));
            }
        }
    }
}

#[test]
fn a_clock_that_steps_back_grants_nothing() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rate = random_rate(rng);
        let mut budget = Budget::new(rate);
        for (now, cost) in traffic(rng, &rate) {
            let reading = budget.call(now, cost);
            let earlier = budget.probe(now - rng.u64(1..3 * rate.period), 0);
            assert!(!reading.charged || earlier.remaining <= reading.remaining, "seed {seed}");
        }
    }
}

#[test]
fn debt_is_capped_so_that_a_budget_recovers() {
    for algorithm in [Algorithm::SlidingLog, Algorithm::TokenBucket { burst: None }] {
        let mut budget = Budget::new(Rate { algorithm, limit: 100, period: MINUTE });
        budget.action = Action::ChargeAlways;
        for _ in 0..3 {
            assert!(budget.call(Clock::MANUAL_START, u64::MAX).reset <= 11 * MINUTE);
        }
        assert_eq!(budget.probe(Clock::MANUAL_START + 11 * MINUTE, 0).remaining, 100);
    }
}
