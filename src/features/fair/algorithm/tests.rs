//! Simulates seeded tenants on one pool, and compares what they get with their weighted max-min shares.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use fastrand::Rng;

use super::{
    FairCheck, Standing, blank_params,
    bucket::Callers,
    permits::{Asker, Claims},
};
use crate::{
    algorithm::{
        Action, Algorithm, AnyState, ChargePosition, Meter, Params, Rate, Reading, Wait, decide,
        testing::demand,
    },
    time::{Clock, MINUTE, Micros},
};

const PERIOD: Micros = MINUTE;
/// Measuring starts at this period, by when the bucket's initial burst has been spent.
const SETTLED: u64 = 3;

#[derive(Clone)]
struct Tenant {
    weight: u16,
    cost: u64,
    /// The cost offered per period. For permits, a call lasts one period on average.
    demand: f64,
    rate: Rate,
    periods: Range<u64>,
}

#[derive(Clone)]
struct Pool {
    pool: AnyState,
    tenants: Vec<AnyState>,
    callers: Callers,
    claims: Claims,
}

impl Pool {
    fn call(&mut self, now: Micros, index: usize, weight: u16, params: Params) -> Reading {
        let open = |state: &mut AnyState, params: Params| {
            Meter::open(
                std::mem::replace(state, AnyState::untouched(params.kind)),
                params.cycle(),
                now,
            )
        };
        let mut meters =
            [open(&mut self.pool, params), open(&mut self.tenants[index], blank_params(&params))];
        let id = index as u32 + 1;
        let asker = Asker { id, weight, priority: params.capacity, held: meters[1].used() };
        let reserve = match params.kind.has_permits() {
            true => self.claims.reserve_for(asker, &params, &meters[0], true) as f64,
            false => self.callers.reserve_for(id, &params, &meters[0], true),
        };
        let standing = Standing { reserve, weight, is_barred: false };
        let check = FairCheck::new(params.into(), &meters[0], &meters[1], standing);
        let (_, readings) =
            decide([(&check.pool, 0), (&check.tenant, 1)].into_iter(), &mut meters, false);
        let reading = check.merge(readings[0], readings[1], &meters[0]);
        [self.pool, self.tenants[index]] = meters.map(|meter| meter.state);
        reading
    }
}

/// For each tenant and each period, the cost offered and the cost admitted.
struct Tally {
    offered: Vec<Vec<u64>>,
    admitted: Vec<Vec<u64>>,
}

fn sum(by_period: &[u64]) -> f64 {
    by_period[SETTLED as usize..].iter().sum::<u64>() as f64
}

