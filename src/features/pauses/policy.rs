//! Reads a limit's `pausable`.

use crate::{
    policy::{Problem, Record, SchemaField, Shape},
    time::{MINUTE, Micros},
};

/// A longer pause is cut to this.
pub const LONGEST: Micros = 10 * MINUTE;

pub const KEYS: &[SchemaField] = &[("pausable", Shape::Text)];

pub fn read(record: &Record) -> Result<bool, Problem> {
    record.flag("pausable")
}

pub fn in_words(is_pausable: bool) -> Option<String> {
    is_pausable.then(|| "a settle can pause it".to_owned())
}
