//! One value of a trace's row.

use std::borrow::Cow;

/// As many columns as a spreadsheet can have. It may save them all, even if they are empty.
pub const MAX_COLUMNS: usize = 16_384;

pub struct Cell<'a> {
    pub column: Cow<'a, str>,
    /// None if it is empty.
    pub text: Option<Cow<'a, [u8]>>,
}

impl Cell<'_> {
    pub fn is(&self, column: &str) -> bool {
        self.column.eq_ignore_ascii_case(column)
    }
}

pub fn too_many_columns() -> String {
    format!("a trace has at most {MAX_COLUMNS} columns")
}
