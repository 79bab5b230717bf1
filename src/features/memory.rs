//! The features' state in one shard of the memory store.

use super::{
    adaptive::{self, AdaptiveStates},
    blocks::Blocks,
    fair::Pools,
    pauses::{self, Pauses},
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
    pauses: Pauses,
    pools: Pools,
}

/// An item of an expanded call, with what its features need to know.
pub struct Loading<'a> {
    pub item: &'a Item,
    pub meter: &'a Meter,
    /// The meter of the next item, which is the tenant's if this one is a pool's.
    pub next_meter: &'a Meter,
    /// Shared by the call's items on one budget.
    pub visited: &'a mut Visited,
}

impl FeatureTables {
    /// Each table holds up to `capacity` entries.
    pub fn new(capacity: usize) -> Self {
        Self {
            blocks: Blocks::new(capacity),
            adaptive: AdaptiveStates::new(capacity),
            pauses: Pauses::new(capacity),
            pools: Pools::new(capacity),
        }
    }

    /// Appends the next item's entries to `state`.
    pub fn load(&mut self, loading: Loading, state: &mut FeatureState) {
        let Loading { item, meter, next_meter, visited } = loading;
        let limit = self.adaptive.adapt(item, meter, &mut visited.has_adapted);
        let pause_end = self.pauses.extend(item);
        let is_paused = pauses::is_barred(item, pause_end, meter.time());
        state.blocks.push(self.blocks.get(item));
        state.adaptive_limits.push(limit);
        state.pause_ends.push(pause_end);
        state.fair_reserves.push(self.pools.reserve_for(
            item,
            [meter, next_meter],
            limit,
            is_paused,
        ));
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
        self.adaptive.remove(item.key);
        self.pauses.remove(item.key);
        self.pools.remove(item.key);
    }

    pub fn remove_expired(&mut self, now: Micros) {
        self.blocks.remove_expired(now);
        self.adaptive.remove_expired(now);
        self.pauses.remove_expired(now);
        self.pools.remove_expired(now);
    }

    pub fn len(&self) -> usize {
        self.blocks.len() + self.adaptive.len() + self.pauses.len() + self.pools.len()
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
