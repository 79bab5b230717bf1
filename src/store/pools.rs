//! Turns a call on pools into one of ordinary checks, and their readings back, for any store.

use smallvec::SmallVec;

use super::call::{Call, Item};
use crate::algorithm::{Check, Meter, PoolCheck, Readings, fair};

/// The call with an item for each tenant, just after its pool's. None for a call on no pool.
#[inline]
pub fn with_tenants(call: &Call) -> Option<Box<Call>> {
    call.is_pooled().then(|| add_tenants(call))
}

#[cold]
fn add_tenants(call: &Call) -> Box<Call> {
    let both = |item: &Item| {
        let tenant = item.tenant().map(|tenant| Item {
            check: Check { params: fair::blank_params(item.params()), ..item.check },
            ..Item::new(item.place.store, tenant.key, *item.params())
        });
        [Some(item.clone()), tenant]
    };
    let mut expanded = Call::of(call.items.iter().flat_map(both).flatten());
    expanded.vetoed = call.vetoed;
    expanded.into()
}

/// The checks of a call that [`with_tenants`] gave, as the pools stand now.
pub struct PoolChecks {
    /// One for each item.
    pub checks: SmallVec<[Check; 2]>,
    /// For each item that is no tenant's, its meter's position and what its reading is merged by.
    merges: SmallVec<[(usize, PoolCheck); 1]>,
}

impl PoolChecks {
    /// `budgets` has each item's position in `meters`. `adapt` gives an item's adaptive limit.
    pub fn new(
        call: &Call,
        budgets: &[usize],
        meters: &[Meter],
        mut adapt: impl FnMut(&Item, &Meter) -> Option<u64>,
    ) -> Self {
        let (mut checks, mut merges) = (SmallVec::new(), SmallVec::new());
        while let Some(item) = call.items.get(checks.len()) {
            let budget = budgets[checks.len()];
            let mut own = PoolCheck::new(item.check, adapt(item, &meters[budget]));
            if let Some(tenant) = item.tenant() {
                own.add_tenant(&meters[budget], &meters[budgets[checks.len() + 1]], tenant.weight);
            }
            checks.push(own.pool);
            checks.extend(own.tenant);
            merges.push((budget, own));
        }
        Self { checks, merges }
    }

    /// A reading for each item of the call as it was given, with its meter's position.
    pub fn merge(&self, readings: &Readings, meters: &[Meter]) -> (Readings, SmallVec<[usize; 4]>) {
        let mut readings = readings.iter().copied();
        let merge = |(budget, own): &(usize, PoolCheck)| {
            let pool = readings.next()?;
            let tenant = own.tenant.and_then(|_| readings.next());
            Some((own.merge(pool, tenant, &meters[*budget]), *budget))
        };
        self.merges.iter().filter_map(merge).unzip()
    }
}
