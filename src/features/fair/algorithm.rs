//! Shares one budget, the pool, among tenants. Each tenant has a meter of its own, whose parameters follow
//! from how much of the pool is in use. `redis.lua` does the same sums in the same order, so
//! that the doubles agree to the bit.
//!
//! **A bucket.** While at least half of it is left, a call is free. Below that, its tenant owes time
//! for it: the call's cost at the pool's rate, times a price, divided by the tenant's weight. The price
//! doubles with each step that the pool sinks, so the pool comes to rest where what the tenants can
//! afford adds up to its rate. All pay the same price, so the greedy ones get rates in the ratio of their
//! weights, and a modest one never owes enough to be denied.
//!
//! **Permits.** A tenant may hold the fewer, the fewer are free. This is Choudhury and Hahne's dynamic
//! threshold, made steep so that only the last few permits are kept back.

#[cfg(test)]
mod tests;

use crate::{
    algorithm::{
        Check, Reading,
        meter::{Meter, Wait},
        params::{Action, ChargePosition, MAX_USED, Params},
    },
    time::YEAR,
};

/// The price at which a tenant of weight 1 can afford the pool's whole rate.
const PAR: f64 = 256.0;
/// From a quarter of par at a half-empty pool to 131,072 times par at an empty one.
const DOUBLINGS: f64 = 19.0;

/// What a tenant's meter is opened with. A bucket's counts microseconds, and drains one in each.
pub fn blank_params(pool: &Params) -> Params {
    match pool.kind {
        kind if kind.has_permits() => *pool,
        kind => Params::of_past_charge(kind, 1, 1, 0),
    }
}

/// What a check on a pool of which `used` is in use asks of a tenant that has `held` in use.
fn tenant_params(pool: &Params, used: u64, held: u64, weight: u16) -> Params {
    if pool.kind.has_permits() {
        let capacity = if may_take(pool.capacity, used, held, weight) { MAX_USED } else { 0 };
        return Params { capacity, need: 1, ..*pool };
    }
    let price = match pool.action {
        Action::Refund => ChargePosition::number(pool.charge_position),
        _ => price(pool, used),
    };
    let blank = Params { action: pool.action, shadow: pool.shadow, ..blank_params(pool) };
    if price == 0 || pool.rate == 0 {
        return Params { capacity: MAX_USED, ..blank };
    }
    let unit = pool.period as f64 / pool.rate as f64;
    let refill = (pool.capacity as f64 * unit).min(YEAR as f64);
    let (tolerance, ceiling) = ((refill / 2.0).floor() + 1.0, (refill * 4.0).floor() + 1.0);
    let owed = (pool.cost as f64 * unit * price as f64 / PAR / f64::from(weight) + 0.5).floor();
    Params {
        capacity: tolerance as u64,
        cost: owed.min(ceiling) as u64,
        ceiling: ceiling as u64,
        ..blank
    }
}

/// 0 while at least half of a bucket is left.
fn price(pool: &Params, used: u64) -> u64 {
    if 2 * used <= pool.capacity || pool.capacity == 0 {
        return 0;
    }
    let depth = ((2 * used - pool.capacity) as f64 / pool.capacity as f64).min(1.0) * DOUBLINGS;
    let doublings = depth.floor();
    (PAR / 4.0 * (1.0 + depth - doublings) * f64::from(1 << doublings as u32)).floor() as u64
}

/// The cost in each period that a bucket now lets a tenant go on spending. None while calls are free.
pub fn share_of(pool: &Params, used: u64, weight: u16) -> Option<u64> {
    let price = Some(price(pool, used)).filter(|&price| price > 0 && !pool.kind.has_permits())?;
    Some(((pool.rate as f64 * f64::from(weight) * PAR / price as f64) as u64).min(pool.rate))
}

/// Until calls on a bucket are free again, whatever a tenant owes.
fn until_free(pool: &Params, meter: &Meter) -> Wait {
    meter.retry(&Params { need: pool.capacity.div_ceil(2), ..*pool })
}

fn may_take(capacity: u64, used: u64, held: u64, weight: u16) -> bool {
    let (capacity, free) = (capacity as f64, capacity.saturating_sub(used) as f64);
    let is_alone = held == used;
    if free == 0.0 || is_alone && free * 34.0 > capacity {
        // With none free, it is the pool that is short.
        return true;
    }
    // The threshold needs some steps to tell tenants apart, which a small pool pays for in idle permits.
    let reserve = (capacity / 25.0).max((capacity / 4.0).min(24.0));
    let ease = free / reserve;
    held as f64 <= f64::from(weight) * capacity * ease * ease * ease
}

/// A check on a pool, split into two ordinary checks: the pool's and its tenant's.
pub struct FairCheck {
    pub pool: Check,
    pub tenant: Check,
    price: u64,
    /// False if one of the two does not fit, so that neither may be charged.
    is_due: bool,
}

impl FairCheck {
    pub fn new(mut check: Check, pool: &Meter, tenant: &Meter, weight: u16) -> Self {
        let mut params = tenant_params(&check.params, pool.used(), tenant.used(), weight);
        let price = if params.kind.has_permits() { 0 } else { price(&check.params, pool.used()) };
        // A shadow's call, or a quota's, is admitted even if only one of them fits.
        let is_due = params.action != Action::ChargeAdmitted
            || pool.would_fit(&check.params) && tenant.would_fit(&params);
        if !is_due {
            (check.params.cost, params.cost) = (0, 0);
        }
        Self { pool: check, tenant: Check { params, ..check }, price, is_due }
    }

    /// One reading for the two checks. `meter` is the pool's.
    pub fn merge(&self, pool: Reading, tenant: Reading, meter: &Meter) -> Reading {
        let mut reading = Reading { charged: pool.charged && self.is_due, ..pool };
        let priced = (self.price > 0).then_some(ChargePosition::Price(self.price));
        reading.charge_position = pool.charge_position.or(priced).filter(|_| reading.charged);
        if !tenant.fits {
            let retry = match self.pool.params.kind.has_permits() {
                true => Wait::UNKNOWN,
                false => tenant.retry.min(until_free(&self.pool.params, meter)),
            };
            reading.retry = pool.retry.max(retry);
            (reading.fits, reading.is_over_share, reading.remaining) = (false, true, 0);
        }
        reading
    }
}
