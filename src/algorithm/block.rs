//! Shuts a budget's owner out after it has been denied, for longer each time.

use std::sync::Arc;

use bytes::{Buf, TryGetError};
use smallvec::SmallVec;

use super::{
    decision::{Check, Readings, decide_with},
    meter::{Meter, Wait},
};
use crate::time::Micros;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// For the first offence, the second and so on. The last repeats.
    pub spans: Box<[Micros]>,
    /// After this long with no offence, the next is the first again.
    pub forgive: Micros,
}

/// Says that a check is subject to its budget's block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockCheck {
    pub schedule: Arc<Schedule>,
    /// False if a denial would not show that the budget is spent, or the call only reads.
    pub can_offend: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    until: Micros,
    forgiven_at: Micros,
    offences: u8,
}

impl Block {
    /// From the form that Redis stores.
    pub fn read(stored: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self {
            until: stored.try_get_uint_le(7)?,
            forgiven_at: stored.try_get_uint_le(7)?,
            offences: stored.try_get_u8()?,
        })
    }

    /// All that a reading tells of one.
    pub fn ending_at(until: Micros) -> Self {
        Self { until, ..Self::default() }
    }

    /// When it can be forgotten.
    pub fn expires_at(&self) -> Micros {
        self.until.max(self.forgiven_at)
    }

    pub fn is_in_force(&self, now: Micros) -> bool {
        now < self.until
    }

    fn offend(&mut self, Schedule { spans, forgive }: &Schedule, now: Micros) {
        let earlier = if now < self.forgiven_at { self.offences.into() } else { 0 };
        let step = usize::min(earlier, spans.len() - 1);
        // Under a single span there is nothing to remember.
        let forgiven_at = if spans.len() > 1 { now + forgive } else { now };
        *self = Self { until: now + spans[step], forgiven_at, offences: step as u8 + 1 };
    }
}

/// [`super::decide`], where each check may have a guard and its block's position in `blocks`.
pub fn decide_guarded<'c>(
    checks: impl Iterator<Item = (&'c Check, usize)> + Clone,
    guards: &[Option<(&BlockCheck, usize)>],
    meters: &mut [Meter],
    blocks: &mut [Block],
    vetoed: bool,
) -> (bool, Readings) {
    let moments: SmallVec<[_; 4]> = checks.clone().map(|(_, at)| meters[at].moment()).collect();
    let is_blocked = |check: usize| {
        guards[check].is_some_and(|(_, block)| blocks[block].is_in_force(moments[check]))
    };
    let (allowed, mut readings) = decide_with(checks, meters, vetoed, is_blocked);

    let guarded = || guards.iter().enumerate().filter_map(|(check, &own)| Some((check, own?)));
    for (check, (guard, block)) in guarded() {
        let (reading, block, now) = (&mut readings[check], &mut blocks[block], moments[check]);
        if !reading.fits && guard.can_offend && !block.is_in_force(now) {
            block.offend(&guard.schedule, now);
            reading.offends = true;
        }
    }
    for (check, (_, block)) in guarded() {
        let (reading, left) =
            (&mut readings[check], blocks[block].until.saturating_sub(moments[check]));
        if left > 0 && !(allowed && reading.fits) {
            reading.blocked_for = left;
            reading.remaining = 0;
            reading.retry = reading.retry.max(Wait::For(left));
            reading.reset = reading.reset.max(left);
        }
    }
    (allowed, readings)
}
