//! Writes a call's reservation before the call is decided, so that the store can open it in the same
//! step. If the verdict's charges are not the ones foreseen, the draft's id is never given out.

use prost::Message;

use super::{Reservations, amendable, ids::Id};
use crate::{
    algorithm::Mark,
    limiter::Decision,
    proto::v1::StoredReservation,
    store::{Call, Item, Rider, StoreId, Verdict},
};

const MOST_ITEMS: usize = 16;

impl Reservations {
    /// Gives the call a rider, if it can have one, and gives the rider's id.
    pub fn draft(&self, decision: &Decision<'_>, call: &mut Call) -> Option<Id> {
        let hold = decision.limits.iter().filter_map(|applied| applied.hold()).max()?;
        let is_at_home =
            |item: &Item| item.place.store == StoreId::DEFAULT && item.place.classic_key.is_none();
        if call.items.len() > MOST_ITEMS || !call.items.iter().all(is_at_home) {
            return None;
        }
        let partitions =
            Some(self.store().partitions_beside(&call.items[0])).filter(|&all| all != 0)?;
        let (mut record, mut charges) = (StoredReservation::default(), Vec::new());
        for index in amendable(decision, call) {
            // A store that settles a rider by itself knows no prices.
            let is_plain = decision.limits[index].limit.prices.is_none();
            let charge = self.foresee(&call.items[index]).filter(|_| is_plain)?;
            record.add(decision, index, &charge, "", || self.stores.of(&charge).now());
            charges.push(charge);
        }
        let id = self.ids.lock().take(partitions)?;
        let shortest_hold = record.charges.iter().map(|charge| charge.hold).fold(hold, u64::min);
        let rider =
            Rider { key: id.key, hold, shortest_hold, contents: record.encode_to_vec(), charges };
        call.rider = Some(rider.into());
        Some(id)
    }

    /// The charge that an item makes if its call is admitted. None if only the store can tell.
    fn foresee(&self, item: &Item) -> Option<Item> {
        let terms = item.terms();
        let mark = match terms.kind {
            // Its call is admitted whether it fits or not.
            _ if terms.shadow || item.check.quota.is_some() => return None,
            // What it pays its pool, or tells it, depends on how the pool stands.
            _ if item.pool.is_some() => return None,
            kind if kind.has_permits() => terms.mark,
            kind if kind.is_large() => return None,
            kind if kind.has_windows() => {
                Some(Mark::Window(terms.cycle().window_end(self.stores.of(item).now())))
            }
            _ => None,
        };
        Some(item.with_terms(terms.marked(mark)))
    }
}

/// Whether the store has opened the call's rider, and that lists just what the verdict charged.
pub fn came_true(decision: &Decision<'_>, call: &Call, verdict: &Verdict) -> bool {
    let made = amendable(decision, call)
        .flat_map(|index| verdict.outcomes[index].charges(&call.items[index]));
    let foreseen = call.rider.iter().flat_map(|rider| &rider.charges).cloned();
    verdict.is_reserved && made.eq(foreseen)
}
