//! The open permits, each with the moment at which it frees itself.

use std::collections::{BTreeMap, BTreeSet};

use bytes::TryGetError;

use super::{
    rate::Rate,
    state::{Charges, Definition, State},
    terms::{Action, Cycle, Mark, Terms},
};
use crate::time::{Micros, format_span};

/// Boxed, since every budget in memory is as large as the largest state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Concurrency(Box<Permits>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Permits {
    end_by_id: BTreeMap<u64, Micros>,
    ends_and_ids: BTreeSet<(Micros, u64)>,
    /// How many ran out when time last passed.
    lapsed: u64,
}

impl Concurrency {
    pub(super) fn lapsed(&self) -> u64 {
        self.0.lapsed
    }
}

impl Permits {
    fn free(&mut self, id: u64) -> bool {
        self.end_by_id.remove(&id).is_some_and(|end| self.ends_and_ids.remove(&(end, id)))
    }
}

impl Definition for Concurrency {
    const CHARGES: Charges = Charges::ByPermit;
    const CAPS_DEBT: bool = false;

    fn read(_: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self::default())
    }

    fn write(&self, _: &mut Vec<u8>) {}

    fn in_words(rate: &Rate) -> String {
        format!("{} at once, each for up to {}", rate.limit, format_span(rate.period))
    }
}

impl State for Concurrency {
    fn advance(&mut self, _: Cycle, now: Micros) -> bool {
        self.0.lapsed = 0;
        while let Some(&(_, id)) = self.0.ends_and_ids.first().filter(|(end, _)| *end <= now) {
            self.0.lapsed += u64::from(self.0.free(id));
        }
        self.0.lapsed > 0
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.0.end_by_id.len() as u64
    }

    /// Topping a permit up renews it, if it is still open.
    fn charge(&mut self, _: u64, terms: &Terms, now: Micros) {
        let id = Mark::number(terms.mark);
        if self.0.free(id) || terms.action == Action::ChargeAdmitted {
            self.0.end_by_id.insert(id, now + terms.period);
            self.0.ends_and_ids.insert((now + terms.period, id));
        }
    }

    fn refund(&mut self, _: u64, terms: &Terms) {
        self.0.free(Mark::number(terms.mark));
    }

    fn falls_to(&self, _: u64, _: Micros) -> Micros {
        self.0.ends_and_ids.last().map_or(0, |(end, _)| *end)
    }
}
