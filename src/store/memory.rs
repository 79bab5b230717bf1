//! Budgets in this process's memory, up to a fixed number of them.

use std::mem;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Call, Verdict, overrides::MemoryOverrides, reservations::MemoryReservations};
use crate::{
    algorithm::{self, AnyState, Kind, Meter},
    policy::BudgetKey,
    time::{Clock, Micros},
};

const MAX_SHARDS: usize = 256;
const KEYS_PER_SHARD: usize = 2048;
const EVICTION_SAMPLE: usize = 16;

pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    clock: Clock,
    pub(super) reservations: MemoryReservations,
    pub(super) overrides: MemoryOverrides,
}

struct Shard {
    budgets: IndexMap<BudgetKey, Budget, RandomState>,
    capacity: usize,
    evicted: u64,
}

struct Budget {
    state: AnyState,
    full_at: Micros,
    /// How much forgetting it would give away: the percentage spent, or more once it has denied.
    pressure: u8,
}

impl MemoryStore {
    pub fn new(max_keys: usize, max_reservations: usize, clock: Clock) -> Self {
        let count = (max_keys / KEYS_PER_SHARD).clamp(1, MAX_SHARDS);
        let shard =
            |_| Shard { budgets: IndexMap::default(), capacity: max_keys / count, evicted: 0 };
        Self {
            shards: (0..count).map(shard).map(Mutex::new).collect(),
            clock,
            reservations: MemoryReservations::new(max_reservations),
            overrides: MemoryOverrides::default(),
        }
    }

    pub(super) fn now(&self) -> Micros {
        self.clock.now()
    }

    pub(super) fn forget(&self, key: &BudgetKey) {
        self.shards[self.shard_of(key)].lock().budgets.swap_remove(key);
    }

    pub fn decide(&self, call: &Call) -> Verdict {
        let (keys, slots) = distinct(&call.keys);
        // Locked in order, so that two calls never wait for each other.
        let mut numbers: SmallVec<[usize; 4]> = keys.iter().map(|key| self.shard_of(key)).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let mut shards: SmallVec<[_; 4]> = numbers.iter().map(|&n| self.shards[n].lock()).collect();
        let held = |key| numbers.partition_point(|&number| number < self.shard_of(key));
        let now = self.clock.now();

        let mut kinds = SmallVec::<[Kind; 4]>::new();
        let mut meters = SmallVec::<[Meter; 4]>::new();
        for (check, &slot) in call.checks.iter().zip(&slots) {
            if slot == meters.len() {
                let state = shards[held(&keys[slot])].lend(&keys[slot], check.terms.kind);
                kinds.push(check.terms.kind);
                meters.push(Meter::open(state, check.terms.cycle(), now));
            }
        }
        let (allowed, readings) = algorithm::decide(
            call.checks.iter().zip(slots.iter().copied()),
            &mut meters,
            call.vetoed,
        );

        let mut pressures = SmallVec::<[u8; 4]>::from_elem(0, keys.len());
        for ((check, reading), &slot) in call.checks.iter().zip(&readings).zip(&slots) {
            let used = meters[slot].used();
            let pressure = match reading.fits {
                true => (100 * used / check.terms.capacity.max(1)).min(100) as u8,
                false => u8::MAX,
            };
            pressures[slot] = pressures[slot].max(pressure);
        }
        for (((key, meter), pressure), kind) in keys.iter().zip(meters).zip(pressures).zip(kinds) {
            shards[held(key)].keep(*key, kind, meter, pressure, now);
        }
        Verdict { allowed, readings, meters: Vec::new() }
    }

    /// Drops the budgets that are full again, holding one shard at a time.
    pub fn sweep(&self) {
        self.reservations.sweep(self.now());
        for shard in &self.shards {
            let (mut shard, now) = (shard.lock(), self.clock.now());
            shard.budgets.retain(|_, budget| budget.full_at > now);
            let room = 4 * shard.budgets.len();
            shard.budgets.shrink_to(room);
        }
    }

    /// Budgets and reservations.
    pub fn keys(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().budgets.len()).sum::<usize>()
            + self.reservations.len()
    }

    /// How many budgets were forgotten early, for want of room.
    pub fn evicted(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().evicted).sum()
    }

    fn shard_of(&self, key: &BudgetKey) -> usize {
        usize::from(key.digest[0]) % self.shards.len()
    }
}

/// The different keys in order of first use, and each given key's place among them.
fn distinct(keys: &[BudgetKey]) -> (SmallVec<[BudgetKey; 4]>, SmallVec<[usize; 4]>) {
    if let [key] = keys {
        return (smallvec::smallvec![*key], smallvec::smallvec![0]);
    }
    let mut seen = IndexSet::<_, RandomState>::default();
    let slots = keys.iter().map(|key| seen.insert_full(*key).0).collect();
    (seen.into_iter().collect(), slots)
}

impl Shard {
    /// A copy of the state, or a large one itself, which [`Self::keep`] puts back.
    fn lend(&mut self, key: &BudgetKey, kind: Kind) -> AnyState {
        match self.budgets.get_mut(key).map(|budget| &mut budget.state) {
            Some(state) if kind.is_large() => {
                mem::replace(state, AnyState::untouched(Kind::FixedWindow))
            }
            Some(state) => state.clone(),
            None => AnyState::untouched(kind),
        }
    }

    fn keep(&mut self, key: BudgetKey, kind: Kind, meter: Meter, pressure: u8, now: Micros) {
        let (full_at, changed) = (meter.full_at(), meter.changed);
        let lent = kind.is_large();
        match self.budgets.get_mut(&key) {
            Some(budget) if changed || lent => {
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

    /// Forgets the least pressed of a sample, so that a flood of new keys frees nobody from a limit.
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
