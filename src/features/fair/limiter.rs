//! Finds a call's tenant, and says whether a denial was due to the pool or to the tenant's share.

use super::store::Tenant;
use crate::{
    limiter::Applied,
    policy::{BudgetKey, Limit, Owners},
};

pub fn plan(limit: &Limit, owners: &Owners, pool: BudgetKey) -> Option<Tenant> {
    let fair = limit.features.fair.as_ref()?;
    Some(Tenant { key: owners.tenant_key(fair, pool), weight: fair.weight })
}

impl Applied<'_> {
    /// What ran out, "share" or "pool", if the limit has `fair` and the store says the call does not fit.
    pub fn shortage(&self) -> Option<&'static str> {
        let is_short = self.limit.features.fair.is_some() && !self.reading.fits && !self.degraded;
        if self.reading.is_over_share { Some("share") } else { is_short.then_some("pool") }
    }
}
