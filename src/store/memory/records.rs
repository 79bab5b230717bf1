//! Records in this process's memory, up to a fixed number of them.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::{
    policy::BudgetKey,
    store::{Call, Conflict, Item, Record, RecordEdit, Verdict},
    time::{Clock, Micros},
};

const EVICTION_SAMPLE: usize = 8;
const EXPIRED_AT_ONCE: usize = 4096;

pub struct MemoryRecords {
    table: Mutex<Table>,
    clock: Clock,
}

struct Table {
    /// Each record with its expiry time.
    records: IndexMap<BudgetKey, (Record, Micros), RandomState>,
    capacity: usize,
    evicted: u64,
}

impl MemoryRecords {
    pub fn new(capacity: usize, clock: Clock) -> Self {
        let table = Table { records: IndexMap::default(), capacity, evicted: 0 };
        Self { table: Mutex::new(table), clock }
    }

    /// Runs `decide` if the call's records have the expected versions, and writes them if it admits.
    pub fn decide(&self, call: &Call, decide: impl FnOnce() -> Verdict) -> Verdict {
        let (mut table, now) = (self.table.lock(), self.clock.now());
        let find = |key: &BudgetKey| table.records.get(key).map(|(record, _)| record);
        if let Some(conflict) = Conflict::of(call, find) {
            return Verdict::of_conflict(call, conflict);
        }
        let verdict = decide();
        for (write, positions) in call.records().iter().filter(|_| verdict.allowed) {
            match (&write.edit, write.record(positions, &verdict, now)) {
                (RecordEdit::Put { life, .. }, Some(record)) => {
                    table.put(write.key(), record, *life);
                }
                (RecordEdit::Delete, _) => drop(table.records.swap_remove(&write.key())),
                _ => {}
            }
        }
        verdict
    }

    /// Runs `reset_budget`, and records that the item's budget was reset.
    pub fn reset(&self, item: &Item, reset_budget: impl FnOnce()) {
        let mut table = self.table.lock();
        reset_budget();
        let (record, life) =
            (Record::of_reset(self.clock.now()), Record::life_of_reset(item.params()));
        table.put(item.key.of_reset(None), record, life);
    }

    /// Drops the expired records. It releases the lock after each chunk, so that calls are not held up.
    pub fn remove_expired(&self) {
        let (mut index, now) = (self.len(), self.clock.now());
        while index > 0 {
            let (records, stop) =
                (&mut self.table.lock().records, index.saturating_sub(EXPIRED_AT_ONCE));
            for index in (stop..index.min(records.len())).rev() {
                if records[index].1 <= now {
                    records.swap_remove_index(index);
                }
            }
            index = stop;
        }
        let records = &mut self.table.lock().records;
        records.shrink_to(4 * records.len());
    }

    pub fn len(&self) -> usize {
        self.table.lock().records.len()
    }

    /// How many records have been evicted since this was last called.
    pub fn take_evicted(&self) -> u64 {
        std::mem::take(&mut self.table.lock().evicted)
    }
}

impl Table {
    /// If the table is full, this evicts the record that expires first in a random sample.
    fn put(&mut self, key: BudgetKey, record: Record, life: Micros) {
        let (records, now) = (&mut self.records, record.written_at);
        if records.len() >= self.capacity && !records.contains_key(&key) {
            let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..records.len()));
            let first = sample.min_by_key(|&index| records[index].1).unwrap_or(0);
            let gone = records.swap_remove_index(first);
            self.evicted += u64::from(gone.is_some_and(|(_, (_, end))| now < end));
        }
        records.insert(key, (record, now + life));
    }
}
