//! The meter for the token bucket, GCRA and the leaky bucket. The amount spent drains at a constant rate.

use bytes::{Buf, BufMut, TryGetError};

use super::{
    params::{Cycle, Params},
    rate::{Algorithm, Rate},
    state::{Charges, Definition, MAX_WAIT, State},
};
use crate::time::{Micros, format_span};

/// The amount in use is exactly `spent - credit / period`, so no fraction of a token is lost to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bucket {
    spent: u64,
    credit: u64,
    at: Micros,
    /// The drain rate. It is stored so that a policy change does not apply to time that has already passed.
    rate: u64,
}

impl Bucket {
    /// Returns the time at which usage falls to `level + slack / period`.
    fn drains_to(&self, level: u64, slack: u64, period: Micros) -> Micros {
        self.at + time_to_drain(self.spent - level, self.credit + slack, self.rate, period)
    }
}

fn time_to_drain(units: u64, credit: u64, rate: u64, period: Micros) -> Micros {
    let parts = (u128::from(units) * u128::from(period)).saturating_sub(credit.into());
    parts.div_ceil(rate.into()).min(MAX_WAIT.into()) as Micros
}

impl Definition for Bucket {
    const CHARGES: Charges = Charges::Merged;
    const CAPS_DEBT: bool = true;

    fn read(stored: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self {
            spent: stored.try_get_uint_le(7)?,
            credit: stored.try_get_uint_le(6)?,
            at: stored.try_get_uint_le(7)?,
            rate: stored.try_get_uint_le(5)?,
        })
    }

    fn write(&self, stored: &mut Vec<u8>) {
        stored.put_uint_le(self.spent, 7);
        stored.put_uint_le(self.credit, 6);
        stored.put_uint_le(self.at, 7);
        stored.put_uint_le(self.rate, 5);
    }

    fn in_words(rate: &Rate) -> String {
        let pace = rate.pace_in_words();
        match rate.algorithm {
            Algorithm::LeakyBucket { max_delay } => {
                format!("{pace}, queued for up to {}", format_span(max_delay))
            }
            _ if rate.quota() == 1 => format!("{pace}, evenly spaced"),
            _ => format!("bursts of {}, then {pace}", rate.quota()),
        }
    }
}

impl State for Bucket {
    fn advance(&mut self, Cycle { period, .. }: Cycle, now: Micros) -> bool {
        if now > self.at {
            let parts = u128::from(now - self.at) * u128::from(self.rate) + u128::from(self.credit);
            let drained = parts / u128::from(period);
            let credit = (parts % u128::from(period)) as u64;
            // A bucket that became full during the last microsecond keeps the credit for the rest of that
            // microsecond. Otherwise evenly spaced calls could be denied when their interval, such as a third
            // of a second, is not a whole number of microseconds.
            let still_filling = drained < self.spent.into();
            let just_filled = drained == self.spent.into() && credit < self.rate;
            self.credit = if still_filling || just_filled { credit } else { 0 };
            self.spent = if still_filling { self.spent - drained as u64 } else { 0 };
            self.at = now;
        }
        false
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.spent
    }

    fn charge(&mut self, amount: u64, params: &Params, _: Micros) {
        self.spent += amount;
        self.rate = params.rate;
    }

    fn refund(&mut self, amount: u64, _: &Params) {
        self.spent = self.spent.saturating_sub(amount);
        if self.spent == 0 {
            self.credit = 0;
        }
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        self.drains_to(level, 0, period)
    }

    /// Switches to a higher rate immediately. A lower rate takes effect only with a charge, so that a denied
    /// call cannot slow the refill of a shared budget.
    fn prepare(&mut self, params: &Params) -> bool {
        let quicker = self.spent > 0 && params.rate > self.rate;
        if quicker {
            self.rate = params.rate;
        }
        quicker
    }

    fn capacity(&self, params: &Params) -> u64 {
        params.capacity + u64::from(self.credit + params.slack >= params.period)
    }

    fn fits_at(&self, level: u64, params: &Params) -> Micros {
        self.drains_to(level, params.slack, params.period)
    }

    fn delay(&self, params: &Params) -> Micros {
        time_to_drain(self.spent + params.need, self.credit, params.rate, params.period)
    }
}
