//! A block's state, and how an offence changes it. `redis.lua` does the same in Redis.

use bytes::{Buf, TryGetError};

use crate::time::Micros;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// How long the first offence blocks for, then the second and so on. The last span repeats.
    pub spans: Box<[Micros]>,
    /// After this long with no offence, the schedule starts again.
    pub forgive: Micros,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    until: Micros,
    forgiven_at: Micros,
    offences: u8,
}

impl Block {
    /// Parses the form that Redis stores.
    pub fn read(stored: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self {
            until: stored.try_get_uint_le(7)?,
            forgiven_at: stored.try_get_uint_le(7)?,
            offences: stored.try_get_u8()?,
        })
    }

    /// A block of which only the end is known.
    pub fn ending_at(until: Micros) -> Self {
        Self { until, ..Self::default() }
    }

    /// When the block has ended and been forgiven, so that it can be removed.
    pub fn expires_at(&self) -> Micros {
        self.until.max(self.forgiven_at)
    }

    pub(super) fn time_left(&self, now: Micros) -> Micros {
        self.until.saturating_sub(now)
    }

    pub fn is_in_force(&self, now: Micros) -> bool {
        now < self.until
    }

    pub(super) fn offend(&mut self, Schedule { spans, forgive }: &Schedule, now: Micros) {
        let earlier = if now < self.forgiven_at { self.offences.into() } else { 0 };
        let step = usize::min(earlier, spans.len() - 1);
        // With only one span, there is no need to remember the offence after the block ends.
        let forgiven_at = if spans.len() > 1 { now + forgive } else { now };
        *self = Self { until: now + spans[step], forgiven_at, offences: step as u8 + 1 };
    }
}
