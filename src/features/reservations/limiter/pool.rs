//! What a record keeps for a fair or adaptive charge, and how a settle turns that back into features.

use crate::{
    features::{
        adaptive::{Adaptive, AdaptiveCheck, Sample},
        fair::Tenant,
        store::ItemFeatures,
    },
    policy::BudgetKey,
    proto::v1::StoredPool,
    store::Item,
    time::Micros,
};

impl StoredPool {
    /// None if the charge is neither fair nor adaptive. The pool's state is added later, from the receipt.
    pub(super) fn of(charge: &Item) -> Option<Self> {
        let tenant = charge.features.tenant();
        let adaptive = charge.features.adaptive().map(|check| check.settings);
        let Adaptive { min, latency, limit } =
            adaptive.unwrap_or(Adaptive { min: 0, latency: 0, limit: 0 });
        (tenant.is_some() || adaptive.is_some()).then(|| Self {
            capacity: charge.params().capacity,
            tenant: tenant.map(|tenant| tenant.key.digest.to_vec().into()).unwrap_or_default(),
            weight: tenant.map_or(0, |tenant| tenant.weight.into()),
            min,
            latency,
            limit,
            ..Self::default()
        })
    }

    /// The sample for a call settled `now`. A call admitted without its store can report only overload.
    pub(super) fn sample(&self, overloaded: bool, now: Micros) -> Option<Sample> {
        let latency = now.saturating_sub(self.admitted_at);
        let served = Sample::Served { latency, slots: self.slots, was_crowded: self.crowded };
        if overloaded { Some(Sample::Overloaded) } else { (self.slots > 0).then_some(served) }
    }

    /// The features of the item that corrects the charge.
    pub(super) fn features(&self, budget: BudgetKey, sample: Option<Sample>) -> ItemFeatures {
        let Self { min, latency, limit, .. } = *self;
        let key = self.tenant[..].try_into().ok().map(|digest| BudgetKey { digest, ..budget });
        let (settings, weight) =
            (Adaptive { min, latency, limit }, self.weight.clamp(1, u16::MAX.into()) as u16);
        ItemFeatures::NONE.edited(|checks| {
            checks.tenant = key.map(|key| Tenant { key, weight });
            checks.adaptive =
                (limit > 0).then_some(AdaptiveCheck { settings, sample, last_limit: None });
        })
    }
}
