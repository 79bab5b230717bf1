//! Denies again, without asking Redis, a call that Redis has just denied.
//!
//! It keeps the budgets as the denial left them and runs the real arithmetic on those copies, so
//! its figures are the ones that Redis would give.

use std::{
    hash::{Hash, Hasher},
    mem,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    algorithm::{self, Action, Check, Kind, Mark, Meter, Terms, Wait},
    policy::BudgetKey,
    store::{Call, Verdict},
    time::{Clock, MINUTE, Micros, SECOND},
};

const SHARDS: usize = 32;
const MAX_CHECKS: usize = 16;
const REFUND_COUNTERS: usize = 4096;

/// So that another replica's refund shows within this time.
const FRESH: Micros = SECOND;
/// After that a denial serves only when Redis is too busy to be asked.
const KEPT: Micros = MINUTE;

pub struct DenialCache {
    shards: Box<[Shard]>,
    shard_size: usize,
    /// This replica's refunds, by key, which void what is cached at once.
    refunds: Box<[AtomicU32]>,
}

#[derive(Default)]
struct Shard {
    denials: Mutex<IndexMap<SameCall, Denial, RandomState>>,
    /// Lets a shard with nothing in it be passed without its lock.
    len: AtomicUsize,
}

/// Equal whatever marks its slots would have had.
struct SameCall(Arc<Call>);

impl Eq for SameCall {}

impl PartialEq for SameCall {
    fn eq(&self, other: &Self) -> bool {
        let unmarked =
            |check: &Check| Check { terms: Terms { mark: None, ..check.terms }, ..*check };
        self.0.keys == other.0.keys
            && self.0.checks.iter().map(unmarked).eq(other.0.checks.iter().map(unmarked))
    }
}

impl Hash for SameCall {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for (key, check) in self.0.keys.iter().zip(&self.0.checks) {
            (key, check.terms.need, check.terms.capacity).hash(hasher);
        }
    }
}

struct Denial {
    meters: Vec<Meter>,
    /// The moment of `meters`.
    at: Micros,
    fresh_until: Micros,
    kept_until: Micros,
    stamp: Stamp,
    /// For each check, where Redis put its charge.
    marks: SmallVec<[Option<Mark>; 2]>,
}

/// Changes when a refund may have touched a call's budgets.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(u32);

