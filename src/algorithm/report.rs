//! Stands for a state that is too large to bring back from the store.

use super::{
    params::{Cycle, Params},
    state::State,
};
use crate::time::Micros;

/// How one check went, as the store tells it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub fits: bool,
    /// This and the two moments are as the call left them.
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
