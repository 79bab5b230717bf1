//! Every charge of the trailing period, with its moment.

use std::collections::VecDeque;

use super::{Cycle, Terms, meter::Gauge};
use crate::time::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlidingLog {
    /// Oldest first. Charges made in the same microsecond share an entry.
    entries: VecDeque<(Micros, u64)>,
    used: u64,
}

impl SlidingLog {
    /// An entry's mark is the moment at which it stops counting.
    fn marked(&self, terms: &Terms) -> Option<usize> {
        let moment = terms.mark.checked_sub(terms.period)?;
        self.entries.binary_search_by_key(&moment, |(at, _)| *at).ok()
    }
}

impl Gauge for SlidingLog {
    fn advance(&mut self, Cycle { period, .. }: Cycle, now: Micros) -> bool {
        let before = self.used;
        while let Some((_, amount)) = self.entries.pop_front_if(|(at, _)| *at + period <= now) {
            self.used -= amount;
        }
        self.used != before
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, amount: u64, terms: &Terms, now: Micros) {
        let newest =
            self.entries.back().filter(|(at, _)| *at >= now).map(|_| self.entries.len() - 1);
        match self.marked(terms).or(newest) {
            Some(index) => self.entries[index].1 += amount,
            None => self.entries.push_back((now, amount)),
        }
        self.used += amount;
    }

    fn refund(&mut self, mut amount: u64, terms: &Terms) {
        if terms.mark != 0 {
            let Some(index) = self.marked(terms) else { return };
            let (_, held) = &mut self.entries[index];
            amount = amount.min(*held);
            (*held, self.used) = (*held - amount, self.used - amount);
            if *held == 0 {
                self.entries.remove(index);
            }
            return;
        }
        self.used = self.used.saturating_sub(amount);
        while let Some((_, newest)) = self.entries.pop_back_if(|(_, newest)| *newest <= amount) {
            amount -= newest;
        }
        if let Some((_, newest)) = self.entries.back_mut() {
            *newest -= amount;
        }
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        let mut left = self.used;
        let last_to_go = match level {
            0 => self.entries.back(),
            _ => self.entries.iter().find(|(_, amount)| {
                left -= amount;
                left <= level
            }),
        };
        last_to_go.map_or(0, |(at, _)| at + period)
    }
}
