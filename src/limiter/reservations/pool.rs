//! What a reservation keeps of a charge's pool, and what a settle then tells the pool.

use crate::{
    algorithm::{Adaptive, Sample},
    policy::BudgetKey,
    proto::v1::StoredPool,
    store::{Item, Pool, Tenant},
    time::Micros,
};

impl StoredPool {
    /// None if the charge is in no pool. Its receipt tells how the pool stood.
    pub(super) fn of(charge: &Item) -> Option<Self> {
        let Pool { tenant, adaptive, .. } = **charge.pool.as_ref()?;
        let adaptive = adaptive.unwrap_or(Adaptive { min: 0, latency: 0, limit: 0 });
        Some(Self {
            capacity: charge.params().capacity,
            tenant: tenant.map(|own| own.key.digest.to_vec().into()).unwrap_or_default(),
            weight: tenant.map_or(0, |own| own.weight.into()),
            min: adaptive.min,
            latency: adaptive.latency,
            limit: adaptive.limit,
            ..Self::default()
        })
    }

    /// How a call went that is settled `now`. One that its store never judged shows only trouble.
    pub(super) fn sample(&self, overloaded: bool, now: Micros) -> Option<Sample> {
        let latency = now.saturating_sub(self.admitted_at);
        let served = Sample::Served { latency, slots: self.slots, was_crowded: self.crowded };
        if overloaded { Some(Sample::Overloaded) } else { (self.slots > 0).then_some(served) }
    }

    pub(super) fn read(&self, budget: BudgetKey, sample: Option<Sample>) -> Pool {
        let Self { min, latency, limit, .. } = *self;
        let key = self.tenant[..].try_into().ok().map(|digest| BudgetKey { digest, ..budget });
        let adaptive = (limit > 0).then_some(Adaptive { min, latency, limit });
        Pool {
            tenant: key
                .map(|key| Tenant { key, weight: self.weight.clamp(1, u16::MAX.into()) as u16 }),
            adaptive,
            sample: adaptive.and(sample),
            last_limit: None,
        }
    }
}
