//! The fixed window meter: a counter that restarts at each multiple of the period, or at each calendar
//! boundary.

use bytes::{Buf, BufMut, TryGetError};

use super::{
    params::{Cycle, Params},
    rate::Rate,
    state::{Charges, Definition, State},
};
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FixedWindow {
    end: Micros,
    used: u64,
}

impl Definition for FixedWindow {
    const CHARGES: Charges = Charges::ByWindow;
    const CAPS_DEBT: bool = false;

    fn read(stored: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self { end: stored.try_get_uint_le(7)?, used: stored.try_get_uint_le(7)? })
    }

    fn write(&self, stored: &mut Vec<u8>) {
        stored.put_uint_le(self.end, 7);
        stored.put_uint_le(self.used, 7);
    }

    fn in_words(rate: &Rate) -> String {
        format!("{}, in fixed windows", rate.pace_in_words())
    }
}

impl State for FixedWindow {
    fn advance(&mut self, cycle: Cycle, now: Micros) -> bool {
        if now >= self.end {
            *self = Self { end: cycle.window_end(now), used: 0 };
        }
        false
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, amount: u64, params: &Params, _: Micros) {
        if params.applies_to_window(self.end) {
            self.used += amount;
        }
    }

    fn refund(&mut self, amount: u64, params: &Params) {
        if params.applies_to_window(self.end) {
            self.used = self.used.saturating_sub(amount);
        }
    }

    fn window_end(&self) -> Option<Micros> {
        Some(self.end)
    }

    fn falls_to(&self, _: u64, _: Micros) -> Micros {
        self.end
    }
}
