//! A count that starts afresh at each multiple of the period, or boundary of a calendar.

use super::{Cycle, Terms, meter::Gauge};
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FixedWindow {
    pub end: Micros,
    pub used: u64,
}

impl Gauge for FixedWindow {
    fn advance(&mut self, cycle: Cycle, now: Micros) -> bool {
        if now >= self.end {
            *self = Self { end: cycle.window_end(now), used: 0 };
        }
        false
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, amount: u64, terms: &Terms, _: Micros) {
        if [0, self.end].contains(&terms.mark) {
            self.used += amount;
        }
    }

    fn refund(&mut self, amount: u64, terms: &Terms) {
        if [0, self.end].contains(&terms.mark) {
            self.used = self.used.saturating_sub(amount);
        }
    }

    fn falls_to(&self, _: u64, _: Micros) -> Micros {
        self.end
    }
}
