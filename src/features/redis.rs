//! The features' part of a batch for Redis's general script, and of its reply.
//!
//! After a call's checks comes an entry for each use of a feature: the [`Feature`] (`u8`), the number of
//! the check in the call (`u16`), and then that feature's own arguments. The script hands each entry to
//! the feature's `redis.lua`, and puts what that returns at the end of the call's reply.

use bytes::{BufMut, TryGetError};
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::{adaptive, blocks, fair, pauses, store::FeatureState};
use crate::{policy::BudgetKey, store::Call};

/// These numbers must match those under which `general.lua` includes each feature's Lua.
enum Feature {
    Adaptive = 1,
    FairBucket = 2,
    Blocks = 3,
    FairPermits = 4,
    Pauses = 5,
}

/// The keys that the features of a batch use. They come after the budgets' keys.
#[derive(Default)]
pub struct FeatureKeys(pub IndexSet<BudgetKey, RandomState>);

impl FeatureKeys {
    /// Adds the key if it is new, and returns its position, counting from 1.
    pub fn number_of(&mut self, key: BudgetKey) -> u16 {
        self.0.insert_full(key).0 as u16 + 1
    }
}

/// Appends the entries of an expanded call, and returns how many there are.
pub fn write_entries(call: &Call, keys: &mut FeatureKeys, packed: &mut Vec<u8>) -> u16 {
    let mut count = 0;
    for (item, number) in call.items.iter().zip(1..) {
        let mut start = |feature: Feature, packed: &mut Vec<u8>| {
            packed.put_u8(feature as u8);
            packed.put_u16_le(number);
            count += 1;
        };
        // The adaptive limit and the pause come first, because a tenant's share depends on them.
        if let Some(check) = item.features.adaptive() {
            start(Feature::Adaptive, packed);
            let numbers = adaptive::keys_of(item.key).map(|key| keys.number_of(key));
            adaptive::write_arguments(check, numbers, packed);
        }
        if let Some(check) = item.features.pause() {
            start(Feature::Pauses, packed);
            pauses::write_arguments(check, keys.number_of(pauses::key_of(item.key)), packed);
        }
        if let Some(tenant) = item.features.tenant() {
            let has_permits = item.params().kind.has_permits();
            start(if has_permits { Feature::FairPermits } else { Feature::FairBucket }, packed);
            fair::write_arguments(tenant, keys.number_of(fair::key_of(item.key)), packed);
        }
        if let Some(check) = item.features.block() {
            start(Feature::Blocks, packed);
            blocks::write_arguments(check, keys.number_of(blocks::key_of(item.key)), packed);
        }
    }
    count
}

/// Reads what the script returned for the entries of an expanded call.
pub fn read_state(call: &Call, reply: &mut &[u8]) -> Result<FeatureState, TryGetError> {
    let mut state = FeatureState::default();
    for item in &call.items {
        state.adaptive_limits.push(adaptive::read_reply(item, reply)?);
        state.pause_ends.push(pauses::read_reply(item, reply)?);
        state.fair_reserves.push(fair::read_reply(item, reply)?);
        state.blocks.push(blocks::read_reply(item, reply)?);
    }
    Ok(state)
}
