//! One value of a trace's row.

use std::borrow::Cow;

/// A row's time is in the first of these columns that it has. Envoy and log shippers use the later names.
pub const TIME_COLUMNS: [&str; 4] = ["time", "start_time", "timestamp", "@timestamp"];

pub struct Cell<'a> {
    pub column: Cow<'a, str>,
    /// None if it is empty.
    pub text: Option<Cow<'a, [u8]>>,
}
