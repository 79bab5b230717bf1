//! Decides a check on a pool as ordinary checks: the pool's, and after it its tenant's.

use std::num::NonZeroU32;

use super::{
    decision::{Check, Reading},
    fair,
    meter::{Meter, Wait},
    params::{Action, ChargePosition},
};

/// One check on a pool, between working out its parameters and reading its result.
pub struct PoolCheck {
    pub pool: Check,
    pub tenant: Option<Check>,
    adapted_limit: Option<u64>,
    price: u64,
    /// False if one of the two does not fit, so that neither may be charged.
    is_due: bool,
}

impl PoolCheck {
    pub fn new(mut pool: Check, adapted_limit: Option<u64>) -> Self {
        pool.params.capacity = adapted_limit.unwrap_or(pool.params.capacity);
        Self { pool, tenant: None, adapted_limit, price: 0, is_due: true }
    }

    pub fn add_tenant(&mut self, pool: &Meter, tenant: &Meter, weight: u16) {
        let mut params = fair::tenant_params(&self.pool.params, pool.used(), tenant.used(), weight);
        if !params.kind.has_permits() {
            self.price = fair::price(&self.pool.params, pool.used());
        }
        // A shadow's call, or a quota's, is admitted even if only one of them fits.
        self.is_due = params.action != Action::ChargeAdmitted
            || pool.would_fit(&self.pool.params) && tenant.would_fit(&params);
        if !self.is_due {
            (self.pool.params.cost, params.cost) = (0, 0);
        }
        self.tenant = Some(Check { params, ..self.pool });
    }

    /// One reading for the two. `meter` is the pool's.
    pub fn merge(&self, pool: Reading, tenant: Option<Reading>, meter: &Meter) -> Reading {
        let narrow = |limit: u64| NonZeroU32::new(limit.try_into().unwrap_or(u32::MAX));
        let mut reading = Reading { adapted_limit: self.adapted_limit.and_then(narrow), ..pool };
        let Some(tenant) = tenant else { return reading };
        reading.charged &= self.is_due;
        let priced = (self.price > 0).then_some(ChargePosition::Price(self.price));
        reading.charge_position = pool.charge_position.or(priced).filter(|_| reading.charged);
        if !tenant.fits {
            let retry = match self.pool.params.kind.has_permits() {
                true => Wait::UNKNOWN,
                false => tenant.retry.min(fair::until_free(&self.pool.params, meter)),
            };
            reading.retry = pool.retry.max(retry);
            (reading.fits, reading.is_over_share, reading.remaining) = (false, true, 0);
        }
        reading
    }
}
