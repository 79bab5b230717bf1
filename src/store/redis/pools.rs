//! What a batch says of its checks on pools, for `lua/decide/pools.lua`.
//!
//! After such a call's checks stand, for each check on a pool, three `u16`: its number in the call, its
//! tenant's weight and the number of its level's key, with 0 for none. With a level come six doubles:
//! `min`, `latency` and `limit`, then the sample's [`SampleKind`], latency and slots. The reply has a double
//! for each level, after the call's reports: the limit.

use bytes::BufMut;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::layout::SampleKind;
use crate::{
    algorithm::Sample,
    policy::BudgetKey,
    store::{Call, Pool},
};

#[derive(Default)]
pub struct Pools {
    /// Of the adaptive limits' levels. They come after the blocks' keys.
    pub keys: IndexSet<BudgetKey, RandomState>,
    calls: Vec<Vec<PoolUse>>,
}

struct PoolUse {
    check: usize,
    pool: Pool,
    /// A position in `Pools::keys`.
    level: Option<usize>,
}

impl Pools {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// For a call that has its tenants' items. Gives its position among those on pools.
    pub fn push(&mut self, call: &Call) -> usize {
        let uses = call.items.iter().enumerate().filter_map(|(check, item)| {
            let level = item.adaptive().map(|_| self.keys.insert_full(item.key.of_level()).0);
            Some(PoolUse { check, pool: **item.pool.as_ref()?, level })
        });
        self.calls.push(uses.collect());
        self.calls.len() - 1
    }

    pub fn checks_of(&self, call: usize) -> u16 {
        self.calls[call].len() as u16
    }

    pub fn levels_of(&self, call: usize) -> usize {
        self.calls[call].iter().filter(|own| own.level.is_some()).count()
    }

    pub fn write(&self, call: usize, keys_before: usize, packed: &mut Vec<u8>) {
        for PoolUse { check, pool, level } in &self.calls[call] {
            packed.put_u16_le(*check as u16 + 1);
            packed.put_u16_le(pool.tenant.map_or(0, |tenant| tenant.weight));
            packed.put_u16_le(level.map_or(0, |key| keys_before + key + 1) as u16);
            let Some(adaptive) = pool.adaptive else { continue };
            let (sample_kind, latency, slots) = match pool.sample {
                None => (SampleKind::None, 0, 0),
                Some(Sample::Overloaded) => (SampleKind::Overloaded, 0, 0),
                Some(Sample::Served { latency, slots, was_crowded: true }) => {
                    (SampleKind::Crowded, latency, slots)
                }
                Some(Sample::Served { latency, slots, .. }) => (SampleKind::Served, latency, slots),
            };
            for number in
                [adaptive.min, adaptive.latency, adaptive.limit, sample_kind as u64, latency, slots]
            {
                packed.put_f64_le(number as f64);
            }
        }
    }
}
