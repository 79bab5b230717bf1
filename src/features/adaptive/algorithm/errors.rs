//! Tells the errors that load causes from those that it does not, and lowers the limit for the first kind.
//!
//! An error counts for the share of the limit that other calls held when its call was admitted, so errors
//! from an idle service count for nothing. Every call takes a little off the count, so a low rate of errors
//! never adds up. This is a cumulative sum test.
//!
//! An error does not say how far too high the limit is. So the limit searches in steps, which start small
//! and grow for as long as they go the same way.

use crate::time::{Micros, SECOND};

/// The rate of errors that is put up with when all the permits are in use.
const TOLERANCE: f64 = 0.1;
/// The least count that lowers the limit. By chance, 5% of errors reach it once in about a million calls.
const THRESHOLD: f64 = 8.0;
/// The first step, as a share of the limit. It is at least one permit.
const FIRST_STEP: f64 = 1.0 / 32.0;
/// How long the limit stays down after a short fall.
const HOLD: Micros = 5 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ErrorState {
    count: f64,
    /// The last step, in permits. It is negative for a fall, and zero if there is no search.
    step: f64,
    held_until: Micros,
    /// Whether the last fall only took back a rise.
    has_undone: bool,
}

impl ErrorState {
    /// Counts `errors` calls that were admitted with `used` of `then` permits in use. Returns the new limit.
    pub fn add(&mut self, errors: f64, used: f64, then: f64, slots: f64, now: Micros) -> f64 {
        // The errors under one limit can halve it. Those under a rise that has been taken back are old news.
        if then >= 2.0 * slots || self.has_undone && then > slots + 1.0 {
            return slots;
        }
        let load = ((used - 1.0) / then).min(1.0);
        self.count = (self.count + errors * (load - TOLERANCE)).max(0.0);
        let excess = self.count - THRESHOLD.max(TOLERANCE * slots);
        if excess < 0.0 {
            return slots;
        }
        let (first, has_undone) = ((FIRST_STEP * slots).max(1.0), self.step > 0.0);
        let fall = self.step.max(-2.0 * self.step).max(first).max(excess / 2.0);
        let fall = fall.min(slots - then.max(slots) / 2.0);
        // After a long fall the right limit may be much higher, so the search goes on at once.
        let held_until = if fall <= 2.0 * first { now + HOLD } else { now };
        let step = if has_undone { -first / 2.0 } else { -fall };
        *self = Self { count: 0.0, step, held_until, has_undone };
        slots - fall
    }

    /// Counts a call that was served.
    pub fn forgive(&mut self) {
        self.count = (self.count - TOLERANCE).max(0.0);
    }

    /// The limit is back at its ceiling, so the next search starts with a small step.
    pub fn end_search(&mut self) {
        *self = Self { count: self.count, ..Self::default() };
    }

    /// Returns how far the limit may rise towards `wanted`, after quick calls under the limit `then`.
    pub fn allow_rise(&mut self, then: f64, slots: f64, wanted: f64, now: Micros) -> f64 {
        if self.step == 0.0 {
            return wanted;
        }
        if self.count > 1.0 || then + 0.5 < slots {
            return slots;
        }
        let first = (FIRST_STEP * slots).max(1.0) / 2.0;
        if now < self.held_until {
            self.step = first / 3.0;
            return slots;
        }
        let rise = (3.0 * self.step).max(first);
        self.step = if rise < slots { rise } else { 0.0 };
        wanted.min(slots + rise)
    }
}
