//! Tests that the Rust and Lua versions of fair shares, adaptive limits and pauses agree.

use super::*;
use crate::{
    algorithm::{ChargePosition, Shortage},
    features::{
        FeatureChecks, ItemFeatures,
        adaptive::{self, Adaptive, AdaptiveCheck, Sample},
        fair::Tenant,
        pauses::{self, PauseCheck},
    },
    time::Micros,
};

/// A fair or adaptive budget that a history uses.
struct Pool {
    key: BudgetKey,
    rate: Rate,
    is_fair: bool,
    tenants: u8,
    is_pausable: bool,
    adaptive: Option<Adaptive>,
}

impl Pool {
    fn random(rng: &mut Rng, number: u64) -> Self {
        let (period, has_permits) = (random_rate(rng).period, rng.bool());
        let rate = match has_permits {
            true => Rate {
                algorithm: Algorithm::Concurrency,
                limit: [3, 12, 40, 150][rng.usize(..4)],
                period: [MINUTE, 1_000 * HOUR][rng.usize(..2)],
            },
            false => {
                let burst = rng.bool().then(|| random_limit(rng));
                Rate {
                    algorithm: Algorithm::TokenBucket { burst },
                    limit: random_limit(rng),
                    period,
                }
            }
        };
        let adaptive = (has_permits && rng.u8(..3) > 0).then(|| Adaptive {
            min: rng.u64(1..=3),
            latency: SECOND,
            limit: rate.limit,
        });
        Self {
            key: key(number),
            rate,
            is_fair: adaptive.is_none() || rng.bool(),
            tenants: [2, 4, 40][rng.usize(..3)],
            is_pausable: rng.u8(..4) == 0,
            adaptive,
        }
    }

