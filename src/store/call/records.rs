//! Records: bytes that a store writes in the same atomic step as the budgets of a call.
//!
//! A write names the version that it expects each record to have. If one differs, the store changes nothing
//! and returns what it found. So a call that has a record is safe to send again.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use bytes::{Buf, BufMut, Bytes};
use smallvec::SmallVec;

use super::{Call, verdict::Verdict};
use crate::{
    algorithm::{ChargePosition, Params, Reading},
    policy::BudgetKey,
    store::ledger::charges::Charge,
    time::{DAY, Micros},
};

/// A record's version, drawn at random for each write.
pub type Version = u64;

/// The version of a record that does not exist.
pub const ABSENT: Version = 0;

/// Returns a random version that is small enough to be exact as a Lua number.
pub fn new_version() -> Version {
    fastrand::u64(1..1 << 52)
}

/// One call's conditional write of one record. Every item whose charge the record describes carries it.
#[derive(Debug, Default)]
pub struct RecordWrite {
    /// The records to compare, all in the items' partition. The first is the one to be written.
    pub expected: SmallVec<[(BudgetKey, Version); 1]>,
    /// The change to make if the call is admitted.
    pub edit: RecordEdit,
    /// For a store with a ledger, the row to list for each item that carries this write.
    pub charges: Vec<Option<Charge>>,
    /// An earlier call may already have written the record.
    pub may_exist: bool,
    /// If the call has several partitions, this record's partition is charged after all the others.
    pub goes_last: bool,
    pub progress: ProgressCell,
}

#[derive(Debug, Default)]
pub enum RecordEdit {
    #[default]
    None,
    Put {
        version: Version,
        contents: Vec<u8>,
        /// The store may delete the record after this long.
        life: Micros,
        /// The store adds a receipt for each item.
        with_receipts: bool,
    },
    Delete,
}

/// What this replica knows about whether a write has happened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    NotWritten,
    InDoubt,
    Written,
}

#[derive(Debug, Default)]
pub struct ProgressCell(AtomicU8);

impl ProgressCell {
    pub fn get(&self) -> Progress {
        [Progress::NotWritten, Progress::InDoubt, Progress::Written][self.0.load(Relaxed) as usize]
    }

    pub fn set(&self, progress: Progress) {
        self.0.store(progress as u8, Relaxed);
    }
}

impl PartialEq for RecordWrite {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl RecordWrite {
    pub fn key(&self) -> BudgetKey {
        self.expected[0].0
    }

    /// Returns a read-only copy, which compares the same records and writes nothing.
    pub fn as_read_only(&self) -> Arc<Self> {
        Arc::new(Self { expected: self.expected.clone(), ..Self::default() })
    }

    /// Returns the record to store for a call admitted at `now`. `positions` are the items that carry it.
    pub fn record(&self, positions: &[usize], verdict: &Verdict, now: Micros) -> Option<Record> {
        let RecordEdit::Put { version, contents, with_receipts, .. } = &self.edit else {
            return None;
        };
        let readings = positions.iter().map(|&position| &verdict.outcomes[position].reading);
        Some(Record {
            version: *version,
            written_at: now,
            receipts: readings.filter(|_| *with_receipts).map(Receipt::of).collect(),
            contents: Bytes::copy_from_slice(contents),
        })
    }
}

/// A stored record. Its encoding is the version (7 bytes), the time of writing (7), the number of receipts
/// (4), the receipts and the contents, all little-endian.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub version: Version,
    pub written_at: Micros,
    pub receipts: Vec<Receipt>,
    pub contents: Bytes,
}

/// The facts about a charge that only the store knows. The fields are encoded in 1, 7, 4 and 4 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Receipt {
    pub is_charged: bool,
    /// Identifies the window, the log entry or the price that a tenant paid. A leaky bucket has none of
    /// these, and gives the call's wait here. Zero if there is none.
    pub charge_position: u64,
    /// `used` and `limit` are set only for an `adaptive` limit: the permits in use, and the adapted limit.
    pub used: u32,
    pub limit: u32,
}

impl Receipt {
    fn of(reading: &Reading) -> Self {
        let charge_position = reading
            .charge_position
            .filter(|charge_position| !matches!(charge_position, ChargePosition::Permit(_)));
        let limit = reading.adapted_limit.filter(|_| reading.charged).map_or(0, u32::from);
        let used = if limit > 0 { reading.used as u32 } else { 0 };
        Self {
            is_charged: reading.charged,
            charge_position: match reading.delay {
                delay @ 1.. if reading.charged => delay,
                _ => ChargePosition::number(charge_position),
            },
            used,
            limit,
        }
    }
}

impl Record {
    /// Makes the record that says when a budget was reset: see [`BudgetKey::of_reset`].
    pub fn of_reset(now: Micros) -> Self {
        let (receipts, contents) = Default::default();
        Self { version: new_version(), written_at: now, receipts, contents }
    }

    /// How long a reset's record is kept: longer than any charge made before the reset can be refunded.
    pub fn life_of_reset(params: &Params) -> Micros {
        2 * params.period + DAY
    }

    pub fn read(mut stored: &[u8]) -> Option<Self> {
        let (version, written_at) = (stored.try_get_uint_le(7), stored.try_get_uint_le(7));
        let count = stored.try_get_u32_le().ok()?;
        let mut receipt = || {
            Some(Receipt {
                is_charged: stored.try_get_u8().ok()? == 1,
                charge_position: stored.try_get_uint_le(7).ok()?,
                used: stored.try_get_u32_le().ok()?,
                limit: stored.try_get_u32_le().ok()?,
            })
        };
        let receipts = (0..count).map(|_| receipt()).collect::<Option<_>>()?;
        let contents = Bytes::copy_from_slice(stored);
        Some(Self { version: version.ok()?, written_at: written_at.ok()?, receipts, contents })
    }

    pub fn stored(&self) -> Vec<u8> {
        let mut stored = Vec::with_capacity(18 + 16 * self.receipts.len() + self.contents.len());
        stored.put_uint_le(self.version, 7);
        stored.put_uint_le(self.written_at, 7);
        stored.put_u32_le(self.receipts.len() as u32);
        for receipt in &self.receipts {
            stored.put_u8(receipt.is_charged.into());
            stored.put_uint_le(receipt.charge_position, 7);
            stored.put_u32_le(receipt.used);
            stored.put_u32_le(receipt.limit);
        }
        stored.put_slice(&self.contents);
        stored
    }
}

/// A record did not have the expected version, so the call has changed nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conflict {
    /// Each record that the call named, or `None` if it does not exist.
    pub found: Vec<(BudgetKey, Option<Record>)>,
}

impl Conflict {
    /// Returns `None` if all of the call's records have the expected versions.
    pub fn of<'r>(call: &Call, find: impl Fn(&BudgetKey) -> Option<&'r Record>) -> Option<Self> {
        let writes = call.records();
        let expected = || writes.iter().flat_map(|(write, _)| &write.expected);
        let differs = |(key, version): &(BudgetKey, Version)| {
            find(key).map_or(ABSENT, |record| record.version) != *version
        };
        expected().any(differs).then(|| Self {
            found: expected().map(|(key, _)| (*key, find(key).cloned())).collect(),
        })
    }
}
