//! What one shard of the memory store knows of each pool's tenants.

use super::algorithm::{
    bucket::Callers,
    permits::{Asker, Claims},
};
use crate::{
    algorithm::{Meter, Params},
    features::table::{Expiring, Table},
    policy::BudgetKey,
    store::Item,
    time::Micros,
};

pub struct Pools {
    buckets: Table<Callers>,
    permits: Table<Claims>,
}

impl Expiring for Callers {
    fn expires_at(&self) -> Micros {
        self.expires_at()
    }
}

impl Expiring for Claims {
    fn expires_at(&self) -> Micros {
        self.expires_at()
    }
}

impl Pools {
    pub fn new(capacity: usize) -> Self {
        Self { buckets: Table::new(capacity), permits: Table::new(capacity) }
    }

    /// Notes an item's call, and returns its reserve. `meters` are the pool's and the tenant's, and `limit`
    /// is the adaptive one.
    pub fn reserve_for(
        &mut self,
        item: &Item,
        [pool, own]: [&Meter; 2],
        limit: Option<u64>,
        is_barred: bool,
    ) -> f64 {
        let (Some(tenant), params) = (item.features.tenant(), item.params()) else { return 0.0 };
        let (id, is_call) = (tenant.id(), !tenant.only_reads && !is_barred);
        if !params.kind.has_permits() {
            return self.buckets.edit(item.key, |all| all.reserve_for(id, params, pool, is_call));
        }
        let asker =
            Asker { id, weight: tenant.weight, priority: params.capacity, held: own.used() };
        let params = Params { capacity: limit.unwrap_or(params.capacity), ..*params };
        self.permits.edit(item.key, |all| all.reserve_for(asker, &params, pool, is_call)) as f64
    }

    pub fn remove(&mut self, pool: BudgetKey) {
        self.buckets.remove(pool);
        self.permits.remove(pool);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.buckets.remove_expired(now);
        self.permits.remove_expired(now);
    }

    pub fn len(&self) -> usize {
        self.buckets.len() + self.permits.len()
    }
}
