//! The open slots, each named by its mark and with the moment at which it frees itself.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Cycle, Terms, meter::Gauge};
use crate::time::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Concurrency {
    ends: BTreeMap<u64, Micros>,
    by_end: BTreeSet<(Micros, u64)>,
}

impl Concurrency {
    fn free(&mut self, mark: u64) -> bool {
        self.ends.remove(&mark).is_some_and(|end| self.by_end.remove(&(end, mark)))
    }
}

impl Gauge for Box<Concurrency> {
    fn advance(&mut self, _: Cycle, now: Micros) -> bool {
        let mut freed = false;
        while let Some(&(_, mark)) = self.by_end.first().filter(|(end, _)| *end <= now) {
            freed = self.free(mark);
        }
        freed
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.ends.len() as u64
    }

    /// Topping a slot up renews it, if it is still open.
    fn charge(&mut self, _: u64, terms: &Terms, now: Micros) {
        if self.free(terms.mark) || terms.action == Action::ChargeAdmitted {
            self.ends.insert(terms.mark, now + terms.period);
            self.by_end.insert((now + terms.period, terms.mark));
        }
    }

    fn refund(&mut self, _: u64, terms: &Terms) {
        self.free(terms.mark);
    }

    fn falls_to(&self, _: u64, _: Micros) -> Micros {
        self.by_end.last().map_or(0, |(end, _)| *end)
    }
}
