//! Budgets in this process's memory, up to a fixed number of them.

use std::mem;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    algorithm::{self, AnyState, Kind, Meter},
    features::{self, FeatureState, FeatureTables, Loading, Visited},
    policy::BudgetKey,
    store::{Basis, Call, Item, Verdict},
    time::{Clock, Micros},
};

const MAX_SHARDS: usize = 256;
const KEYS_PER_SHARD: usize = 2048;
const EVICTION_SAMPLE: usize = 16;

pub struct MemoryBudgets {
    shards: Box<[Mutex<Shard>]>,
    clock: Clock,
}

struct Shard {
    budgets: IndexMap<BudgetKey, Budget, RandomState>,
    features: FeatureTables,
    capacity: usize,
    evicted: u64,
}

struct Budget {
    state: AnyState,
    full_at: Micros,
    /// How much it matters to keep this budget: the percentage spent, or 255 if its last call did not fit.
    pressure: u8,
}

/// One of a call's budgets, while the call is decided.
struct Loaded {
    key: BudgetKey,
    kind: Kind,
    pressure: u8,
    visited: Visited,
}

impl MemoryBudgets {
    pub fn new(max_keys: usize, clock: Clock) -> Self {
        let count = (max_keys / KEYS_PER_SHARD).clamp(1, MAX_SHARDS);
        let shard = |_| Shard {
            budgets: IndexMap::default(),
            features: FeatureTables::new(max_keys / count),
            capacity: max_keys / count,
            evicted: 0,
        };
        Self { shards: (0..count).map(shard).map(Mutex::new).collect(), clock }
    }

    pub fn reset(&self, item: &Item) {
        for key in item.keys() {
            self.shards[self.shard_of(&key)].lock().budgets.swap_remove(&key);
        }
        self.shards[self.shard_of(&item.key)].lock().features.reset(item);
    }

    pub fn decide(&self, call: &Call) -> Verdict {
        let expanded = features::expand(call);
        let call = expanded.as_deref().unwrap_or(call);
        // Shards are locked in ascending order, so that two calls cannot deadlock.
        let mut numbers: SmallVec<[usize; 4]> =
            call.items.iter().map(|item| self.shard_of(&item.key)).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let mut shards: SmallVec<[_; 4]> = numbers.iter().map(|&n| self.shards[n].lock()).collect();
        let lock_of = |key: &_| numbers.partition_point(|&number| number < self.shard_of(key));
        let now = self.clock.now();

        let positions = number_budgets(call);
        let items = || call.items.iter().zip(positions.iter().copied());
        let mut loaded = SmallVec::<[Loaded; 4]>::new();
        let mut meters = SmallVec::<[Meter; 4]>::new();
        for (item, position) in items() {
            if position == meters.len() {
                let (key, params) = (item.key, item.params());
                let state = shards[lock_of(&key)].load(&key, params.kind);
                loaded.push(Loaded {
                    key,
                    kind: params.kind,
                    pressure: 0,
                    visited: Visited::default(),
                });
                meters.push(Meter::open(state, params.cycle(), now));
            }
        }
        let (allowed, mut readings) = if call.has_features() {
            let mut state = FeatureState::default();
            for (index, (item, at)) in items().enumerate() {
                let next_meter = &meters[*positions.get(index + 1).unwrap_or(&at)];
                let visited = &mut loaded[at].visited;
                let loading = Loading { item, meter: &meters[at], next_meter, visited };
                shards[lock_of(&item.key)].features.load(loading, &mut state);
            }
            let (allowed, readings) = features::decide(call, &positions, &mut meters, &mut state);
            for (at, (item, reading)) in call.items.iter().zip(&readings).enumerate() {
                let shard = &mut *shards[lock_of(&item.key)];
                shard.evicted += shard.features.save(item, at, reading, &state, now);
            }
            (allowed, readings)
        } else {
            let checks = items().map(|(item, position)| (&item.check, position));
            algorithm::decide(checks, &mut meters, call.vetoed)
        };

        for ((item, position), reading) in items().zip(&readings) {
            let pressure = match reading.fits {
                true => (100 * reading.used / item.params().capacity.max(1)).min(100) as u8,
                false => u8::MAX,
            };
            loaded[position].pressure = loaded[position].pressure.max(pressure);
        }
        if expanded.is_some() {
            readings = features::original_items(call).map(|at| readings[at]).collect();
        }
        for (budget, meter) in loaded.into_iter().zip(meters) {
            shards[lock_of(&budget.key)].save(budget, meter, now);
        }
        Verdict::of(allowed, readings, Basis::Store(None))
    }

