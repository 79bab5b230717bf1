//! What a record keeps of each charge, and how to build the item that corrects it.

use std::sync::Arc;

use crate::{
    algorithm::{ChargePosition, Kind, Params},
    features::{adaptive::Sample, calendars::Calendar, notify::Share},
    limiter::Decision,
    policy::BudgetKey,
    proto::v1::{StoredCharge, StoredLabel, StoredPool, StoredSettle},
    store::{Item, Label, Receipt, StoreId},
    time::Micros,
};

/// How a charge is to be corrected.
#[derive(Clone, Copy)]
pub enum Correction {
    /// Replaces the estimate with this cost. A permit is freed whatever the cost is.
    Cost(u64),
    Renewal,
}

impl StoredSettle {
    /// The actual cost of a charge. Any figure that the settle leaves out keeps its estimate.
    pub fn cost_of(&self, charge: &StoredCharge) -> u64 {
        if charge.prices.is_empty() {
            return self.cost.unwrap_or(charge.estimate);
        }
        charge.price_of(|name| self.amounts.get(name).copied()).unwrap_or(charge.estimate)
    }
}

impl StoredCharge {
    /// Describes the charge for the decision's limit at `index`, before its item has been sent.
    pub(super) fn of(decision: &Decision, index: usize, item: &Item) -> Self {
        let (applied, params) = (&decision.limits[index], item.params());
        let limit = &*applied.limit;
        let descriptor = decision.descriptor_of(index);
        let name = limit.features.prices.as_ref().map(|_| limit.public_name.to_string());
        let mut charge = Self {
            hold: limit.features.hold.unwrap_or(0),
            calendar: limit.features.calendar.as_ref().map(Calendar::to_string).unwrap_or_default(),
            anchor: applied.calendar().and_then(Calendar::anchor).unwrap_or_default(),
            rule: decision.descriptors[descriptor].rule_of(index).map_or(0, |rule| rule.tag),
            descriptor_index: descriptor as u32,
            name: name.unwrap_or_default(),
            is_fixed: applied.hold().is_none()
                || limit.cost.is_some() && !params.kind.has_permits(),
            is_pausable: limit.features.is_pausable,
            ..Self::default()
        }
        .with_item(item);
        if let Some(prices) = &limit.features.prices {
            charge = charge.with_prices(prices, &decision.amounts);
        }
        if let Some(pool) = &mut charge.pool {
            pool.overload_statuses = limit.features.overload_statuses.to_vec();
        }
        charge
    }

    /// Fills in the charge's budget and parameters from `item`.
    pub(super) fn with_item(self, item: &Item) -> Self {
        let params = item.params();
        Self {
            digest: item.key.digest.to_vec().into(),
            partition: item.key.partition.into(),
            kind: params.kind as u32,
            period: params.period,
            rate: params.rate,
            ceiling: params.ceiling,
            estimate: params.cost,
            charge_position: ChargePosition::number(params.charge_position),
            label: item.place.label.as_ref().map(|label| StoredLabel {
                domain: label.domain.to_string(),
                name: label.name.to_string(),
                owner: label.owner.clone(),
                notify: label
                    .notify
                    .iter()
                    .flat_map(|shares| shares.iter())
                    .map(|share| share.0)
                    .collect(),
            }),
            pool: StoredPool::of(item),
            is_unconditional: params.is_unconditional(),
            queues: params.queues,
            delays_call: params.queues && !params.shadow && params.cost > 0,
            ..self
        }
    }

    /// Adds the details that the store reported when it made the charge, at time `at`.
    pub(super) fn add_receipt(&mut self, receipt: &Receipt, at: Micros) {
        // A zero estimate belongs to a window, but creates no entry in a log.
        let has_windows = Kind::numbered(self.kind).is_some_and(Kind::has_windows);
        if self.charge_position == 0 && !self.queues && (self.estimate > 0 || has_windows) {
            self.charge_position = receipt.charge_position;
        }
        if let Some(pool) = &mut self.pool {
            (pool.admitted_at, pool.slots) = (at, receipt.limit.into());
            pool.used = receipt.used.into();
        }
    }

    pub fn is_permit(&self) -> bool {
        Kind::numbered(self.kind).is_some_and(Kind::has_permits)
    }

    /// Returns the item that makes the correction, with cost 0 if nothing changes. None if the charge is
    /// corrupt.
    pub(super) fn corrected(
        &self,
        correction: Correction,
        sample: Option<Sample>,
        store: StoreId,
        now: Micros,
    ) -> Option<Item> {
        let Self { period, rate, ceiling, estimate, charge_position, .. } = *self;
        let kind = Kind::numbered(self.kind)?;
        let calendar = Calendar::parse(&self.calendar)
            .map(|plain| plain.anchored_at(self.anchor.as_bytes()).unwrap_or(plain));
        let made = Params {
            boundaries: calendar
                .as_ref()
                .map(|calendar| calendar.boundaries(now))
                .unwrap_or_default(),
            charge_position: kind.charge_position(charge_position),
            capacity: self.pool.as_ref().map_or(rate, |pool| pool.capacity),
            ..Params::of_past_charge(kind, period, rate, ceiling)
        };
        let params = match correction {
            Correction::Renewal => made.as_extra_charge(kind.has_permits().into()),
            Correction::Cost(_) if kind.has_permits() => made.as_refund(1),
            Correction::Cost(cost) if cost < estimate => made.as_refund(estimate - cost),
            // Only a ledger keeps ended windows. Elsewhere, charge the open one so the cost is not lost.
            Correction::Cost(cost) if kind.has_windows() && self.label.is_none() => {
                made.at_position(None).as_extra_charge(cost - estimate)
            }
            Correction::Cost(cost) => made.as_extra_charge(cost - estimate),
        };
        let key = BudgetKey::new(self.digest[..].try_into().ok()?, self.partition as u8);
        let mut item = Item::new(store, key, params);
        item.features =
            self.pool.as_ref().map(|pool| pool.features(key, sample)).unwrap_or_default();
        item.place.label = self.label.clone().map(|StoredLabel { domain, name, owner, notify }| {
            let (domain, name) = (domain.into(), name.into());
            let notify = (!notify.is_empty()).then(|| notify.into_iter().map(Share).collect());
            let (granted, may_be_stale, is_suspended) = (None, true, false);
            Arc::new(Label {
                domain,
                name,
                owner,
                calendar,
                granted,
                may_be_stale,
                overridden: None,
                is_suspended,
                spends_credit: !self.is_unconditional,
                notify,
            })
        });
        Some(item)
    }
}
