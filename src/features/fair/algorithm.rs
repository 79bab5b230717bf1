//! Shares one budget, the pool, among tenants. Each tenant has its own meter, and a call must fit both.
//!
//! The store first works out the *reserve*: the part of the pool that this tenant cannot simply take,
//! because of the others that have called lately. [`bucket`] and [`permits`] each do that in their own way.

pub mod bucket;
pub mod permits;

#[cfg(test)]
mod tests;

use crate::algorithm::{Action, ChargePosition, Check, Meter, Params, Reading, Shortage, Wait};

/// The parameters for opening a tenant's meter. For a bucket, it counts microseconds of debt, and drains in
/// real time.
pub fn blank_params(pool: &Params) -> Params {
    match pool.kind {
        kind if kind.has_permits() => *pool,
        kind => Params::of_past_charge(kind, 1, 1, 0),
    }
}

/// What the store has found for one check on a pool.
#[derive(Clone, Copy)]
pub struct Standing {
    pub reserve: f64,
    pub weight: u16,
    /// Whether the pool's check fails whatever its state.
    pub is_barred: bool,
}

/// A check on a pool, split into two ordinary checks: the pool's and its tenant's.
pub struct FairCheck {
    pub pool: Check,
    pub tenant: Check,
    reserve: f64,
    price: u64,
    /// False if one of the two checks does not fit, so that neither may be charged.
    is_due: bool,
}

impl FairCheck {
    pub fn new(mut check: Check, pool: &Meter, tenant: &Meter, standing: Standing) -> Self {
        let Standing { reserve, weight, is_barred } = standing;
        let (asked, used) = (&check.params, pool.used());
        let (mut params, price) = match asked.kind.has_permits() {
            true => (permits::tenant_params(asked, used, reserve as u64), 0),
            false => {
                let price = bucket::price(asked, used, reserve);
                (bucket::tenant_params(asked, price, reserve, weight), price)
            }
        };
        // A shadow or quota check may not deny the call, so make sure that both are charged or neither is.
        let is_due = params.action != Action::ChargeAdmitted
            || !asked.shadow && check.quota.is_none()
            || !is_barred && pool.would_fit(asked) && tenant.would_fit(&params);
        if !is_due {
            (check.params.cost, params.cost) = (0, 0);
        }
        Self { pool: check, tenant: Check { params, ..check }, reserve, price, is_due }
    }

    /// Combines the readings of the two checks into one. `meter` is the pool's.
    pub fn merge(&self, pool: Reading, tenant: Reading, meter: &Meter) -> Reading {
        let params = &self.pool.params;
        let mut reading = Reading { charged: pool.charged && self.is_due, ..pool };
        let priced = (self.price > 0).then_some(ChargePosition::Price(self.price));
        reading.charge_position = pool.charge_position.or(priced).filter(|_| reading.charged);
        if !params.kind.has_permits() {
            reading.price = bucket::price(params, pool.used, self.reserve) as u32;
        }
        if !tenant.fits {
            let retry = match params.kind.has_permits() {
                true => Wait::UNKNOWN,
                false => tenant.retry.min(bucket::until_free(params, meter)),
            };
            reading.retry = pool.retry.max(retry);
            (reading.fits, reading.shortage, reading.remaining) = (false, Some(Shortage::Share), 0);
        }
        reading
    }
}
