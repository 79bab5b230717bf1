//! A price table: a price list for each value of one entry, such as each model, and for each date.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::list::{Prices, Weights};
use crate::time::Micros;

/// One value's price lists, by the time from which each applies.
pub type History = BTreeMap<Micros, Arc<Prices>>;

pub struct Table {
    pub name: Box<str>,
    /// The key of the entry that picks the rows.
    pub key: Box<str>,
    /// The rows with no `value` are under the empty one.
    pub rows: BTreeMap<Box<[u8]>, History>,
    /// The highest weight of each amount, for whatever must judge the table without a call.
    pub highest: Arc<Prices>,
    digest: blake3::Hash,
}

impl Table {
    pub fn new(
        name: &str,
        key: &str,
        rows: BTreeMap<Box<[u8]>, History>,
        highest: &Weights,
    ) -> Self {
        let mut hasher = blake3::Hasher::new();
        for (value, history) in &rows {
            hasher.update(format!("{value:?}{history:?}").as_bytes());
        }
        let highest = Arc::new(Prices::flat(highest));
        Self { name: name.into(), key: key.into(), rows, highest, digest: hasher.finalize() }
    }

    /// A value that has a row, for made-up traffic.
    pub fn first_value(&self) -> Option<&str> {
        str::from_utf8(self.rows.keys().find(|value| !value.is_empty())?).ok()
    }

    /// A value whose own rows have not begun yet is treated as one with none.
    pub fn find(&self, value: &[u8], now: Micros) -> Option<&Arc<Prices>> {
        let in_force = |value: &[u8]| Some(self.rows.get(value)?.range(..=now).next_back()?.1);
        in_force(value).or_else(|| in_force(b""))
    }
}

/// Brief, since a policy's hash formats the table of each limit.
impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", (&self.name, &self.key, self.digest))
    }
}
