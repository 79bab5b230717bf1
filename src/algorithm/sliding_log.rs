//! The sliding log meter. It keeps every charge made in the trailing period, with its time.

use std::collections::VecDeque;

use bytes::TryGetError;

use super::{
    params::{ChargePosition, Cycle, Params},
    rate::Rate,
    state::{Charges, Definition, State},
};
use crate::time::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlidingLog {
    /// Oldest first. Charges made in the same microsecond share an entry.
    entries: VecDeque<Entry>,
    used: u64,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    at: Micros,
    amount: u64,
}

impl SlidingLog {
    /// Returns the index of the entry at the parameters' charge position, if it is still in the log.
    fn target_entry(&self, params: &Params) -> Option<usize> {
        let Some(ChargePosition::Entry(expires)) = params.charge_position else { return None };
        let charged_at = expires.checked_sub(params.period)?;
        self.entries.binary_search_by_key(&charged_at, |entry| entry.at).ok()
    }
}

impl Definition for SlidingLog {
    const CHARGES: Charges = Charges::ByEntry;
    const CAPS_DEBT: bool = true;

    fn read(_: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self::default())
    }

    fn write(&self, _: &mut Vec<u8>) {}

    fn in_words(rate: &Rate) -> String {
        format!("at most {} in any {}", rate.limit, rate.period_in_words())
    }
}

impl State for SlidingLog {
    fn advance(&mut self, Cycle { period, .. }: Cycle, now: Micros) -> bool {
        let before = self.used;
        while let Some(expired) = self.entries.pop_front_if(|entry| entry.at + period <= now) {
            self.used -= expired.amount;
        }
        self.used != before
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, amount: u64, params: &Params, now: Micros) {
        let newest =
            self.entries.back().filter(|entry| entry.at >= now).map(|_| self.entries.len() - 1);
        match self.target_entry(params).or(newest) {
            Some(index) => self.entries[index].amount += amount,
            None => self.entries.push_back(Entry { at: now, amount }),
        }
        self.used += amount;
    }

    fn refund(&mut self, mut amount: u64, params: &Params) {
        if params.charge_position.is_some() {
            let Some(index) = self.target_entry(params) else { return };
            let entry = &mut self.entries[index];
            amount = amount.min(entry.amount);
            entry.amount -= amount;
            self.used -= amount;
            if entry.amount == 0 {
                self.entries.remove(index);
            }
            return;
        }
        self.used = self.used.saturating_sub(amount);
        while let Some(newest) = self.entries.pop_back_if(|entry| entry.amount <= amount) {
            amount -= newest.amount;
        }
        if let Some(newest) = self.entries.back_mut() {
            newest.amount -= amount;
        }
    }

    fn falls_to(&self, level: u64, period: Micros) -> Micros {
        let mut left = self.used;
        let last_to_go = match level {
            0 => self.entries.back(),
            _ => self.entries.iter().find(|entry| {
                left -= entry.amount;
                left <= level
            }),
        };
        last_to_go.map_or(0, |entry| entry.at + period)
    }
}
