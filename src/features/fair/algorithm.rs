//! Shares one budget, the pool, among tenants. Each tenant has its own meter, whose parameters depend on how
//! much of the pool is in use. `redis.lua` does the same floating-point operations in the same order, so that
//! the results are identical.
//!
//! **A bucket.** While at least half of the pool is left, calls are free. Below that, each call adds to its
//! tenant's debt of time: the call's cost at the pool's rate, times a price, divided by the tenant's weight.
//! The price rises exponentially as the pool drains, so the pool levels off where what the tenants can afford
//! adds up to its rate. All pay the same price, so greedy tenants get rates in the ratio of their weights,
//! and a modest one never owes enough to be denied.
//!
//! **Permits.** The fewer permits are free, the fewer a tenant may hold. This is Choudhury and Hahne's
//! dynamic threshold, made steep so that only the last few permits are kept back.

#[cfg(test)]
mod tests;

use crate::{
    algorithm::{Action, ChargePosition, Check, MAX_USED, Meter, Params, Reading, Wait},
    time::YEAR,
};

/// The price at which a tenant of weight 1 can afford the pool's whole rate.
const PAR: f64 = 256.0;
/// How often the price doubles: from `PAR / 4` when the pool is half empty to `131,072 * PAR` when empty.
const DOUBLINGS: f64 = 19.0;

/// The parameters for opening a tenant's meter. For a bucket, it counts microseconds of debt, and drains in
/// real time.
pub fn blank_params(pool: &Params) -> Params {
    match pool.kind {
        kind if kind.has_permits() => *pool,
        kind => Params::of_past_charge(kind, 1, 1, 0),
    }
}

/// The parameters of the tenant's check, when the pool has `used` in use and the tenant has `held`.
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

/// The current price of a call. It is 0 while at least half of the bucket is left.
fn price(pool: &Params, used: u64) -> u64 {
    if 2 * used <= pool.capacity || pool.capacity == 0 {
        return 0;
    }
    let depth = ((2 * used - pool.capacity) as f64 / pool.capacity as f64).min(1.0) * DOUBLINGS;
    let doublings = depth.floor();
    (PAR / 4.0 * (1.0 + depth - doublings) * f64::from(1 << doublings as u32)).floor() as u64
}

/// The cost per period that a tenant can sustain at the bucket's current price. None while calls are free.
pub fn share_of(pool: &Params, used: u64, weight: u16) -> Option<u64> {
    let price = Some(price(pool, used)).filter(|&price| price > 0 && !pool.kind.has_permits())?;
    Some(((pool.rate as f64 * f64::from(weight) * PAR / price as f64) as u64).min(pool.rate))
}

/// How long until the bucket is half full, when calls are free whatever a tenant's debt.
fn until_free(pool: &Params, meter: &Meter) -> Wait {
    meter.retry(&Params { need: pool.capacity.div_ceil(2), ..*pool })
}

fn may_take(capacity: u64, used: u64, held: u64, weight: u16) -> bool {
    let (capacity, free) = (capacity as f64, capacity.saturating_sub(used) as f64);
    let is_alone = held == used;
    if free == 0.0 || is_alone && free * 34.0 > capacity {
        // If no permit is free, the pool's check denies the call, so the tenant is not blamed.
        return true;
    }
    // The threshold needs several permits to tell tenants apart, so a small pool reserves a larger part.
    let reserve = (capacity / 25.0).max((capacity / 4.0).min(24.0));
    let ease = free / reserve;
    held as f64 <= f64::from(weight) * capacity * ease * ease * ease
}

/// A check on a pool, split into two ordinary checks: the pool's and its tenant's.
pub struct FairCheck {
    pub pool: Check,
    pub tenant: Check,
    price: u64,
    /// False if one of the two checks does not fit, so that neither may be charged.
    is_due: bool,
}

impl FairCheck {
    pub fn new(mut check: Check, pool: &Meter, tenant: &Meter, weight: u16) -> Self {
        let mut params = tenant_params(&check.params, pool.used(), tenant.used(), weight);
        let price = if params.kind.has_permits() { 0 } else { price(&check.params, pool.used()) };
        // A shadow or quota check may not deny the call, so make sure that both are charged or neither is.
        let is_due = params.action != Action::ChargeAdmitted
            || pool.would_fit(&check.params) && tenant.would_fit(&params);
        if !is_due {
            (check.params.cost, params.cost) = (0, 0);
        }
        Self { pool: check, tenant: Check { params, ..check }, price, is_due }
    }

    /// Combines the readings of the two checks into one. `meter` is the pool's.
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
