//! Everything that can happen to a record after its call has been decided.
//!
//! An update is worked out from the record as it was last seen, and is written only if the record has not
//! changed since. Every kind of update is idempotent.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use foldhash::HashSet;

use super::{charge::Correction, id::Secret, record::SHORTEST_LIFE, rows::changed_row};
use crate::{
    algorithm::{Action, ChargePosition, Params},
    features::pauses,
    policy::BudgetKey,
    proto::v1::{StoredCharge, StoredRecord, StoredSettle, stored_record::State},
    store::{Charge, ChargeState, Item, Record, StoreId},
    time::{MINUTE, Micros},
};

/// The clocks of replicas and stores are assumed to differ by less than this.
const CLOCK_MARGIN: Micros = 5 * MINUTE;
const MOST_EARLY_SETTLES: usize = 4;

pub struct Update {
    pub store: StoreId,
    pub key: BudgetKey,
    pub secret: Secret,
    /// Until this time, the attempt's charges may still arrive at the store.
    pub late_until: Option<Micros>,
    /// The record is kept for at least this long, even if the update closes it.
    pub kept_for: Micros,
    pub kind: Kind,
}

pub enum Kind {
    /// Records a call that was admitted without its store.
    Record(Box<LateRecord>),
    /// Adds the attempt to the record of a call that has already been admitted.
    Join,
    /// Withdraws an attempt that was denied or abandoned. `is_excused` means that it was denied because a
    /// store failed, so even its unconditional charges are refunded.
    Leave {
        is_excused: bool,
    },
    Settle(Arc<StoredSettle>),
    Renew,
    /// Notes that the call waits this long in a queue before it starts.
    Delay(Micros),
}

pub struct LateRecord {
    pub record: StoredRecord,
    /// The unconditional items and their ledger rows, in the order of the record's charges.
    pub items: Vec<(Item, Option<Charge>)>,
    /// The original call may have reached the store.
    pub is_in_doubt: bool,
}

/// How an update went.
pub enum UpdateResult {
    /// The record lists the attempt. `due` are the settles that have been waiting for that.
    Joined {
        id_rest: Bytes,
        is_open: bool,
        turn_at: Micros,
        due: Vec<StoredSettle>,
    },
    Left,
    /// Holds the record as it was before it was closed.
    Settled(Box<StoredRecord>),
    AlreadySettled,
    /// The charges have not arrived yet. When they do, the hold starts and any early settle is applied.
    Awaited,
    /// The settle gave none of the amounts that the call's limits price, which are listed here.
    Refused(Vec<String>),
    Renewed,
    /// There is no such record, or none that is open.
    Unknown,
    /// The record that would show whether the charges were made may have expired, so they are not sent again.
    TooLate,
}

/// What the store was last seen to hold.
#[derive(Default)]
pub struct Seen {
    pub record: Option<StoredRecord>,
    pub resets: foldhash::HashMap<BudgetKey, Record>,
}

/// What to send to the store, and the update's result if the store accepts it.
pub struct Step {
    /// None to leave the record as it is.
    pub record: Option<StoredRecord>,
    pub items: Vec<(Item, Option<Charge>)>,
    /// The keys of the reset records that must be unchanged for the step to apply.
    pub resets: HashSet<BudgetKey>,
    pub result: UpdateResult,
}

impl From<UpdateResult> for Step {
    fn from(result: UpdateResult) -> Self {
        Self { record: None, items: Vec::new(), resets: HashSet::default(), result }
    }
}

impl Update {
    /// Works out the next write from what was last `seen`. None if the record is corrupt.
    pub fn step(&self, seen: &Seen, is_ledger: bool, now: Micros) -> Option<Step> {
        let record = seen.record.clone();
        let mut step = match &self.kind {
            Kind::Record(late) => self.record(late, record, now),
            Kind::Join => match record.filter(StoredRecord::is_admitted) {
                Some(record) => self.join(record),
                None => UpdateResult::Unknown.into(),
            },
            Kind::Leave { is_excused } => self.leave(record, *is_excused, now)?,
            Kind::Settle(settle) => self.settle(settle, record, is_ledger, now)?,
            Kind::Renew => self.renew(record, now)?,
            Kind::Delay(delay) => start_later(record, *delay),
        };
        // Keep a record that would otherwise be dropped, so that late charges still find it.
        if let Some((record, late_until)) = step.record.as_mut().zip(self.late_until)
            && (record.kept_until == 0 || !record.is_admitted())
        {
            record.kept_until = record.kept_until.max(late_until + CLOCK_MARGIN);
        }
        if let Some(record) = step.record.as_mut().filter(|_| self.kept_for > 0) {
            record.kept_until = record.kept_until.max(now + self.kept_for);
        }
        step.drop_refunds_from_before_resets(seen);
        Some(step)
    }

