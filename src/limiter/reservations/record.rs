//! What a reservation keeps of each charge, and the amendment that settles or renews it.

use std::sync::Arc;

use prost::Message;

use crate::{
    algorithm::{Kind, Mark, Terms},
    limiter::Decision,
    policy::{Amounts, BudgetKey, Calendar, total_price},
    proto::v1::{StoredCharge, StoredLabel, StoredPool, StoredPrice, StoredReservation},
    store::{Claim, Claimed, Item, Label, StoreId},
    time::Micros,
};

/// What a settle replaces the estimates with. Whatever it leaves out keeps its estimate.
#[derive(Clone, Default)]
pub struct Actual {
    pub cost: Option<u64>,
    pub amounts: Amounts,
    /// The service turned the call away, or timed out.
    pub overloaded: bool,
}

impl From<Option<u64>> for Actual {
    fn from(cost: Option<u64>) -> Self {
        Self { cost, ..Self::default() }
    }
}

impl Actual {
    pub fn cost_of(&self, charge: &StoredCharge) -> u64 {
        if charge.prices.is_empty() {
            return self.cost.unwrap_or(charge.estimate);
        }
        total_price(charge.prices.iter().map(|StoredPrice { name, weight, estimate }| {
            (*weight, *self.amounts.get(name.as_bytes()).unwrap_or(estimate))
        }))
    }
}

impl StoredReservation {
    /// Adds a charge made for the decision's limit at `index`. `store` is the name of the charge's
    /// store, or empty for the default. `now` reads that store's clock.
    pub(super) fn add(
        &mut self,
        decision: &Decision,
        index: usize,
        charge: &Item,
        store: &str,
        now: impl FnOnce() -> Micros,
    ) {
        let (applied, terms) = (&decision.limits[index], charge.terms());
        let limit = &*applied.limit;
        let descriptor = decision.descriptor_of(index);
        let prices = limit.prices.iter().flat_map(|prices| prices.with(&decision.amounts));
        let price = |(name, weight, estimate): (&str, _, _)| StoredPrice {
            name: name.into(),
            weight,
            estimate,
        };
        let is_priced = limit.prices.is_some();
        let list = if is_priced { &mut self.priced_charges } else { &mut self.charges };
        list.push(StoredCharge {
            digest: charge.key.digest.to_vec().into(),
            partition: charge.key.partition.into(),
            kind: terms.kind as u32,
            period: terms.period,
            rate: terms.rate,
            ceiling: terms.ceiling,
            estimate: terms.cost,
            mark: Mark::number(terms.mark),
            hold: limit.hold.unwrap_or(0),
            calendar: limit.calendar.as_ref().map(Calendar::to_string).unwrap_or_default(),
            anchor: applied.calendar().and_then(Calendar::anchor).unwrap_or_default(),
            label: charge.place.label.as_ref().map(|label| StoredLabel {
                domain: label.domain.to_string(),
                name: label.name.to_string(),
                owner: label.owner.clone(),
            }),
            pool: charge
                .pool
                .as_ref()
                .and_then(|_| StoredPool::of(charge, &applied.reading, now())),
            store: store.to_owned(),
            prices: prices.map(price).collect(),
            rule: decision.descriptors[descriptor].rule.map_or(0, |rule| rule.tag),
            descriptor: descriptor as u32,
            name: if is_priced { limit.public_name.to_string() } else { String::new() },
        });
    }
}

/// The charges whose own `hold` has not ended. None if the record makes no sense.
pub fn held_charges(claimed: &Claimed) -> Option<Vec<StoredCharge>> {
    let StoredReservation { mut charges, priced_charges } =
        StoredReservation::decode(&claimed.contents[..]).ok()?;
    charges.extend(priced_charges);
    charges.retain(|charge| claimed.age < charge.hold);
    Some(charges)
}

/// Its cost is 0 if there is nothing to change. None if the record makes no sense.
pub fn amendment(
    charge: &StoredCharge,
    store: StoreId,
    claim: Claim,
    actual: &Actual,
    now: Micros,
) -> Option<Item> {
    let StoredCharge { period, rate, ceiling, estimate, mark, .. } = *charge;
    let kind = Kind::numbered(charge.kind)?;
    let calendar = Calendar::parse(&charge.calendar)
        .map(|plain| plain.anchored_at(charge.anchor.as_bytes()).unwrap_or(plain));
    let made = Terms {
        edges: calendar.as_ref().map(|calendar| calendar.edges(now)).unwrap_or_default(),
        mark: kind.mark(mark),
        capacity: charge.pool.as_ref().map_or(rate, |pool| pool.capacity),
        ..Terms::of_past_charge(kind, period, rate, ceiling)
    };
    let sample = charge.pool.as_ref().filter(|_| claim != Claim::Renew);
    let sample = sample.and_then(|pool| pool.sample(actual.overloaded, now));
    let actual = if claim == Claim::Renew { estimate } else { actual.cost_of(charge) };
    let terms = match claim {
        Claim::Settle { .. } if kind.has_permits() => made.giving_back(1),
        Claim::Renew if kind.has_permits() => made.topping_up(1),
        _ if actual < estimate => made.giving_back(estimate - actual),
        // To the current window: its own may have ended, and the cost must not escape.
        _ if kind.has_windows() => made.marked(None).topping_up(actual - estimate),
        _ => made.topping_up(actual - estimate),
    };
    let key = BudgetKey::new(charge.digest[..].try_into().ok()?, charge.partition as u8);
    let mut item = Item::new(store, key, terms);
    item.pool = charge.pool.as_ref().map(|pool| pool.read(key, sample).into());
    item.place.label = charge.label.clone().map(|StoredLabel { domain, name, owner }| {
        Arc::new(Label {
            domain: domain.into(),
            name: name.into(),
            owner,
            calendar,
            is_dated: true,
        })
    });
    Some(item)
}
