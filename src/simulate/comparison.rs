//! Counts the calls that a second policy decides differently from the first.

use std::{hash::BuildHasher, ops::AddAssign, sync::Arc};

use foldhash::{HashMap, quality::FixedState};
use serde::Serialize;

use super::{CALLERS_SHOWN, CALLERS_TRACKED, CallerCalls, PolicyRun};
use crate::{
    limiter::Request,
    policy::Entry,
    telemetry::{Caller, HeavyHitters, heaviest},
};

/// Past this many callers, further ones' gains offset nothing, so `net_denied` can only be too high.
const MAX_CALLERS_AHEAD: usize = 1 << 20;

pub struct Comparison {
    total: Shift,
    by_caller: HeavyHitters<Shift>,
    /// The newly admitted calls that no newly denied one has used up, by a hash of the descriptor and the limit.
    ahead: HashMap<u64, u64>,
    net_denied: u64,
}

/// The limit that has denied a call, and the position of its descriptor.
pub struct Denial {
    pub descriptor: usize,
    pub limit: Arc<str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub newly_admitted: u64,
    pub newly_denied: u64,
    /// A looser bucket admits a call earlier, and so denies a later one. This is `newly_denied` without the calls
    /// for which the same limit had newly admitted an earlier call of the same caller.
    pub net_denied: u64,
    /// The callers ranked by their net gain, and below by their net loss, in admitted calls.
    pub gainers: Vec<CallerCalls>,
    pub losers: Vec<CallerCalls>,
}

/// Calls that only the second policy admits, and calls that only the first does.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shift {
    gained: u64,
    lost: u64,
}

impl AddAssign for Shift {
    fn add_assign(&mut self, other: Self) {
        self.gained += other.gained;
        self.lost += other.lost;
    }
}

impl Comparison {
    pub fn new() -> Self {
        let by_caller = HeavyHitters::new(CALLERS_TRACKED);
        Self { total: Shift::default(), by_caller, ahead: HashMap::default(), net_denied: 0 }
    }

    /// Adds a call that only one of the two runs has denied.
    pub fn add(&mut self, runs: &[PolicyRun], request: &Request, denial: &Denial, is_gain: bool) {
        let shift = Shift { gained: is_gain.into(), lost: (!is_gain).into() };
        self.total += shift;
        let is_secret = |key: &_| runs.iter().any(|run| run.is_secret(&request.domain, key));
        // The newer policy says who a caller is, if it gives the key a type.
        let normalized = |entry: &Entry| {
            let typed = runs.iter().rev().find_map(|run| run.normalized(&request.domain, entry));
            typed.unwrap_or_else(|| entry.clone())
        };
        for (position, descriptor) in request.descriptors.iter().enumerate() {
            let entries = &Vec::from_iter(descriptor.entries.iter().map(normalized));
            self.by_caller.add(Caller { domain: &request.domain, entries }, shift, is_secret);
            if position == denial.descriptor {
                let pairs = Vec::from_iter(entries.iter().map(|entry| (&entry.key, &entry.value)));
                self.offset(
                    FixedState::default().hash_one((&request.domain, pairs, &denial.limit)),
                    is_gain,
                );
            }
        }
    }

    fn offset(&mut self, caller: u64, is_gain: bool) {
        let has_room = self.ahead.len() < MAX_CALLERS_AHEAD;
        match (self.ahead.get_mut(&caller), is_gain) {
            (Some(ahead), true) => *ahead += 1,
            (None, true) => self.ahead.extend(has_room.then_some((caller, 1))),
            (Some(ahead @ 1..), false) => *ahead -= 1,
            (_, false) => self.net_denied += 1,
        }
    }

    pub fn finish(self) -> Change {
        let most = |balance: fn(&Shift) -> u64| {
            let ranked = heaviest(self.by_caller.iter().cloned(), CALLERS_SHOWN, balance);
            ranked
                .into_iter()
                .map(|caller| CallerCalls {
                    calls: balance(&caller.counts),
                    domain: caller.domain,
                    descriptor: caller.descriptor,
                })
                .collect()
        };
        Change {
            newly_admitted: self.total.gained,
            newly_denied: self.total.lost,
            net_denied: self.net_denied,
            gainers: most(|shift| shift.gained.saturating_sub(shift.lost)),
            losers: most(|shift| shift.lost.saturating_sub(shift.gained)),
        }
    }
}