    fn is_late(&self, now: Micros) -> bool {
        self.late_until.is_some_and(|until| now < until)
    }

    fn record(&self, late: &LateRecord, found: Option<StoredRecord>, now: Micros) -> Step {
        let mut record = late.record.clone();
        let surely_kept_until =
            (record.admitted_at + SHORTEST_LIFE.max(2 * record.hold)).max(record.kept_until);
        match found {
            Some(found) if found.is_admitted() => return self.join(found),
            Some(found) => record.early_settles = found.early_settles,
            None if late.is_in_doubt && now >= surely_kept_until => {
                return UpdateResult::TooLate.into();
            }
            None => {}
        }
        let mut items = late.items.clone();
        for ((item, _), charge) in items.iter_mut().zip(&mut record.charges) {
            // Let the store choose the open window, since a change of billing date may have moved its end.
            if matches!(item.params().charge_position, Some(ChargePosition::Window(end)) if now < end)
            {
                (item.check.params.charge_position, charge.charge_position) = (None, 0);
            }
        }
        Step { items, ..self.join(record) }
    }

    fn join(&self, mut record: StoredRecord) -> Step {
        record.note_attempt(&self.secret, false);
        let due = record.early_settles.iter().filter(|settle| record.accepts(&settle.secret));
        let (id_rest, is_open) = (record.id_rest.clone(), record.state() == State::Open);
        let (turn_at, due) = (record.turn_at, due.cloned().collect());
        let result = UpdateResult::Joined { id_rest, is_open, turn_at, due };
        Step { record: Some(record), ..result.into() }
    }

    /// If charges may still be in flight, this writes even with no record, so that they get a conflict.
    fn leave(&self, found: Option<StoredRecord>, is_excused: bool, now: Micros) -> Option<Step> {
        let mut record = match found {
            Some(record) => record,
            None if self.is_late(now) => {
                StoredRecord { state: State::Void.into(), ..Default::default() }
            }
            None => return Some(UpdateResult::Left.into()),
        };
        record.note_attempt(&self.secret, true);
        let mut items = Vec::new();
        if record.state() == State::Open && record.have_all_left() {
            for charge in &record.charges {
                let (state, cost) = match charge.is_unconditional && !is_excused {
                    true => (ChargeState::Settled, charge.estimate),
                    false => (ChargeState::Void, 0),
                };
                let item = charge.corrected(Correction::Cost(cost), None, self.store, now)?;
                items.push((item, changed_row(&record, charge, state, cost, &HashMap::new())));
            }
            record.close(State::Void);
        }
        Some(Step { record: Some(record), items, ..UpdateResult::Left.into() })
    }

    fn settle(
        &self,
        settle: &StoredSettle,
        found: Option<StoredRecord>,
        is_ledger: bool,
        now: Micros,
    ) -> Option<Step> {
        let is_accepted =
            |record: &StoredRecord| record.is_admitted() && record.accepts(&self.secret);
        let record = match found {
            Some(record) if record.state() == State::Settled => {
                return Some(UpdateResult::AlreadySettled.into());
            }
            Some(record) if is_accepted(&record) => record,
            found if self.is_late(now) => return Some(settle_early(settle, found)),
            _ => return Some(UpdateResult::Unknown.into()),
        };
        let age = settle.asked_at.saturating_sub(record.renewed_at);
        if age >= 2 * record.hold && !(is_ledger && settle.asked_at < record.kept_until) {
            return Some(UpdateResult::Unknown.into());
        }
        let is_priced = |name| record.priced_names.contains(name);
        if !record.priced_names.is_empty()
            && !settle.amounts.is_empty()
            && !settle.amounts.keys().any(is_priced)
        {
            return Some(UpdateResult::Refused(record.priced_names).into());
        }
        let mut items = Vec::new();
        // A permit whose hold has ended is already free, and an adaptive limit has counted its expiry.
        let is_due =
            |charge: &&StoredCharge| !(charge.is_fixed || charge.is_permit() && age >= charge.hold);
        for charge in record.charges.iter().filter(is_due) {
            let cost = settle.cost_of(charge);
            let sample = charge.pool.as_ref().and_then(|pool| pool.sample(settle));
            let item = charge.corrected(Correction::Cost(cost), sample, self.store, now)?;
            let row = changed_row(&record, charge, ChargeState::Settled, cost, &settle.amounts);
            items.push((item, row));
        }
        for charge in record.charges.iter().filter(|charge| charge.is_pausable && settle.pause > 0)
        {
            let item = charge.corrected(Correction::Cost(0), None, self.store, now)?;
            items.push((pauses::pausing(&item, settle.asked_at, settle.pause), None));
        }
        let mut closed = StoredRecord { early_settles: Vec::new(), ..record.clone() };
        closed.close(State::Settled);
        Some(Step { record: Some(closed), items, ..UpdateResult::Settled(record.into()).into() })
    }

