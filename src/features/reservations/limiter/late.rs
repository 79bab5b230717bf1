//! Prepares the late records of a call: those for stores that gave no verdict before it was admitted.

use super::{
    opening::Attempt,
    parts::Part,
    update::{Kind, LateRecord, Update, UpdateResult},
};
use crate::{
    algorithm::{Action, ChargePosition},
    features::store::ItemFeatures,
    proto::v1::StoredRecord,
    store::{Call, Charge, Item, StoreId, Verdict},
};

impl Attempt {
    /// Flags the uncharged parts as late in the id, and prepares their records. A repeat does this for each
    /// part that it has not joined, since the first attempt may have been abandoned before writing it.
    pub(super) async fn note_late_parts(&mut self, call: &Call, verdict: &Verdict) {
        let late: Vec<_> =
            (0..self.parts.len()).filter(|&at| !self.parts[at].is_charged()).collect();
        if late.is_empty() {
            return;
        }
        let now = self.reservations.shared.clock.now();
        for place in self.id.places.iter_mut().filter(|place| !place.is_late) {
            if late.iter().any(|&at| self.parts[at].place == *place) {
                (place.is_late, self.id.admitted_at) = (true, now);
            }
        }
        for position in late {
            let part = &self.parts[position];
            let mut late = self.late_record(part, call, verdict);
            if !late.record.id_rest.is_empty() {
                late.record.id_rest = self.id.rest().into();
            }
            let late_until = Some(now + self.reservations.retry_span(part.store));
            self.late.push(Update { late_until, ..self.update(part, Kind::Record(late.into())) });
            self.record_local_charges(position, verdict).await;
        }
    }

    fn late_record(&self, part: &Part, call: &Call, verdict: &Verdict) -> LateRecord {
        let stores = &self.reservations.chain.stores;
        let admitted_at = stores.get(part.store).now();
        let mut record = StoredRecord { admitted_at, ..part.record.clone() };
        let mut items = Vec::new();
        let charges = record.charges.iter_mut().zip(&part.write.charges);
        for (&position, (charge, row)) in part.positions.iter().zip(charges) {
            let (asked, outcome) = (&call.items[position], &verdict.outcomes[position]);
            let item = stores.in_current_window(asked);
            let is_pending = self.is_repeat()
                || outcome.degraded().is_some_and(|degraded| degraded.store_charge.is_some());
            let is_due =
                is_pending || asked.params().cost == 0 || asked.params().action == Action::Refund;
            let params = match *item.params() {
                // A permit can be taken only while its budget has room, so it is never charged late.
                params if !is_due || params.kind.has_permits() => params.as_extra_charge(0),
                params if params.action == Action::Refund => params,
                params => params.as_extra_charge(params.cost),
            };
            charge.charge_position = ChargePosition::number(params.charge_position);
            charge.delays_call = false;
            if !is_due && !params.kind.has_permits() {
                (charge.estimate, charge.is_fixed, charge.row) = (0, true, 0);
            }
            let row =
                row.clone().filter(|_| is_due).map(|row| Charge { at: Some(admitted_at), ..row });
            items.push((Item { features: ItemFeatures::NONE, ..item.with_params(params) }, row));
        }
        LateRecord { record, items, is_in_doubt: self.is_repeat() || part.may_be_charged() }
    }

    /// Writes a record in memory, under the part's key, for the charges made to this replica's local share.
    async fn record_local_charges(&mut self, position: usize, verdict: &Verdict) {
        let (part, now) = (&self.parts[position], self.reservations.shared.clock.now());
        let mut record = StoredRecord {
            charges: Vec::new(),
            charged_at: now,
            kept_until: 0,
            is_all_local: true,
            ..part.record.clone()
        };
        for (&at, charge) in part.positions.iter().zip(&part.record.charges) {
            match verdict.outcomes[at]
                .degraded()
                .and_then(|degraded| degraded.local_charge.as_ref())
            {
                Some(local) => {
                    let mut charge = charge.clone().with_item(local);
                    charge.row = 0;
                    record.charges.push(charge);
                }
                None => record.is_all_local &= charge.is_fixed,
            }
        }
        if record.charges.is_empty() {
            return;
        }
        let local = |kind| Update { store: StoreId::LOCAL, ..self.update(part, kind) };
        let joining = local(Kind::Join);
        if matches!(self.reservations.apply(&joining).await, Ok(UpdateResult::Joined { .. })) {
            // An earlier attempt has already made these charges, so refund the duplicates.
            let outcomes = part.positions.iter().filter_map(|&at| verdict.outcomes[at].degraded());
            let repeated =
                outcomes.filter_map(|degraded| Some(degraded.local_charge.as_ref()?.to_refund()));
            self.reservations.chain.pending_writes.send_all(repeated.collect()).await;
        } else {
            let record = LateRecord { record, items: Vec::new(), is_in_doubt: false };
            self.reservations.apply(&local(Kind::Record(record.into()))).await.ok();
        }
        self.local.push(position);
    }
}
