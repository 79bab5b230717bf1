//! Random parameters for the property tests, from the smallest numbers to the largest.

use fastrand::Rng;

use super::{Action, Algorithm, Demand, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate};
use crate::time::{DAY, HOUR, MILLISECOND, MINUTE, Micros, SECOND};

pub fn demand(action: Action, cost: u64) -> Demand {
    Demand { action, cost, ahead: 0, max_wait: Micros::MAX, shadow: false }
}

pub fn random_limit(rng: &mut Rng) -> u64 {
    let most = [3, 10, 100, 1_000_000, 1_000_000_000, MAX_LIMIT][rng.usize(..6)];
    if rng.u8(..8) == 0 { most } else { rng.u64(1..=most) }
}

pub fn random_rate(rng: &mut Rng) -> Rate {
    let odd = rng.u64(10..100_000) * MILLISECOND;
    let period = [MIN_PERIOD, SECOND, 3 * SECOND, MINUTE, DAY, MAX_PERIOD, odd][rng.usize(..7)];
    let mut algorithms: Vec<_> = Algorithm::of_rates().collect();
    for algorithm in &mut algorithms {
        match algorithm {
            Algorithm::Gcra { burst } => *burst = random_limit(rng),
            Algorithm::LeakyBucket { max_delay } => *max_delay = rng.u64(..=HOUR.min(2 * period)),
            _ => {}
        }
    }
    Rate { algorithm: algorithms[rng.usize(..algorithms.len())], limit: random_limit(rng), period }
}

macro_rules! include_cases {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => {
        /// Each meter's table of cases.
        pub const CASES: &[&str] = &[$(include_str!(concat!("cases/", stringify!($module), ".txt")),)*];
    };
}

super::with_every_meter!(include_cases);