    fn renew(&self, found: Option<StoredRecord>, now: Micros) -> Option<Step> {
        let is_accepted =
            |record: &StoredRecord| record.state() == State::Open && record.accepts(&self.secret);
        let is_settled = |record: &StoredRecord| {
            record.state() == State::Settled || !record.early_settles.is_empty()
        };
        let mut record = match found {
            Some(record) if is_settled(&record) => return Some(UpdateResult::Unknown.into()),
            Some(record) if is_accepted(&record) => record,
            _ if self.is_late(now) => return Some(UpdateResult::Awaited.into()),
            _ => return Some(UpdateResult::Unknown.into()),
        };
        if now >= record.renewed_at + record.hold {
            return Some(UpdateResult::Unknown.into());
        }
        let mut items = Vec::new();
        let is_due =
            |charge: &&StoredCharge| !charge.is_fixed && (charge.is_permit() || charge.row != 0);
        for charge in record.charges.iter().filter(is_due) {
            let item = charge.corrected(Correction::Renewal, None, self.store, now)?;
            let state = ChargeState::Reserved;
            items.push((
                item,
                changed_row(&record, charge, state, charge.estimate, &HashMap::new()),
            ));
        }
        record.renewed_at = 0;
        Some(Step { record: Some(record), items, ..UpdateResult::Renewed.into() })
    }
}

/// Moves the time from which the call's adaptive limits measure its latency.
fn start_later(found: Option<StoredRecord>, delay: Micros) -> Step {
    let Some(mut record) = found.filter(|record| record.state() == State::Open) else {
        return UpdateResult::Unknown.into();
    };
    for pool in record.charges.iter_mut().filter_map(|charge| charge.pool.as_mut()) {
        pool.admitted_at = record.charged_at + delay;
    }
    Step { record: Some(record), ..UpdateResult::Renewed.into() }
}

/// Stores a settle for charges that have not arrived yet. It may turn out to be refused, so a different
/// settle that follows it is kept too.
fn settle_early(settle: &StoredSettle, found: Option<StoredRecord>) -> Step {
    let awaited = || StoredRecord { state: State::Awaited.into(), ..StoredRecord::default() };
    let mut record = found.unwrap_or_else(awaited);
    let earlier = &record.early_settles;
    let is_same = |other: &StoredSettle| {
        *other == StoredSettle { asked_at: other.asked_at, ..settle.clone() }
    };
    if earlier.len() >= MOST_EARLY_SETTLES || earlier.iter().any(is_same) {
        return UpdateResult::AlreadySettled.into();
    }
    let result = match earlier.is_empty() {
        true => UpdateResult::Awaited,
        false => UpdateResult::AlreadySettled,
    };
    record.early_settles.push(settle.clone());
    Step { record: Some(record), ..result.into() }
}

impl Step {
    /// Cancels the refunds of charges made before a reset, since the reset has already removed them.
    fn drop_refunds_from_before_resets(&mut self, seen: &Seen) {
        let Some(record) = seen.record.as_ref().filter(|record| record.is_admitted()) else {
            return;
        };
        for (item, _) in &mut self.items {
            let Params { action, kind, charge_position, .. } = *item.params();
            if action != Action::Refund || kind.has_permits() {
                continue;
            }
            let key = item.key.of_reset(
                item.place.label.as_ref().map(|_| ChargePosition::number(charge_position)),
            );
            if seen.resets.get(&key).is_some_and(|reset| reset.written_at >= record.charged_at) {
                item.check.params.cost = 0;
            }
            self.resets.insert(key);
        }
    }
}
