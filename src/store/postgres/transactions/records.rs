//! The records that one transaction compares and writes.

use std::collections::BTreeMap;

use anyhow::Result;
use foldhash::HashSet;
use tokio_postgres::Row;

use super::locks::{Key, Table, table};
use crate::{
    policy::BudgetKey,
    store::{
        Call, Cause, Conflict, Failure, Record, RecordEdit, Verdict,
        postgres::statement::{Statement, key_of, signed},
    },
    time::{MINUTE, Micros},
};

pub const RECORDS: Table = table!("records", "value");

/// A missing row cannot be locked. If another replica inserts it first, this statement fails, and the
/// transaction is tried again.
const INSERT: &str = "INSERT INTO records (key, value, expires) SELECT * FROM unnest($1, $2, $3)";
const UPSERT: &str = "\
    INSERT INTO records (key, value, expires) SELECT * FROM unnest($1, $2, $3)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires";
const DELETE: &str = "DELETE FROM records WHERE key = ANY($1)";

pub struct Records {
    /// In the order in which their rows are written.
    rows: BTreeMap<Key, Loaded>,
    unreadable: HashSet<Key>,
    now: Micros,
}

#[derive(Default)]
struct Loaded {
    record: Option<Record>,
    /// No other transaction can insert the row meanwhile, because it exists or its budget is locked.
    is_locked: bool,
    /// `None` unless the record has been changed.
    expires: Option<Micros>,
}

impl Records {
    pub fn of<'r>(found: impl Iterator<Item = &'r Row>, now: Micros) -> Result<Self> {
        let (mut rows, mut unreadable) = (BTreeMap::new(), HashSet::default());
        for row in found {
            let (key, record) = (key_of(row)?, Record::read(row.try_get("value")?));
            unreadable.extend(record.is_none().then_some(key));
            rows.entry(key).or_insert(Loaded { record, is_locked: true, expires: None });
        }
        Ok(Self { rows, unreadable, now })
    }

    pub fn conflict_of(&self, call: &Call) -> Result<Option<Conflict>, Failure> {
        let records = call.items.iter().filter_map(|item| item.record.as_ref());
        let mut expected = records.flat_map(|write| &write.expected);
        if expected.any(|(key, _)| self.unreadable.contains(&key.digest)) {
            return Err(Cause::Unreadable.not_run());
        }
        Ok(Conflict::of(call, |key| self.rows.get(&key.digest)?.record.as_ref()))
    }

    /// Applies the record edits of a call that has been admitted.
    pub fn write(&mut self, call: &Call, verdict: &Verdict) {
        for (write, positions) in call.records() {
            let life = match write.edit {
                RecordEdit::None => continue,
                RecordEdit::Put { life, .. } => life,
                RecordEdit::Delete => 0,
            };
            let row = self.rows.entry(write.key().digest).or_default();
            row.record = write.record(&positions, verdict, self.now);
            row.expires = Some(self.now + life);
        }
    }

    /// Records that a budget, which is locked, has been reset.
    pub fn note_reset(&mut self, key: BudgetKey, life: Micros) {
        let (record, expires) = (Some(Record::of_reset(self.now)), Some(self.now + life));
        self.rows.insert(key.digest, Loaded { record, is_locked: true, expires });
    }

    pub fn writes(self) -> Vec<Statement> {
        let (mut new, mut old, mut deleted) = (Vec::new(), Vec::new(), Vec::new());
        for (key, row) in self.rows {
            match (row.expires, row.record, row.is_locked) {
                (Some(expires), Some(record), false) => new.push((key, record, expires)),
                (Some(expires), Some(record), true) => old.push((key, record, expires)),
                (Some(_), None, true) => deleted.push(key.to_vec()),
                _ => {}
            }
        }
        let write = |(sql, rows): (_, Vec<(Key, Record, Micros)>)| {
            (!rows.is_empty()).then(|| {
                Statement::prepared(sql)
                    .with_column(&rows, |(key, ..)| key.to_vec())
                    .with_column(&rows, |(_, record, _)| record.stored())
                    // Rounded up, since a row is cheaper to update if its indexed columns do not change.
                    .with_column(&rows, |(.., expires)| signed(expires.next_multiple_of(MINUTE)))
            })
        };
        let delete = (!deleted.is_empty()).then(|| Statement::prepared(DELETE).with(deleted));
        [(INSERT, new), (UPSERT, old)].into_iter().filter_map(write).chain(delete).collect()
    }
}
