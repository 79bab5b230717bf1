//! What a record keeps of each charge, and the item that amends it.

use std::sync::Arc;

use crate::{
    algorithm::{Kind, Mark, Sample, Terms},
    limiter::Decision,
    policy::{BudgetKey, Calendar, total_price},
    proto::v1::{StoredCharge, StoredLabel, StoredPool, StoredPrice, StoredSettle},
    store::{Item, Label, Receipt, StoreId},
    time::Micros,
};

/// What is to become of a charge.
#[derive(Clone, Copy)]
pub enum Amendment {
    /// A permit is freed whatever this is.
    Cost(u64),
    Renewal,
}

impl StoredSettle {
    /// Whatever it leaves out keeps its estimate.
    pub fn cost_of(&self, charge: &StoredCharge) -> u64 {
        if charge.prices.is_empty() {
            return self.cost.unwrap_or(charge.estimate);
        }
        total_price(charge.prices.iter().map(|StoredPrice { name, weight, estimate }| {
            (*weight, *self.amounts.get(name).unwrap_or(estimate))
        }))
    }
}

impl StoredCharge {
    /// For the item of the decision's limit at `index`, before its store has seen it.
    pub(super) fn of(decision: &Decision, index: usize, item: &Item) -> Self {
        let (applied, terms) = (&decision.limits[index], item.terms());
        let limit = &*applied.limit;
        let descriptor = decision.descriptor_of(index);
        let prices = limit.prices.iter().flat_map(|prices| prices.with(&decision.amounts));
        let price = |(name, weight, estimate): (&str, _, _)| StoredPrice {
            name: name.into(),
            weight,
            estimate,
        };
        let name = limit.prices.as_ref().map(|_| limit.public_name.to_string());
        Self {
            hold: limit.hold.unwrap_or(0),
            calendar: limit.calendar.as_ref().map(Calendar::to_string).unwrap_or_default(),
            anchor: applied.calendar().and_then(Calendar::anchor).unwrap_or_default(),
            prices: prices.map(price).collect(),
            rule: decision.descriptors[descriptor].rule_of(index).map_or(0, |rule| rule.tag),
            descriptor: descriptor as u32,
            name: name.unwrap_or_default(),
            is_fixed: applied.hold().is_none() || limit.cost.is_some() && !terms.kind.has_permits(),
            ..Self::default()
        }
        .made_as(item)
    }

    /// The same charge, made on an item's budget and terms.
    pub(super) fn made_as(self, item: &Item) -> Self {
        let terms = item.terms();
        Self {
            digest: item.key.digest.to_vec().into(),
            partition: item.key.partition.into(),
            kind: terms.kind as u32,
            period: terms.period,
            rate: terms.rate,
            ceiling: terms.ceiling,
            estimate: terms.cost,
            mark: Mark::number(terms.mark),
            label: item.place.label.as_ref().map(|label| StoredLabel {
                domain: label.domain.to_string(),
                name: label.name.to_string(),
                owner: label.owner.clone(),
            }),
            pool: StoredPool::of(item),
            is_unconditional: terms.is_unconditional(),
            ..self
        }
    }

    /// Adds what its store said when it made the charge `at` that moment.
    pub(super) fn add_receipt(&mut self, receipt: &Receipt, at: Micros) {
        // An estimate of nothing has a window, but no entry in a log.
        let has_windows = Kind::numbered(self.kind).is_some_and(Kind::has_windows);
        if self.mark == 0 && (self.estimate > 0 || has_windows) {
            self.mark = receipt.mark;
        }
        if let Some(pool) = &mut self.pool {
            (pool.admitted_at, pool.slots) = (at, receipt.limit.into());
            pool.crowded = Sample::is_crowded(receipt.used.into(), pool.slots);
        }
    }

    pub fn is_permit(&self) -> bool {
        Kind::numbered(self.kind).is_some_and(Kind::has_permits)
    }

    /// Its cost is 0 if there is nothing to change. None if the charge makes no sense.
    pub(super) fn amended(
        &self,
        amendment: Amendment,
        sample: Option<Sample>,
        store: StoreId,
        now: Micros,
    ) -> Option<Item> {
        let Self { period, rate, ceiling, estimate, mark, .. } = *self;
        let kind = Kind::numbered(self.kind)?;
        let calendar = Calendar::parse(&self.calendar)
            .map(|plain| plain.anchored_at(self.anchor.as_bytes()).unwrap_or(plain));
        let made = Terms {
            edges: calendar.as_ref().map(|calendar| calendar.edges(now)).unwrap_or_default(),
            mark: kind.mark(mark),
            capacity: self.pool.as_ref().map_or(rate, |pool| pool.capacity),
            ..Terms::of_past_charge(kind, period, rate, ceiling)
        };
        let terms = match amendment {
            Amendment::Renewal => made.topping_up(kind.has_permits().into()),
            Amendment::Cost(_) if kind.has_permits() => made.giving_back(1),
            Amendment::Cost(cost) if cost < estimate => made.giving_back(estimate - cost),
            // Only a ledger keeps a window that has ended. Elsewhere the cost must not escape with it.
            Amendment::Cost(cost) if kind.has_windows() && self.label.is_none() => {
                made.marked(None).topping_up(cost - estimate)
            }
            Amendment::Cost(cost) => made.topping_up(cost - estimate),
        };
        let key = BudgetKey::new(self.digest[..].try_into().ok()?, self.partition as u8);
        let mut item = Item::new(store, key, terms);
        item.pool = self.pool.as_ref().map(|pool| pool.read(key, sample).into());
        item.place.label = self.label.clone().map(|StoredLabel { domain, name, owner }| {
            let (domain, name) = (domain.into(), name.into());
            Arc::new(Label { domain, name, owner, calendar, granted: 0, is_dated: true })
        });
        Some(item)
    }
}
