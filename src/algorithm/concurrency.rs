//! The concurrency meter. It tracks the open permits and the time at which each expires.

use std::collections::{BTreeMap, BTreeSet};

use bytes::TryGetError;

use super::{
    params::{Action, ChargePosition, Cycle, Params},
    rate::Rate,
    state::{Charges, Definition, State},
};
use crate::time::{Micros, format_span};

/// The permits are boxed because every budget in memory takes as much space as the largest state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Concurrency(Box<Permits>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Permits {
    end_by_id: BTreeMap<u64, Micros>,
    ends_and_ids: BTreeSet<(Micros, u64)>,
    /// The number of permits that expired in the latest `advance`.
    expired: u64,
}

impl Concurrency {
    pub(super) fn expired(&self) -> u64 {
        self.0.expired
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
        self.0.expired = 0;
        while let Some(&(_, id)) = self.0.ends_and_ids.first().filter(|(end, _)| *end <= now) {
            self.0.expired += u64::from(self.0.free(id));
        }
        self.0.expired > 0
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.0.end_by_id.len() as u64
    }

    /// Opens a permit. An extra charge renews the permit instead, provided that it is still open.
    fn charge(&mut self, _: u64, params: &Params, now: Micros) {
        let id = ChargePosition::number(params.charge_position);
        if self.0.free(id) || params.action == Action::ChargeAdmitted {
            self.0.end_by_id.insert(id, now + params.period);
            self.0.ends_and_ids.insert((now + params.period, id));
        }
    }

    fn refund(&mut self, _: u64, params: &Params) {
        self.0.free(ChargePosition::number(params.charge_position));
    }

    fn falls_to(&self, _: u64, _: Micros) -> Micros {
        self.0.ends_and_ids.last().map_or(0, |(end, _)| *end)
    }
}