/// Runs the simulation. It also asserts that the pool stays within its limit, and spot-checks retry times.
fn run(tenants: &[Tenant], periods: u64) -> Tally {
    let (rng, kind) = (&mut Rng::with_seed(tenants.len() as u64), tenants[0].rate.algorithm.kind());
    let blank = AnyState::untouched(kind);
    let (callers, claims) = Default::default();
    let mut pool =
        Pool { pool: blank.clone(), tenants: vec![blank; tenants.len()], callers, claims };
    let zeros = vec![vec![0; periods as usize]; tenants.len()];
    let mut tally = Tally { offered: zeros.clone(), admitted: zeros };
    let gap = |rng: &mut Rng, tenant: &Tenant| {
        (-(1.0 - rng.f64()).ln() * (PERIOD * tenant.cost) as f64 / tenant.demand) as Micros
    };
    let first = |(index, tenant): (usize, &Tenant)| {
        Reverse((tenant.periods.start * PERIOD + gap(rng, tenant), index, 0))
    };
    // Each event is a time, a tenant, and the permit to free or 0 for a new call.
    let mut events: BinaryHeap<_> = tenants.iter().enumerate().map(first).collect();
    let (limit, mut total, mut calls) = (tenants[0].rate.limit, 0, 0);
    while let Some(Reverse((at, index, permit))) = events.pop() {
        let (tenant, now) = (&tenants[index], Clock::MANUAL_START + at);
        let params = Params::new(&tenant.rate, demand(Action::ChargeAdmitted, tenant.cost));
        if permit > 0 {
            pool.call(
                now,
                index,
                tenant.weight,
                params.at_position(Some(ChargePosition::Permit(permit))).as_refund(1),
            );
            continue;
        } else if at >= tenant.periods.end.min(periods) * PERIOD {
            continue;
        }
        calls += 1;
        let reading = pool.call(
            now,
            index,
            tenant.weight,
            params.at_position(kind.has_permits().then_some(ChargePosition::Permit(calls))),
        );
        tally.offered[index][(at / PERIOD) as usize] += tenant.cost;
        if reading.fits {
            tally.admitted[index][(at / PERIOD) as usize] += tenant.cost;
            total += tenant.cost;
            events.extend(
                kind.has_permits()
                    .then(|| Reverse((at + rng.u64(PERIOD / 2..PERIOD * 3 / 2), index, calls))),
            );
            assert!(
                reading.used <= limit
                    && (kind.has_permits() || total <= limit + limit * at / PERIOD + 1)
            );
        } else if let (Wait::For(wait), 0, false) = (reading.retry, calls % 997, kind.has_permits())
        {
            let fits_after =
                |wait| pool.clone().call(now + wait, index, tenant.weight, params).fits;
            assert!(fits_after(wait) && !fits_after(wait - 1), "{reading:?}");
        }
        events.push(Reverse((at + gap(rng, tenant), index, 0)));
    }
    tally
}

fn bucket(limit: u64) -> Rate {
    Rate { algorithm: Algorithm::TokenBucket { burst: None }, limit, period: PERIOD }
}

fn permits(limit: u64) -> Rate {
    Rate { algorithm: Algorithm::Concurrency, limit, period: 2 * PERIOD }
}

fn greedy(rate: Rate) -> Tenant {
    Tenant { weight: 1, cost: 1, demand: 3.0 * rate.limit as f64, rate, periods: 0..u64::MAX }
}

/// The result of a crowd that offers about three times the pool's capacity.
#[derive(Debug)]
struct Fared {
    /// The largest relative difference between what a greedy tenant got and its share.
    worst_miss: f64,
    /// The fraction of the modest tenants' cost that was admitted.
    modest_admitted: f64,
    pool_used: f64,
}

impl Fared {
    #[track_caller]
    fn assert_fair(&self) {
        assert!(
            self.worst_miss < 0.1 && self.modest_admitted >= 0.99 && self.pool_used >= 0.97,
            "{self:?}"
        );
    }
}

/// Every third tenant asks for 45% of its share. The others ask for a random multiple of theirs.
fn crowd(count: usize, rate: Rate, periods: u64) -> Fared {
    let (rng, limit) = (&mut Rng::with_seed(1), rate.limit as f64);
    let is_modest = |index: usize| index % 3 == 2;
    let weights: Vec<u16> =
        (0..count).map(|index| [1, 10].get(index).copied().unwrap_or(rng.u16(1..=10))).collect();
    let claim =
        |index: usize| f64::from(weights[index]) * if is_modest(index) { 0.45 } else { 1.0 };
    let level = limit / (0..count).map(claim).sum::<f64>();
    let tenant = |index: usize| Tenant {
        weight: weights[index],
        cost: match index {
            _ if rate.algorithm == Algorithm::Concurrency => 1,
            _ if index.is_multiple_of(200) => 1,
            _ if index % 20 == 2 => 10,
            _ => 100,
        },
        demand: claim(index) * level * if is_modest(index) { 1.0 } else { 2.5 + 2.0 * rng.f64() },
        ..greedy(rate)
    };
    let tenants: Vec<_> = (0..count).map(tenant).collect();
    assert!(tenants.iter().map(|tenant| tenant.demand).sum::<f64>() > 2.5 * limit);
    let (tally, span) = (run(&tenants, periods), (periods - SETTLED) as f64);
    let misses = (0..count)
        .filter(|&index| !is_modest(index))
        .map(|index| (sum(&tally.admitted[index]) / span / (claim(index) * level) - 1.0).abs());
    let of_modest = |all: &[Vec<u64>]| {
        (0..count)
            .filter(|&index| is_modest(index))
            .map(|index| sum(&all[index]))
            .sum::<f64>()
            .max(1.0)
    };
    let fared = Fared {
        worst_miss: misses.fold(0.0, f64::max),
        modest_admitted: of_modest(&tally.admitted) / of_modest(&tally.offered),
        pool_used: tally.admitted.iter().map(|costs| sum(costs)).sum::<f64>() / span / limit,
    };
    eprintln!("{count} tenants on {rate:?}: {fared:?}");
    fared
}

