//! Reads and locks a transaction's rows, in order of key.

use anyhow::Result;
use foldhash::HashSet;
use tokio_postgres::Row;

use crate::store::postgres::statement::{Statement, key_of};

pub type Key = [u8; 16];

/// What to do about a row that another transaction has locked.
#[derive(Clone, Copy, PartialEq)]
pub enum OnLock {
    /// Wait, up to the connection's lock timeout. Replicas that share a budget then take turns.
    Wait,
    Skip,
}

/// The statements for one table.
pub struct Table {
    pub lock: &'static str,
    pub lock_or_skip: &'static str,
    pub read: &'static str,
}

macro_rules! table {
    ($name:literal, $columns:literal) => {
        $crate::store::postgres::transactions::locks::Table {
            lock: table!($name, $columns, " ORDER BY key FOR NO KEY UPDATE"),
            lock_or_skip: table!($name, $columns, " FOR NO KEY UPDATE SKIP LOCKED"),
            read: table!($name, $columns, ""),
        }
    };
    ($name:literal, $columns:literal, $rest:literal) => {
        concat!("SELECT key, ", $columns, " FROM ", $name, " WHERE key = ANY($1)", $rest)
    };
}
pub(super) use table;

impl Table {
    pub fn lock(&self, keys: &HashSet<Key>, on_lock: OnLock) -> Option<Statement> {
        with_keys(if on_lock == OnLock::Wait { self.lock } else { self.lock_or_skip }, keys)
    }

    /// Reads without locking, so it also returns the rows that [`Self::lock`] skipped.
    pub fn read(&self, keys: &HashSet<Key>) -> Option<Statement> {
        with_keys(self.read, keys)
    }
}

fn with_keys(sql: &'static str, keys: &HashSet<Key>) -> Option<Statement> {
    let column = || keys.iter().map(Vec::from).collect::<Vec<_>>();
    (!keys.is_empty()).then(|| Statement::prepared(sql).with(column()))
}

/// Returns the `wanted` keys that are among the rows `read` but not among those `locked`.
pub fn skipped(wanted: &HashSet<Key>, locked: &[Row], read: &[Row]) -> Result<HashSet<Key>> {
    let mut keys = read.iter().map(key_of).collect::<Result<HashSet<_>>>()?;
    keys.retain(|key| wanted.contains(key));
    if !keys.is_empty() {
        for row in locked {
            keys.remove(&key_of(row)?);
        }
    }
    Ok(keys)
}
