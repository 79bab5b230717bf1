//! The meter behind the token bucket, GCRA and the leaky bucket: what is spent drains at a rate.

use super::{
    Cycle, Terms,
    meter::{Gauge, MAX_WAIT},
};
use crate::time::Micros;

/// Exactly `spent - credit / period` is in use, so no fraction of a token is ever rounded away.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bucket {
    pub spent: u64,
    pub credit: u64,
    pub at: Micros,
    /// Time that has passed drains at the rate then in force, whatever the policy says now.
    pub rate: u64,
}

impl Bucket {
    /// Takes up a higher rate at once. A lower one waits for a charge, so that a denied call
    /// cannot slow a shared budget down.
    pub(super) fn quicken(&mut self, rate: u64) -> bool {
        let quicker = self.spent > 0 && rate > self.rate;
        if quicker {
            self.rate = rate;
        }
        quicker
    }

    /// When no more than `level + slack / period` will be in use.
    pub(super) fn drains_to(&self, level: u64, slack: u64, period: Micros) -> Micros {
        self.at + time_to_drain(self.spent - level, self.credit + slack, self.rate, period)
    }

    pub(super) fn delay(&self, terms: &Terms) -> Micros {
        time_to_drain(self.spent + terms.need, self.credit, terms.rate, terms.period)
    }
}

fn time_to_drain(units: u64, credit: u64, rate: u64, period: Micros) -> Micros {
    let parts = (u128::from(units) * u128::from(period)).saturating_sub(credit.into());
    parts.div_ceil(rate.into()).min(MAX_WAIT.into()) as Micros
}

impl Gauge for Bucket {
    fn advance(&mut self, Cycle { period, .. }: Cycle, now: Micros) -> bool {
        if now > self.at {
            let parts = u128::from(now - self.at) * u128::from(self.rate) + u128::from(self.credit);
            let (drained, credit) =
                (parts / u128::from(period), (parts % u128::from(period)) as u64);
            // A bucket that filled within the last microsecond keeps the rest of that microsecond:
            // the clock cannot tick at a third of a second, and even traffic must not pay for that.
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

    fn charge(&mut self, amount: u64, terms: &Terms, _: Micros) {
        self.spent += amount;
        self.rate = terms.rate;
    }

    fn refund(&mut self, amount: u64, _: &Terms) {
        self.spent = self.spent.saturating_sub(amount);
        if self.spent == 0 {
            self.credit = 0;
        }
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        self.drains_to(level, 0, period)
    }
}
