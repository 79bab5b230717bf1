//! The features' state in one shard of the memory store.

use super::{
    adaptive::{self, AdaptiveStates},
    blocks::Blocks,
    store::FeatureState,
};
use crate::{
    algorithm::{Meter, Reading},
    store::Item,
    time::Micros,
};

pub struct FeatureTables {
    blocks: Blocks,
    adaptive: AdaptiveStates,
}

impl FeatureTables {
    /// Each table holds up to `capacity` entries.
    pub fn new(capacity: usize) -> Self {
        Self { blocks: Blocks::new(capacity), adaptive: AdaptiveStates::new(capacity) }
    }

    /// Appends the next item's entries to `state`. `visited` is shared by the call's items on one budget.
    pub fn load(
        &mut self,
        item: &Item,
        meter: &Meter,
        visited: &mut Visited,
        state: &mut FeatureState,
    ) {
        state.blocks.push(self.blocks.get(item));
        state.adaptive_limits.push(self.adaptive.adapt(item, meter, &mut visited.has_adapted));
    }

    /// Saves what the decision changed for the item at `position`. Returns how many entries were evicted.
    pub fn save(
        &mut self,
        item: &Item,
        position: usize,
        reading: &Reading,
        state: &FeatureState,
        now: Micros,
    ) -> u64 {
        u64::from(
            reading.started_block && self.blocks.insert(item.key, state.blocks[position], now),
        )
    }

    pub fn reset(&mut self, item: &Item) {
        self.blocks.reset(item);
        self.adaptive.reset(item);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.blocks.remove_expired(now);
        self.adaptive.remove_expired(now);
    }

    pub fn len(&self) -> usize {
        self.blocks.len() + self.adaptive.len()
    }
}

/// What the features have done to one budget during one call.
#[derive(Default)]
pub struct Visited {
    has_adapted: bool,
}

impl Visited {
    /// How long the budget must be kept after it is full again.
    pub fn extra_life(&self, meter: &Meter) -> Micros {
        if self.has_adapted && meter.used() > 0 { adaptive::PERMIT_RETENTION } else { 0 }
    }
}
