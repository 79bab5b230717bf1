//! The sliding counter meter. Usage is the current window's count plus the previous window's, weighted by how
//! much of that window the trailing period still covers.

use bytes::{Buf, BufMut, TryGetError};

use super::{
    params::{Cycle, Params},
    rate::Rate,
    state::{Charges, Definition, State},
};
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SlidingCounter {
    /// The end of the current window.
    end: Micros,
    previous: u64,
    current: u64,
}

impl Definition for SlidingCounter {
    const CHARGES: Charges = Charges::ByWindow;
    const CAPS_DEBT: bool = false;

    fn read(stored: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self {
            end: stored.try_get_uint_le(7)?,
            previous: stored.try_get_uint_le(7)?,
            current: stored.try_get_uint_le(7)?,
        })
    }

    fn write(&self, stored: &mut Vec<u8>) {
        stored.put_uint_le(self.end, 7);
        stored.put_uint_le(self.previous, 7);
        stored.put_uint_le(self.current, 7);
    }

    fn in_words(rate: &Rate) -> String {
        format!("about {} in any {}", rate.limit, rate.period_in_words())
    }
}

impl State for SlidingCounter {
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

    fn charge(&mut self, amount: u64, params: &Params, _: Micros) {
        if params.applies_to_window(self.end) {
            self.current += amount;
        } else if params.applies_to_window(self.end - params.period) {
            self.previous = (self.previous + amount).min(params.ceiling - self.current);
        }
    }

    fn refund(&mut self, mut amount: u64, params: &Params) {
        if params.applies_to_window(self.end) {
            let from_current = amount.min(self.current);
            self.current -= from_current;
            amount -= from_current;
        }
        if params.applies_to_window(self.end - params.period) {
            self.previous = self.previous.saturating_sub(amount);
        }
    }

    fn window_end(&self) -> Option<Micros> {
        Some(self.end)
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        let (end, fading, room) = match level.checked_sub(self.current) {
            Some(room) => (self.end, self.previous, room),
            None => (self.end + period, self.current, level),
        };
        end - (u128::from(room) * u128::from(period) / u128::from(fading)) as Micros
    }
}
