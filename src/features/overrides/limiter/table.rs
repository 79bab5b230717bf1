//! This replica's copy of one store's overrides, so that a decision needs no round trip to read one.

use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use foldhash::HashMap;
use parking_lot::{RwLock, RwLockReadGuard};
use prost::Message;

use super::{details::Details, grants};
use crate::{
    features::overrides::store::{Allowance, Change, Position, StoredOverride},
    telemetry::Condition,
};

/// Once descriptions total this much, further overrides are kept and restored with only their [`Details`].
const DESCRIPTION_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Table {
    records: RwLock<Records>,
    /// Whether there are any records, so that lookups in an empty table can skip the lock.
    any: AtomicBool,
    any_grants: AtomicBool,
    is_read: AtomicBool,
    /// Held while the store works, and yet this table could never be read from it.
    pub(super) refusal: parking_lot::Mutex<Option<Condition>>,
    /// Counts the changes to `records`.
    changes: AtomicU64,
    /// How far the table has followed its store. The lock is held while catching up.
    pub(super) position: tokio::sync::Mutex<Position>,
    /// The number of this replica's own edits that are in `records` but that `position` has not reached.
    pub(super) unfollowed_edits: AtomicU64,
}

#[derive(Default)]
pub(super) struct Records {
    pub by_key: HashMap<u128, Kept>,
    pub grants: grants::Index,
    description_bytes: usize,
}

pub(super) struct Kept {
    allowance: Allowance,
    /// Boxed, because most overrides have none.
    details: Option<Box<Details>>,
    description: Box<[u8]>,
}

/// An override or a grant, in force or not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub allowance: Allowance,
    pub details: Details,
}

impl Kept {
    pub fn record(&self) -> Record {
        let details = self.details.as_deref().copied().unwrap_or_default();
        Record { allowance: self.allowance, details }
    }
}

impl Records {
    pub fn set(&mut self, key: u128, allowance: Allowance, description: &[u8]) {
        self.remove(key);
        let details = Details::of(description);
        let fits = self.description_bytes + description.len() <= DESCRIPTION_BYTES;
        let description: Box<[u8]> =
            if fits { description.into() } else { details.encode_to_vec().into() };
        self.description_bytes += description.len();
        self.grants.add(key);
        let details = (details != Details::default()).then(|| details.into());
        self.by_key.insert(key, Kept { allowance, details, description });
    }

    pub fn remove(&mut self, key: u128) {
        self.grants.remove(key);
        self.description_bytes -= self.by_key.remove(&key).map_or(0, |kept| kept.description.len());
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Set(stored) => self.set(stored.key, stored.allowance, &stored.description),
            Change::Removed(key) => self.remove(key),
        }
    }
}

impl Table {
    pub fn is_refused(&self) -> bool {
        self.refusal.lock().is_some()
    }

    pub fn len(&self) -> usize {
        self.records.read().by_key.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    pub(super) fn has_grants(&self) -> bool {
        self.any_grants.load(Relaxed)
    }

    /// Whether the table has been read in full from its store at least once.
    pub(super) fn is_read(&self) -> bool {
        self.is_read.load(Acquire)
    }

    pub(super) fn mark_read(&self) {
        if !self.is_read() {
            self.is_read.store(true, Release);
        }
    }

    pub(super) fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Locks the records, or returns None if there are none. Hold the lock briefly: a waiting writer blocks
    /// decisions.
    pub(super) fn read(&self) -> Option<RwLockReadGuard<'_, Records>> {
        (!self.is_empty()).then(|| self.records.read())
    }

    pub(super) fn edit<T>(&self, edit: impl FnOnce(&mut Records) -> T) -> T {
        let mut records = self.records.write();
        let outcome = edit(&mut records);
        self.any.store(!records.by_key.is_empty(), Relaxed);
        self.any_grants.store(!records.grants.is_empty(), Relaxed);
        self.changes.fetch_add(1, Relaxed);
        outcome
    }

    pub(super) fn keys(&self) -> Vec<u128> {
        self.keys_where(|_| true)
    }

    pub(super) fn keys_where(&self, is_wanted: impl Fn(Record) -> bool) -> Vec<u128> {
        let records = self.records.read();
        let wanted = records.by_key.iter().filter(|(_, kept)| is_wanted(kept.record()));
        wanted.map(|(key, _)| *key).collect()
    }

    pub(super) fn record(&self, key: u128) -> Option<Record> {
        Some(self.read()?.by_key.get(&key)?.record())
    }

    pub(super) fn stored(&self, key: u128) -> Option<StoredOverride> {
        let records = self.read()?;
        let Kept { allowance, description, .. } = records.by_key.get(&key)?;
        Some(StoredOverride { key, allowance: *allowance, description: description.to_vec() })
    }
}
