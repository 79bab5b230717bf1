//! Groups the items of a planned call into parts, each of which has one record for its charges.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Reservations,
    id::{Id, RecordPlace},
    rows::new_row,
};
use crate::{
    algorithm::Action,
    limiter::{Applied, Decision, Request},
    policy::BudgetKey,
    proto::v1::{StoredCharge, StoredRecord},
    store::{ABSENT, Call, Charge, Item, Progress, RecordWrite, StoreId, Version},
    telemetry::shown,
    time::{MINUTE, Micros},
};

/// How long a request id is remembered: the ten minutes promised, plus time for a call to wait in a queue.
const REQUEST_ID_LIFE: Micros = 15 * MINUTE;

/// The most weight in one record, unless it is all for one budget, so that no script blocks Redis for long.
const MOST_WEIGHT: usize = 64;

/// The items that share a record, by their positions in the call.
struct Group {
    store: StoreId,
    place: RecordPlace,
    positions: SmallVec<[usize; 4]>,
}

/// A call's records, before any is written.
pub struct Parts {
    pub id: Id,
    /// The first part is charged last, so the call has been admitted if that record exists.
    pub all: Vec<Part>,
    pub has_request_id: bool,
}

pub struct Part {
    pub store: StoreId,
    pub place: RecordPlace,
    /// The positions of the part's items in the call, in the order of the record's charges.
    pub positions: SmallVec<[usize; 4]>,
    pub record: StoredRecord,
    /// The write that the part's items carry to the store.
    pub write: Arc<RecordWrite>,
    /// An earlier attempt has already made this part's charges.
    pub is_joined: bool,
    /// An earlier write or join, whose result is unknown, may have added this attempt to the record.
    pub is_in_doubt: bool,
}

impl Part {
    pub fn key(&self) -> BudgetKey {
        self.write.key()
    }

    pub fn is_charged(&self) -> bool {
        self.is_joined || self.write.progress.get() == Progress::Written
    }

    pub fn may_be_charged(&self) -> bool {
        self.is_in_doubt || self.write.progress.get() == Progress::InDoubt
    }

    /// Replaces `write` with one that expects the record to have this version.
    pub fn expect(&mut self, version: Version, now: Micros) {
        self.is_in_doubt = self.may_be_charged();
        self.write = Arc::new(RecordWrite {
            expected: smallvec::smallvec![(self.key(), version)],
            edit: self.record.edit(now),
            charges: self.write.charges.clone(),
            progress: Default::default(),
            ..*self.write
        });
    }
}

impl Reservations {
    /// Attaches records to the call's items. Returns None if the call needs no records.
    pub fn plan(&self, request: &Request, decision: &Decision, call: &mut Call) -> Option<Parts> {
        let hold = decision.limits.iter().filter_map(Applied::reserved_for).max();
        let has_request_id = request.request_id.is_some();
        // A ledger lists every charge on such a budget, so its rows add up only if refunds are listed too.
        let is_listed_refund = |item: &Item| {
            item.place.label.is_some()
                && item.handling.estimated
                && item.params().action == Action::Refund
                && item.params().cost > 0
        };
        let is_recorded =
            hold.is_some() || has_request_id || call.items.iter().any(is_listed_refund);
        if call.items.is_empty() || !is_recorded {
            return None;
        }
        let mut id = Id::new(request)?;
        let mut groups = self.group(decision, call, has_request_id);
        if groups.is_empty() {
            // Items with classic keys cannot carry a record, so add one with no charges.
            groups.push(self.new_group(call.items[0].place.store, 0));
        }
        let last = groups.iter().position(|group| self.is_ledger(group.store));
        groups.swap(0, last.unwrap_or(0));

        let is_held = |&at: &usize| decision.limits[at].reserved_for().is_some();
        let held = groups.iter().filter(|group| group.positions.iter().any(is_held));
        id.places = held.map(|group| group.place).collect();
        if has_request_id {
            // A repeat gets its id from the first record, which cannot know which others are late. So assume
            // all are.
            id.places.iter_mut().for_each(|place| place.is_late = *place != groups[0].place);
            id.admitted_at = self.shared.clock.now();
        }

        let mut all = Vec::with_capacity(groups.len());
        for Group { store, place, mut positions } in groups {
            let mut record = self.blank_record(decision, store, hold.unwrap_or(0), has_request_id);
            record.note_attempt(&id.secret, false);
            if has_request_id && all.is_empty() {
                record.id_rest = id.rest().into();
            }
            let charges = add_charges(&mut record, request, decision, call, &positions);
            let write = Arc::new(RecordWrite {
                expected: smallvec::smallvec![(id.address.key(place), ABSENT)],
                edit: record.edit(self.chain.stores.get(store).now()),
                charges,
                may_exist: has_request_id,
                goes_last: all.is_empty() && (has_request_id || last.is_some()),
                progress: Default::default(),
            });
            if positions.is_empty() {
                positions.push(call.items.len());
                call.items.push(Item::placeholder(store, write.key()));
            }
            positions.iter().for_each(|&at| call.items[at].record = Some(write.clone()));
            let (is_joined, is_in_doubt) = (false, false);
            all.push(Part { store, place, positions, record, write, is_joined, is_in_doubt });
        }
        Some(Parts { id, all, has_request_id })
    }

