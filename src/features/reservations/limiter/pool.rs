//! What a record keeps for a fair or adaptive charge, and how a settle turns that back into features.

use crate::{
    features::{
        adaptive::{Adaptive, AdaptiveCheck, Sample},
        fair::Tenant,
        store::ItemFeatures,
    },
    policy::BudgetKey,
    proto::v1::{StoredPool, StoredSettle},
    store::Item,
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

    /// What a settle tells an adaptive limit. None for a call that was admitted without its store.
    pub(super) fn sample(&self, settle: &StoredSettle) -> Option<Sample> {
        (self.slots > 0).then(|| Sample {
            is_overloaded: settle.overloaded || self.overload_statuses.contains(&settle.status),
            latency: settle.asked_at.saturating_sub(self.admitted_at),
            slots: self.slots,
            used: self.used,
        })
    }

    /// The features of the item that corrects the charge.
    pub(super) fn features(&self, budget: BudgetKey, sample: Option<Sample>) -> ItemFeatures {
        let Self { min, latency, limit, .. } = *self;
        let key = self.tenant[..].try_into().ok().map(|digest| BudgetKey { digest, ..budget });
        let (settings, weight) =
            (Adaptive { min, latency, limit }, self.weight.clamp(1, u16::MAX.into()) as u16);
        ItemFeatures::NONE.edited(|checks| {
            checks.tenant = key.map(|key| Tenant { key, weight, only_reads: false });
            checks.adaptive =
                (limit > 0).then_some(AdaptiveCheck { settings, sample, last_limit: None });
        })
    }
}
