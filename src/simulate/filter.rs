//! `--where`, which picks the rows of a trace by a column's value.

use std::str::FromStr;

use super::cell::Cell;
use crate::wildcard;

/// `KEY=PATTERN` or `KEY!=PATTERN`.
#[derive(Clone)]
pub struct Filter {
    pub(super) column: String,
    pattern: String,
    is_negated: bool,
}

impl FromStr for Filter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected KEY=PATTERN or KEY!=PATTERN, as in 'path=/api/*'";
        let (key, pattern) = text.split_once('=').ok_or(FORM)?;
        let column = key.trim_end_matches('!').trim().to_owned();
        let filter =
            Self { column, pattern: pattern.trim().into(), is_negated: key.ends_with('!') };
        Some(filter).filter(|filter| !filter.column.is_empty()).ok_or(FORM)
    }
}

impl Filter {
    /// A row that lacks the column counts as having an empty value.
    pub(super) fn picks(&self, cells: &[Cell]) -> bool {
        let cell = cells.iter().find(|cell| cell.is(&self.column));
        let value = cell.and_then(|cell| cell.text.as_deref()).unwrap_or_default();
        wildcard::matches(&self.pattern, value) != self.is_negated
    }
}
