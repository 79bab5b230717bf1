//! The pauses in one shard of the memory store.

use crate::{
    features::table::{Expiring, Table},
    store::Item,
    time::Micros,
};

pub type Pauses = Table<PauseEnd>;

#[derive(Default, PartialEq)]
pub struct PauseEnd(Micros);

impl Expiring for PauseEnd {
    fn expires_at(&self) -> Micros {
        self.0
    }
}

impl Pauses {
    /// Extends the item's pause as it asks, and returns when that ends. Returns 0 if it is not pausable.
    pub fn extend(&mut self, item: &Item) -> Micros {
        let Some(check) = item.features.pause() else { return 0 };
        self.edit(item.key, |PauseEnd(end)| {
            *end = check.until.max(*end);
            *end
        })
    }
}
