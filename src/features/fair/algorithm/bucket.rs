//! Shares a bucket. `bucket.lua` does the same floating-point operations in the same order.
//!
//! The reserve is the lower half of the bucket. Above it, calls are free. Within it, each call adds to its
//! tenant's debt of time: the call's cost at the pool's rate, times a price, divided by the tenant's weight.
//! The price rises exponentially as the pool drains, so the pool levels off where what the tenants can afford
//! adds up to its rate. All pay the same price, so greedy tenants get rates in the ratio of their weights,
//! and a modest one never owes enough to be denied.
//!
//! There is no reserve for a tenant that is alone. When another comes, the reserve grows again from whatever
//! is left, so that the tenants need not wait for half the bucket to refill.

use super::blank_params;
use crate::{
    algorithm::{Action, ChargePosition, MAX_USED, Meter, Params, Wait},
    time::{Micros, SECOND, YEAR},
};

/// The price at which a tenant of weight 1 can afford the pool's whole rate.
const PAR: f64 = 256.0;
/// How often the price doubles: from `PAR / 4` at the top of the reserve to `131,072 * PAR` at the bottom.
const DOUBLINGS: f64 = 19.0;
/// The share of the refill that goes to a growing reserve.
const SET_ASIDE: f64 = 0.25;
/// A tenant is remembered until what was spent at its call has refilled, and at least for this long.
const SHORTEST_MEMORY: f64 = 3.0 * SECOND as f64;

/// Who has lately called one bucket. Two tenants are enough to tell whether any caller is alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Callers {
    /// Each one's id, and until when it is remembered.
    latest: [(u32, Micros); 2],
    /// When a tenant last stopped being alone, and how much of the bucket was then spent.
    shared_since: Option<(Micros, u64)>,
}

/// The time in which one unit refills.
fn unit_of(pool: &Params) -> f64 {
    pool.period as f64 / pool.rate.max(1) as f64
}

impl Callers {
    pub fn expires_at(&self) -> Micros {
        self.latest[0].1.max(self.latest[1].1)
    }

    /// Returns the reserve for a tenant's check. If the check `is_call`, remembers the tenant.
    pub fn reserve_for(&mut self, id: u32, pool: &Params, meter: &Meter, is_call: bool) -> f64 {
        let (capacity, used, now) = (pool.capacity as f64, meter.used(), meter.time());
        if pool.action == Action::Refund {
            return capacity / 2.0;
        }
        let is_alone = self.latest.iter().all(|&(other, until)| other == id || until <= now);
        let shared_since = (!is_alone).then(|| self.shared_since.unwrap_or((now, used)));
        if is_call {
            let memory = (used as f64 * unit_of(pool)).clamp(SHORTEST_MEMORY, YEAR as f64);
            let [first, second] = &mut self.latest;
            let is_first = first.0 == id || second.0 != id && first.1 <= second.1;
            let entry = if is_first { first } else { second };
            *entry = (id, entry.1.max(now + memory as Micros));
            self.shared_since = shared_since;
        }
        shared_since.map_or(0.0, |(at, spent)| {
            let grown = now.saturating_sub(at) as f64 / unit_of(pool) * SET_ASIDE;
            (pool.capacity.saturating_sub(spent) as f64 + grown).min(capacity / 2.0)
        })
    }
}

/// The current price of a call. It is 0 while the whole reserve is left.
pub fn price(pool: &Params, used: u64, reserve: f64) -> u64 {
    let taken = reserve - (pool.capacity as f64 - used as f64);
    if taken <= 0.0 || reserve == 0.0 {
        return 0;
    }
    let depth = (taken / reserve).min(1.0) * DOUBLINGS;
    let doublings = depth.floor();
    (PAR / 4.0 * (1.0 + depth - doublings) * f64::from(1 << doublings as u32)).floor() as u64
}

/// The parameters of the tenant's check. A refund is at the price that was paid.
pub fn tenant_params(pool: &Params, price: u64, reserve: f64, weight: u16) -> Params {
    let price = match pool.action {
        Action::Refund => ChargePosition::number(pool.charge_position),
        _ => price,
    };
    let blank = Params { action: pool.action, shadow: pool.shadow, ..blank_params(pool) };
    if price == 0 || pool.rate == 0 {
        return Params { capacity: MAX_USED, ..blank };
    }
    let unit = unit_of(pool);
    let refill = (2.0 * reserve * unit).min(YEAR as f64);
    let (tolerance, ceiling) = ((refill / 2.0).floor() + 1.0, (refill * 4.0).floor() + 1.0);
    let owed = (pool.cost as f64 * unit * price as f64 / PAR / f64::from(weight) + 0.5).floor();
    Params {
        capacity: tolerance as u64,
        cost: owed.min(ceiling) as u64,
        ceiling: ceiling as u64,
        ..blank
    }
}

/// The cost per period that a tenant can sustain at a price. None while calls are free.
pub fn share_of(pool: &Params, price: u32, weight: u16) -> Option<u64> {
    let affordable = pool.rate as f64 * f64::from(weight) * PAR / f64::from(price);
    (price > 0).then(|| (affordable as u64).min(pool.rate))
}

/// How long until the bucket is half full, when calls are free whatever a tenant's debt.
pub fn until_free(pool: &Params, meter: &Meter) -> Wait {
    meter.retry(&Params { need: pool.capacity.div_ceil(2), ..*pool })
}
