//! Finds a call's tenant.

use super::store::Tenant;
use crate::policy::{BudgetKey, Limit, Owners};

pub fn plan(limit: &Limit, owners: &Owners, pool: BudgetKey, only_reads: bool) -> Option<Tenant> {
    let fair = limit.features.fair.as_ref()?;
    Some(Tenant { key: owners.tenant_key(fair, pool), weight: fair.weight, only_reads })
}