#[test]
fn a_lone_tenant_gets_the_whole_pool() {
    for rate in [bucket(2_000), permits(10), permits(200)] {
        let tally = run(&[Tenant { demand: 3.0 * rate.limit.max(200) as f64, ..greedy(rate) }], 23);
        let used = sum(&tally.admitted[0]) / 20.0 / rate.limit as f64;
        eprintln!("a lone tenant uses {used} of {rate:?}");
        assert!(
            used >= if rate.algorithm == Algorithm::Concurrency { 0.95 } else { 0.97 },
            "{used} of {rate:?}"
        );
    }
}

#[test]
fn tenants_of_a_bucket_get_their_weighted_shares() {
    for (count, limit, periods) in [(2, 20_000, 9), (10, 100_000, 9), (1_000, 3_000_000, 7)] {
        crowd(count, bucket(limit), periods).assert_fair();
    }
}

#[test]
fn tenants_of_many_permits_get_their_weighted_shares() {
    for (count, limit, periods) in [(2, 2_000, 13), (10, 2_000, 13), (1_000, 100_000, 8)] {
        crowd(count, permits(limit), periods).assert_fair();
    }
}

/// In a smaller pool one permit is a coarse step, both in a tenant's share and in what is kept free.
#[test]
fn tenants_of_fewer_permits_get_about_their_weighted_shares() {
    for (count, limit) in [(2, 1_000), (10, 1_000), (100, 2_000)] {
        let fared = crowd(count, permits(limit), 23);
        assert!(
            fared.worst_miss < 0.2 && fared.modest_admitted >= 0.95 && fared.pool_used >= 0.97,
            "{fared:?}"
        );
    }
}

#[test]
fn a_newcomer_has_its_share_within_two_periods() {
    for rate in [bucket(5_000), permits(1_000)] {
        let tally = run(&[greedy(rate), greedy(rate), Tenant { periods: 4..8, ..greedy(rate) }], 8);
        for admitted in &tally.admitted {
            let of_share = admitted[6] as f64 * 3.0 / rate.limit as f64;
            assert!((0.9..1.1).contains(&of_share), "{admitted:?} of {rate:?}");
        }
        assert!(
            tally.admitted[2][4] as f64 > 0.9 * rate.limit as f64 / 3.0
                || rate.algorithm == Algorithm::Concurrency
        );
    }
}

#[test]
fn interactive_calls_lose_nothing_to_a_flood_of_batch_calls() {
    let interactive = Tenant { demand: 1_500.0, ..greedy(bucket(5_000)) };
    let smaller =
        Rate { algorithm: Algorithm::TokenBucket { burst: Some(2_000) }, ..bucket(5_000) };
    let mut tenants = vec![interactive; 2];
    tenants.extend(vec![Tenant { demand: 1_000.0, ..greedy(smaller) }; 50]);
    let tally = run(&tenants, 6);
    assert_eq!(tally.admitted[..2], tally.offered[..2]);
    let used = tally.admitted.iter().map(|costs| sum(costs)).sum::<f64>() / 3.0;
    assert!(used > 0.97 * 5_000.0, "the batch calls take the rest: {used}");
}