    /// Drops the budgets that are full again, locking one shard at a time.
    pub fn remove_expired(&self) {
        for shard in &self.shards {
            let (mut shard, now) = (shard.lock(), self.clock.now());
            shard.budgets.retain(|_, budget| budget.full_at > now);
            let room = 4 * shard.budgets.len();
            shard.budgets.shrink_to(room);
            shard.features.remove_expired(now);
        }
    }

    pub fn len(&self) -> usize {
        self.shards
            .iter()
            .map(Mutex::lock)
            .map(|shard| shard.budgets.len() + shard.features.len())
            .sum()
    }

    /// How many budgets have been evicted to make room for others.
    pub fn evicted(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().evicted).sum()
    }

    fn shard_of(&self, key: &BudgetKey) -> usize {
        key.shard(self.shards.len())
    }
}

/// Numbers the call's distinct budgets in order of first use, and returns each item's number.
fn number_budgets(call: &Call) -> SmallVec<[usize; 4]> {
    if call.items.len() == 1 {
        return smallvec::smallvec![0];
    }
    let mut seen = IndexSet::<_, RandomState>::default();
    call.items.iter().map(|item| seen.insert_full(item.key).0).collect()
}

impl Shard {
    /// Returns a copy of the state. A large state is moved out instead, and [`Self::save`] puts it back.
    fn load(&mut self, key: &BudgetKey, kind: Kind) -> AnyState {
        match self.budgets.get_mut(key).map(|budget| &mut budget.state) {
            Some(state) if kind.is_large() => {
                mem::replace(state, AnyState::untouched(Kind::SIMPLEST))
            }
            Some(state) => state.clone(),
            None => AnyState::untouched(kind),
        }
    }

    fn save(&mut self, budget: Loaded, meter: Meter, now: Micros) {
        let Loaded { key, kind, pressure, visited } = budget;
        let (full_at, changed) = (meter.full_at() + visited.extra_life(&meter), meter.changed);
        let was_moved_out = kind.is_large();
        match self.budgets.get_mut(&key) {
            Some(budget) if changed || was_moved_out => {
                *budget = Budget { state: meter.state, full_at, pressure };
            }
            Some(budget) => budget.pressure = pressure,
            None if changed => {
                if self.budgets.len() >= self.capacity {
                    self.evict(now);
                }
                self.budgets.insert(key, Budget { state: meter.state, full_at, pressure });
            }
            None => {}
        }
    }

    /// Evicts the budget with the lowest pressure in a random sample, so that a flood of new keys does not
    /// free anyone from a limit.
    fn evict(&mut self, now: Micros) {
        let count = self.budgets.len();
        let start = fastrand::usize(..count);
        let worth = |&index: &usize| {
            let budget = &self.budgets[index];
            (budget.full_at > now, budget.pressure, std::cmp::Reverse(budget.full_at))
        };
        let sample = (start..start + EVICTION_SAMPLE).map(|index| index % count);
        let victim = sample.min_by_key(worth).unwrap_or(start);
        if let Some((_, budget)) = self.budgets.swap_remove_index(victim) {
            self.evicted += u64::from(budget.full_at > now);
        }
    }
}