    fn new_group(&self, store: StoreId, partition: u8) -> Group {
        let place = RecordPlace { store: self.tag_of(store), partition, number: 0, is_late: false };
        Group { store, place, positions: SmallVec::new() }
    }

    /// Groups the items that need a record by store and partition, and splits groups that are too heavy.
    fn group(&self, decision: &Decision, call: &Call, has_request_id: bool) -> Vec<Group> {
        let mut groups = Vec::<Group>::new();
        for (position, (item, applied)) in call.items.iter().zip(&decision.limits).enumerate() {
            let is_listed = item.place.label.is_some() && item.handling.lease.is_none();
            let is_wanted = has_request_id || is_listed || applied.reserved_for().is_some();
            if !is_wanted || item.place.classic_key.is_some() {
                continue;
            }
            let store = item.place.store;
            let partition = self.chain.stores.get(store).record_partition(item.key);
            let is_same_place =
                |group: &Group| (group.store, group.place.partition) == (store, partition);
            let index = groups.iter().rposition(is_same_place).unwrap_or(groups.len());
            groups.extend((index == groups.len()).then(|| self.new_group(store, partition)));
            groups[index].positions.push(position);
        }
        let is_heavy = |group: &mut Group| {
            !self.is_ledger(group.store) && weight(call, &group.positions) > MOST_WEIGHT
        };
        let heavy: Vec<_> = groups.extract_if(.., is_heavy).collect();
        groups.extend(heavy.into_iter().flat_map(|group| cut_to_size(group, call)));
        groups
    }

    fn blank_record(
        &self,
        decision: &Decision,
        store: StoreId,
        hold: Micros,
        has_request_id: bool,
    ) -> StoredRecord {
        let mut record = StoredRecord { hold, ..StoredRecord::default() };
        let mut kept_for = has_request_id.then_some(REQUEST_ID_LIFE);
        if let Some(ledger) = self.shared.catalog.get(store).backend.ledger() {
            kept_for = kept_for.max(Some(ledger.charge_retention()));
            let amounts = decision.amounts.iter();
            record.amounts =
                amounts.map(|(name, amount)| (shown(name, false).into(), *amount)).collect();
        }
        record.kept_until = kept_for.map_or(0, |span| self.chain.stores.get(store).now() + span);
        let priced =
            || decision.limits.iter().filter(|applied| applied.limit.features.prices.is_some());
        if priced().any(|applied| applied.hold().is_some()) {
            let lists = priced().filter_map(|applied| applied.limit.features.prices.as_ref());
            let mut names: Vec<_> = lists.flat_map(|list| list.names()).collect();
            names.sort_unstable();
            names.dedup();
            record.priced_names = names.into_iter().map(String::from).collect();
        }
        record
    }
}

fn weight(call: &Call, positions: &[usize]) -> usize {
    positions.iter().map(|&position| call.items[position].weight()).sum()
}

fn cut_to_size(Group { store, place, positions }: Group, call: &Call) -> Vec<Group> {
    let (mut groups, mut room) = (Vec::<Group>::new(), 0);
    for budget in call.split(positions.iter().copied()) {
        let weight = weight(call, &budget);
        match groups.last_mut().filter(|_| weight <= room) {
            Some(group) => group.positions.extend(budget),
            None => {
                let place = RecordPlace { number: groups.len() as u16, ..place };
                groups.push(Group { store, place, positions: budget.into() });
                room = MOST_WEIGHT;
            }
        }
        room = room.saturating_sub(weight);
    }
    // A store goes through a record's items in the order of the call.
    groups.iter_mut().for_each(|group| group.positions.sort_unstable());
    groups
}

/// Adds the charges of the items at `positions` to the record. Returns each one's ledger row, if any.
fn add_charges(
    record: &mut StoredRecord,
    request: &Request,
    decision: &Decision,
    call: &Call,
    positions: &[usize],
) -> Vec<Option<Charge>> {
    let mut rows = Vec::new();
    for &position in positions {
        let item = &call.items[position];
        let mut charge = StoredCharge::of(decision, position, item);
        let of_descriptor = decision.descriptors[charge.descriptor_index as usize].limits.clone();
        let is_estimate = |&at: &usize| {
            decision.limits[at].hold().is_some() && decision.limits[at].limit.cost.is_none()
        };
        let largest = of_descriptor.filter(is_estimate).max_by_key(|&at| decision.limits[at].cost);
        charge.counts_for_rule = largest == Some(position);
        let row = new_row(request, decision, record, &charge, item);
        charge.row = row.as_ref().map_or(0, |row| row.id);
        rows.push(row);
        record.charges.push(charge);
    }
    rows
}
