//! The adaptive limits in one shard of the memory store.

use std::mem;

use super::algorithm::{AdaptiveState, Permits};
use crate::{
    algorithm::Meter,
    features::table::{Expiring, Table},
    store::Item,
    time::Micros,
};

pub type AdaptiveStates = Table<AdaptiveState>;

impl Expiring for AdaptiveState {
    fn expires_at(&self) -> Micros {
        self.expires_at()
    }
}

impl AdaptiveStates {
    /// Updates and returns the item's limit, or None if it is not adaptive. `has_adapted` says whether an
    /// earlier item of the call has already counted the budget's expired permits.
    pub fn adapt(&mut self, item: &Item, meter: &Meter, has_adapted: &mut bool) -> Option<u64> {
        let check = item.features.adaptive()?;
        let expired = if mem::replace(has_adapted, true) { 0 } else { meter.expired_permits() };
        let permits = Permits { ceiling: item.params().capacity, open: meter.used(), expired };
        let adapt = |state: &mut AdaptiveState| {
            state.adapt(&check.settings, permits, check.sample, meter.time())
        };
        Some(self.edit(item.key, adapt))
    }
}
