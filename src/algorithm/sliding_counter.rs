//! Two windows' counts, the earlier weighted by how much of it the trailing period still covers.

use super::{Cycle, Terms, meter::Gauge};
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SlidingCounter {
    /// The end of the current window.
    pub end: Micros,
    pub previous: u64,
    pub current: u64,
}

impl Gauge for SlidingCounter {
    fn advance(&mut self, Cycle { period, .. }: Cycle, now: Micros) -> bool {
        if now >= self.end {
            let end = now - now % period + period;
            let previous = if end == self.end + period { self.current } else { 0 };
            *self = Self { end, previous, current: 0 };
        }
        false
    }

    fn used(&self, period: Micros, now: Micros) -> u64 {
        let covered = (self.end - now).min(period);
        let weighted = (u128::from(self.previous) * u128::from(covered)).div_ceil(period.into());
        weighted as u64 + self.current
    }

    fn charge(&mut self, amount: u64, terms: &Terms, _: Micros) {
        if [0, self.end].contains(&terms.mark) {
            self.current += amount;
        } else if terms.mark == self.end - terms.period {
            self.previous = (self.previous + amount).min(terms.ceiling - self.current);
        }
    }

    fn refund(&mut self, mut amount: u64, terms: &Terms) {
        if [0, self.end].contains(&terms.mark) {
            let from_current = amount.min(self.current);
            (self.current, amount) = (self.current - from_current, amount - from_current);
        }
        if [0, self.end - terms.period].contains(&terms.mark) {
            self.previous = self.previous.saturating_sub(amount);
        }
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        let (end, fading, room) = match level.checked_sub(self.current) {
            Some(room) => (self.end, self.previous, room),
            None => (self.end + period, self.current, level),
        };
        end - (u128::from(room) * u128::from(period) / u128::from(fading)) as Micros
    }
}