    fn random_item(&self, rng: &mut Rng) -> Item {
        let mut rate = self.rate;
        let check = if rate.algorithm == Algorithm::Concurrency {
            rate.limit =
                [rate.limit, rate.limit / 2 + 1, 2 * rate.limit][rng.usize(..12).saturating_sub(9)];
            let asked = Demand {
                shadow: rng.u8(..12) == 0,
                ..demand(Action::ChargeAdmitted, rng.u64(..12).min(1))
            };
            Params::new(&rate, asked)
                .at_position(Some(ChargePosition::Permit(rng.u64(1..1 << 52))))
                .into()
        } else if rng.bool() {
            random_check(rng, rate)
        } else {
            Params::new(&rate, demand(Action::ChargeAdmitted, rate.quota() / 16 + 1)).into()
        };
        let number = rng.u8(..self.tenants);
        let tenant = Tenant {
            key: BudgetKey::new(self.key.digest.map(|byte| byte ^ (number + 1)), 0),
            weight: [1, 1, 3, 1_000][usize::from(number % 4)],
            only_reads: rng.u8(..12) == 0,
        };
        let checks = FeatureChecks {
            alerts_on_denial: false,
            tenant: self.is_fair.then_some(tenant),
            adaptive: self.adaptive.map(|settings| AdaptiveCheck {
                settings,
                sample: None,
                last_limit: None,
            }),
            block: None,
            pause: self.is_pausable.then_some(PauseCheck { until: 0 }),
        };
        // A rule without `fair` may draw on the same bucket.
        let is_outside = self.adaptive.is_none() && rng.u8(..12) == 0;
        Item {
            features: if is_outside { ItemFeatures::NONE } else { checks.into() },
            ..item(self.key, check)
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Slow,
    Failing,
    Healthy,
}

fn random_settle(rng: &mut Rng, charge: &Item, phase: Phase) -> Item {
    let params = charge.params();
    let amount = if params.kind.has_permits() { 1 } else { rng.u64(..=params.cost) };
    if rng.u8(..6) == 0 && params.rate > 0 {
        return charge.with_params(params.as_extra_charge(amount));
    }
    let latency: Micros = match phase {
        Phase::Slow => rng.u64(..12 * SECOND),
        _ => rng.u64(..SECOND) >> rng.u8(..3),
    };
    let slots = rng.u64(params.capacity / 2..=params.capacity).max(1);
    let sample = (rng.u8(..25) > 0).then(|| Sample {
        is_overloaded: rng.u8(..20) < if phase == Phase::Failing { 16 } else { 1 },
        latency,
        slots,
        used: rng.u64(slots.div_ceil(2)..=slots),
    });
    adaptive::with_sample(charge.with_params(params.as_refund(amount)), sample)
}

#[tokio::test]
async fn random_histories_on_pools_give_the_same_answers_in_rust_and_lua() {
    let stores = StorePair::start().await;
    let (mut over_share, mut falls, mut rises, mut paused) = ([0, 0], 0, 0, 0);
    for seed in 0..std::env::var("PARITY_SEEDS").map_or(50, |count| count.parse().unwrap()) {
        let rng = &mut Rng::with_seed(seed);
        let pools = [Pool::random(rng, 3 * seed), Pool::random(rng, 3 * seed + 1)];
        let plain = [(key(3 * seed + 2), random_rate(rng))];
        let (mut charges, mut last_limit) = (Vec::new(), None);
        for round in 0..120 {
            let period = pools[0].rate.period.min(HOUR);
            // Claims and adaptive limits change within seconds, so half of the histories move slowly.
            let period = if seed % 2 == 0 { period } else { period.min(MINUTE) };
            let longest = period / [1, 16, 400][rng.usize(..80).min(2)];
            stores.clock.set(stores.clock.now() + rng.u64(..longest));
            let mut calls = Vec::new();
            for _ in 0..rng.usize(1..12) {
                let mut call = Call::of([pools[rng.usize(..4) / 3].random_item(rng)]);
                call.vetoed = rng.u8(..20) == 0;
                match rng.u8(..12) {
                    0 => call.items.push(pools[rng.usize(..2)].random_item(rng)),
                    1 => {
                        let other = random_call(rng, &plain);
                        call.items.extend(with_blocks(rng, &other).items.clone());
                    }
                    2 => call.items[0].check.quota = NonZeroU16::new(1),
                    _ => {}
                }
                calls.push(Arc::new(call));
            }
            for _ in 0..rng.usize(..=charges.len().min(10)) {
                let charge = charges.swap_remove(rng.usize(..charges.len()));
                let phase =
                    [Phase::Slow, Phase::Healthy, Phase::Failing, Phase::Healthy][round / 15 % 4];
                calls.push(Call::single(random_settle(rng, &charge, phase)));
                if rng.u8(..60) == 0 {
                    let pause = pauses::pausing(&charge, stores.clock.now(), rng.u64(..=longest));
                    calls.push(Call::single(pause));
                }
            }
            rng.shuffle(&mut calls);
            let verdicts = decide_alike(&stores, &calls, &format!("seed {seed}.{round}")).await;
            for (item, outcome) in
                calls.iter().zip(&verdicts).flat_map(|(call, verdict)| verdict.with_items(call))
            {
                over_share[usize::from(item.params().kind.has_permits())] +=
                    u64::from(outcome.reading.shortage == Some(Shortage::Share));
                paused += u64::from(outcome.reading.shortage == Some(Shortage::Paused));
                if item.params().action == Action::ChargeAdmitted && item.key != plain[0].0 {
                    charges.extend(outcome.charges(item));
                }
                if item.key == pools[0].key && item.params().capacity == pools[0].rate.limit {
                    let limit = outcome.reading.adapted_limit.or(last_limit);
                    falls += u64::from(last_limit > limit);
                    rises += u64::from(last_limit.is_some() && last_limit < limit);
                    last_limit = limit;
                }
            }
        }
    }
    assert!(
        over_share.iter().all(|&count| count > 200) && falls > 25 && rises > 5 && paused > 25,
        "{over_share:?}, {falls}, {rises}, {paused}"
    );
}
