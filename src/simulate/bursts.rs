//! The most that any one budget lets through in a span of its period.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::SWEEP_EVERY;
use crate::{policy::BudgetKey, time::Micros};

/// A budget's admissions are kept one by one up to here, and then in slices of this part of a period.
const BURST_ENTRIES: usize = 128;

pub struct Admission {
    pub rule: usize,
    pub budget: BudgetKey,
    pub period: Micros,
    pub at: Micros,
    pub delay: Micros,
    pub cost: u64,
}

pub struct Bursts {
    /// By rule.
    pub worst: Vec<u64>,
    live: HashMap<BudgetKey, Burst>,
    until_sweep: usize,
}

impl Bursts {
    pub fn new(rules: usize) -> Self {
        Self { worst: vec![0; rules], live: HashMap::default(), until_sweep: SWEEP_EVERY }
    }

    /// In order of time.
    pub fn add(&mut self, &Admission { rule, budget, period, at, delay, cost }: &Admission) {
        let sum = self.live.entry(budget).or_default().add(at + delay, period, cost);
        self.worst[rule] = self.worst[rule].max(sum);
        self.until_sweep -= 1;
        if self.until_sweep == 0 {
            self.live.retain(|_, burst| burst.entries.back().is_some_and(|(end, _)| *end > at));
            self.until_sweep = SWEEP_EVERY.max(self.live.len());
        }
    }
}

/// What one budget has let through in the trailing period, by when it stops counting.
#[derive(Default)]
struct Burst {
    entries: VecDeque<(Micros, u64)>,
    sum: u64,
}

impl Burst {
    /// Slicing only ever ends an entry early, so the sum is never too high.
    fn add(&mut self, at: Micros, period: Micros, cost: u64) -> u64 {
        while let Some((_, old)) = self.entries.pop_front_if(|(end, _)| *end <= at) {
            self.sum = self.sum.saturating_sub(old);
        }
        let slice =
            if self.entries.len() < BURST_ENTRIES { 0 } else { period / BURST_ENTRIES as u64 };
        match self.entries.back_mut().filter(|(end, _)| at + period <= *end + slice) {
            Some((_, newest)) => *newest = newest.saturating_add(cost),
            None => self.entries.push_back((at + period, cost)),
        }
        self.sum = self.sum.saturating_add(cost);
        self.sum
    }
}