impl DenialCache {
    pub fn new(size: usize) -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            shard_size: size.div_ceil(SHARDS),
            refunds: (0..REFUND_COUNTERS).map(|_| AtomicU32::new(0)).collect(),
        }
    }

    /// Taken before the store is asked, so that a refund which overtakes the answer voids it.
    pub fn stamp(&self, call: &Call) -> Stamp {
        Stamp(
            call.keys
                .iter()
                .map(|key| self.refunds_of(key).load(Relaxed))
                .fold(0, u32::wrapping_add),
        )
    }

    pub fn void(&self, key: &BudgetKey) {
        self.refunds_of(key).fetch_add(1, Relaxed);
    }

    /// `owe` hears of each check that is charged here: its position, the cost and its mark.
    pub fn answer(
        &self,
        call: &Arc<Call>,
        stamp: Stamp,
        clock: &Clock,
        owe: impl Fn(usize, u64, Option<Mark>),
    ) -> Option<Verdict> {
        let shard = self.shard_of(call);
        if shard.len.load(Relaxed) == 0 {
            return None;
        }
        let (mut denials, now) = (shard.denials.lock(), clock.now());
        let denial = denials.get_mut(&SameCall(call.clone()))?;
        if denial.stamp != stamp || !(denial.at..denial.fresh_until).contains(&now) {
            return None;
        }
        let later = denial.meters.iter().map(|meter| meter.later(now - denial.at));
        let mut meters: SmallVec<[_; 2]> = later.collect();
        let before: SmallVec<[_; 2]> = meters.iter().map(Meter::used).collect();
        let (allowed, readings) =
            algorithm::decide(call.checks.iter().zip(0..), &mut meters, false);
        if allowed {
            return None;
        }
        for (index, (meter, before)) in meters.iter().zip(before).enumerate() {
            if meter.used() > before {
                owe(index, meter.used() - before, denial.marks[index]);
            }
        }
        denial.meters.swap_with_slice(&mut meters);
        denial.at = now;
        Some(Verdict { allowed, readings, meters: Vec::new() })
    }

    /// Whether Redis last said that this call cannot pass yet, however long ago.
    pub fn still_denies(&self, call: &Arc<Call>, clock: &Clock) -> bool {
        let denials = self.shard_of(call).denials.lock();
        let denial = denials.get(&SameCall(call.clone()));
        denial.is_some_and(|denial| {
            clock.now() < denial.kept_until && denial.stamp == self.stamp(call)
        })
    }

    /// Takes note of what the store has said.
    pub fn learn(&self, call: &Arc<Call>, verdict: &mut Verdict, stamp: Stamp, clock: &Clock) {
        let mut refunds = false;
        for (key, check) in call.keys.iter().zip(&call.checks) {
            if check.terms.action == Action::Refund {
                self.void(key);
                refunds = true;
            }
        }
        if verdict.meters.len() != call.checks.len() || refunds || !self.can_hold(call) {
            return;
        }
        let checks = call.checks.iter().zip(&verdict.readings);
        let denying = checks.filter(|(_, reading)| !reading.fits).map(|(check, _)| check);
        // A slot may come free at any moment.
        if denying.clone().any(|check| check.terms.kind == Kind::Concurrency) {
            return;
        }
        // A caller who has just settled, on whichever replica, counts on what that gave back.
        let longest = if call.estimated.iter().any(|&index| !verdict.readings[index].fits) {
            0
        } else {
            FRESH
        };
        let checks = call.checks.iter().zip(&verdict.meters);
        let fresh = checks
            .map(|(check, meter)| meter.stands_in_for(&check.terms))
            .fold(longest, Micros::min);
        let kept = match algorithm::retry_time(call.checks.iter().zip(&verdict.readings)) {
            Wait::For(wait) => wait.min(KEPT),
            Wait::Never => KEPT,
        };
        let now = clock.now();
        let denial = Denial {
            meters: mem::take(&mut verdict.meters),
            at: now,
            fresh_until: now + fresh,
            kept_until: now + kept,
            stamp,
            marks: verdict.readings.iter().map(|reading| reading.mark).collect(),
        };
        let shard = self.shard_of(call);
        let mut denials = shard.denials.lock();
        denials.insert(SameCall(call.clone()), denial);
        if denials.len() > self.shard_size {
            denials.swap_remove_index(fastrand::usize(..self.shard_size));
        }
        shard.len.store(denials.len(), Relaxed);
    }

    /// Drops the denials that have lapsed.
    pub fn sweep(&self, now: Micros) {
        for shard in &self.shards {
            let mut denials = shard.denials.lock();
            denials.retain(|_, denial| now < denial.kept_until);
            shard.len.store(denials.len(), Relaxed);
        }
    }

    /// Each check has its own copy of its budget, so none may be charged through another.
    fn can_hold(&self, call: &Call) -> bool {
        let repeats =
            || (1..call.keys.len()).any(|index| call.keys[..index].contains(&call.keys[index]));
        self.shard_size > 0
            && call.checks.len() <= MAX_CHECKS
            && !(call.is_unconditional() && repeats())
    }

    fn shard_of(&self, call: &Call) -> &Shard {
        let mixed = call.keys.iter().fold(0, |mixed, key| key.digest[2].wrapping_add(mixed));
        &self.shards[usize::from(mixed) % SHARDS]
    }

    fn refunds_of(&self, key: &BudgetKey) -> &AtomicU32 {
        &self.refunds
            [usize::from(u16::from_le_bytes([key.digest[0], key.digest[1]])) % REFUND_COUNTERS]
    }
}
