//! Decides an item on a pool as two ordinary items: the pool's, and one for the tenant's own meter.

use smallvec::SmallVec;

use super::algorithm::{FairCheck, Standing, blank_params};
use crate::{
    algorithm::{Check, Meter, Reading},
    policy::BudgetKey,
    store::{Call, Item},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tenant {
    /// The key of its own meter, which is in the pool's partition.
    pub key: BudgetKey,
    pub weight: u16,
    /// The check is not a call of the tenant's, so the pool does not remember it.
    pub only_reads: bool,
}

impl Tenant {
    /// Tells it apart from the few others that a pool remembers.
    pub fn id(&self) -> u32 {
        u128::from_le_bytes(self.key.digest) as u32
    }
}

/// The key under which a pool remembers its latest tenants. It is stored, so it must not change.
pub fn key_of(pool: BudgetKey) -> BudgetKey {
    pool.tagged(b"a pool's tenants")
}

/// Returns the call with a tenant's item inserted after each pool's item. None if it has no tenants.
#[inline]
pub fn with_tenant_items(call: &Call) -> Option<Box<Call>> {
    call.items.iter().any(|item| item.features.tenant().is_some()).then(|| add_tenant_items(call))
}

#[cold]
fn add_tenant_items(call: &Call) -> Box<Call> {
    let both = |item: &Item| {
        let tenant = item.features.tenant().map(|tenant| Item {
            check: Check { params: blank_params(item.params()), ..item.check },
            ..Item::new(item.place.store, tenant.key, *item.params())
        });
        [Some(item.clone()), tenant]
    };
    let mut expanded = Call::of(call.items.iter().flat_map(both).flatten());
    expanded.vetoed = call.vetoed;
    expanded.into()
}

pub fn is_tenant_item(expanded: &Call, position: usize) -> bool {
    position > 0 && expanded.items[position - 1].features.tenant().is_some()
}

/// A call's fair checks, each with the position of its pool's item.
type FairChecks = SmallVec<[(usize, FairCheck); 1]>;

/// Sets the checks of each pool and tenant from how full the pool is now.
pub fn prepare(
    call: &Call,
    budgets: &[usize],
    meters: &[Meter],
    reserves: &[f64],
    is_barred: impl Fn(usize) -> bool,
    checks: &mut [Check],
) -> FairChecks {
    let mut all = FairChecks::new();
    for (at, item) in call.items.iter().enumerate() {
        if let Some(tenant) = item.features.tenant() {
            let (pool_meter, tenant_meter) = (&meters[budgets[at]], &meters[budgets[at + 1]]);
            let standing =
                Standing { reserve: reserves[at], weight: tenant.weight, is_barred: is_barred(at) };
            let check = FairCheck::new(checks[at], pool_meter, tenant_meter, standing);
            (checks[at], checks[at + 1]) = (check.pool, check.tenant);
            all.push((at, check));
        }
    }
    all
}

/// Merges each tenant's reading into its pool's.
pub fn conclude(
    all: &[(usize, FairCheck)],
    budgets: &[usize],
    meters: &[Meter],
    readings: &mut [Reading],
) {
    for &(at, ref check) in all {
        readings[at] = check.merge(readings[at], readings[at + 1], &meters[budgets[at]]);
    }
}
