//! A summary that the store returns in place of a state that is too large to fetch.

use super::{
    params::{Cycle, Params},
    state::State,
};
use crate::time::Micros;

/// The result of one check, as reported by the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub fits: bool,
    /// The usage after the call. `fits_at` and `full_at` also take the call's charges into account.
    pub used: u64,
    pub fits_at: Micros,
    pub full_at: Micros,
}

impl State for Report {
    fn advance(&mut self, _: Cycle, _: Micros) -> bool {
        false
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, _: u64, _: &Params, _: Micros) {}

    fn refund(&mut self, _: u64, _: &Params) {}

    fn falls_to(&self, level: u64, _: Micros) -> Micros {
        if level == 0 { self.full_at } else { self.fits_at }
    }
}
