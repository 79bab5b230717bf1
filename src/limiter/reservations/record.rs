//! What a reservation keeps of each charge, and the amendment that settles or renews it.

use crate::{
    algorithm::{Kind, Mark, Terms},
    policy::{BudgetKey, Calendar, Limit},
    proto::v1::StoredCharge,
    store::{Claim, Item, StoreId},
    time::Micros,
};

/// `store` is the name of the charge's store, or empty for the default.
pub fn describe(charge: &Item, store: &str, limit: &Limit, hold: Micros) -> StoredCharge {
    let terms = charge.terms();
    StoredCharge {
        digest: charge.key.digest.to_vec().into(),
        partition: charge.key.partition.into(),
        kind: terms.kind as u32,
        period: terms.period,
        rate: terms.rate,
        ceiling: terms.ceiling,
        estimate: terms.cost,
        mark: Mark::number(terms.mark),
        hold,
        calendar: limit.calendar.as_ref().map(Calendar::to_string).unwrap_or_default(),
        store: store.to_owned(),
    }
}

/// Its cost is 0 if there is nothing to change. None if the record makes no sense.
pub fn amendment(charge: &StoredCharge, store: StoreId, claim: Claim, now: Micros) -> Option<Item> {
    let StoredCharge { period, rate, ceiling, estimate, mark, .. } = *charge;
    let kind = Kind::numbered(charge.kind)?;
    let calendar = Calendar::parse(&charge.calendar);
    let made = Terms {
        edges: calendar.map(|calendar| calendar.edges(now)).unwrap_or_default(),
        mark: kind.mark(mark),
        ..Terms::of_past_charge(kind, period, rate, ceiling)
    };
    let actual = match claim {
        Claim::Settle { cost: Some(cost) } => cost,
        Claim::Settle { cost: None } | Claim::Renew => estimate,
    };
    let terms = match claim {
        Claim::Settle { .. } if kind.has_permits() => made.giving_back(1),
        Claim::Renew if kind.has_permits() => made.topping_up(1),
        _ if actual < estimate => made.giving_back(estimate - actual),
        // To the current window: its own may have ended, and the cost must not escape.
        _ if kind.has_windows() => made.marked(None).topping_up(actual - estimate),
        _ => made.topping_up(actual - estimate),
    };
    let key = BudgetKey::new(charge.digest[..].try_into().ok()?, charge.partition as u8);
    Some(Item::new(store, key, terms))
}
