//! Measures each rule's worst burst: the most cost that one budget admits in any span of one period.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::EXPIRY_EVERY;
use crate::{policy::BudgetKey, time::Micros};

/// A budget's admissions are kept separately up to this many. Beyond that, admissions that are within `period
/// / BURST_ENTRIES` of each other share an entry.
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
    /// The largest burst so far, by rule id.
    pub worst: Vec<u64>,
    live: HashMap<BudgetKey, Burst>,
    until_expiry: usize,
}

impl Bursts {
    pub fn new(rules: usize) -> Self {
        Self { worst: vec![0; rules], live: HashMap::default(), until_expiry: EXPIRY_EVERY }
    }

    /// Admissions must be added in order of time.
    pub fn add(&mut self, &Admission { rule, budget, period, at, delay, cost }: &Admission) {
        let sum = self.live.entry(budget).or_default().add(at + delay, period, cost);
        self.worst[rule] = self.worst[rule].max(sum);
        self.until_expiry -= 1;
        if self.until_expiry == 0 {
            self.live.retain(|_, burst| burst.entries.back().is_some_and(|entry| entry.end > at));
            self.until_expiry = EXPIRY_EVERY.max(self.live.len());
        }
    }
}

/// What one budget has let through in the trailing period, oldest first.
#[derive(Default)]
struct Burst {
    entries: VecDeque<Entry>,
    sum: u64,
}

struct Entry {
    /// When it leaves the trailing period.
    end: Micros,
    cost: u64,
}

impl Burst {
    /// Adds a cost, and returns the trailing period's sum. Sharing an entry can only make a cost expire
    /// early, so the sum is never too high.
    fn add(&mut self, at: Micros, period: Micros, cost: u64) -> u64 {
        while let Some(old) = self.entries.pop_front_if(|entry| entry.end <= at) {
            self.sum = self.sum.saturating_sub(old.cost);
        }
        let slice =
            if self.entries.len() < BURST_ENTRIES { 0 } else { period / BURST_ENTRIES as u64 };
        match self.entries.back_mut().filter(|entry| at + period <= entry.end + slice) {
            Some(newest) => newest.cost = newest.cost.saturating_add(cost),
            None => self.entries.push_back(Entry { end: at + period, cost }),
        }
        self.sum = self.sum.saturating_add(cost);
        self.sum
    }
}
