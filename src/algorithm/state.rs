//! What each meter supplies: a [`Definition`], and the steps of its [`State`].

use bytes::TryGetError;

use super::{
    params::{Cycle, Params},
    rate::Rate,
};
use crate::time::{Micros, YEAR};

/// Waits are cut to this, so that every moment stays exact as a Lua number.
pub const MAX_WAIT: Micros = 100 * YEAR;

/// What tells a meter's charges apart, and so what their marks name.
#[derive(Clone, Copy, PartialEq)]
pub enum Charges {
    /// Nothing: they run together.
    Merged,
    ByWindow,
    ByEntry,
    ByPermit,
}

pub trait Definition: State + Default {
    const CHARGES: Charges;
    /// Whether debt must be capped for the budget to recover and its key to expire.
    const CAPS_DEBT: bool;

    /// Reads the form that the Lua twin stores. A state that grows with its calls stays in Redis,
    /// and reads as untouched.
    fn read(stored: &mut &[u8]) -> Result<Self, TryGetError>;

    /// What `read` reads.
    fn write(&self, stored: &mut Vec<u8>);

    /// As in "bursts of 120, then 2 a second".
    fn in_words(rate: &Rate) -> String;
}

/// All but `advance` expect a state already advanced to `now`.
pub trait State {
    /// Lets time pass. True if the result must be kept even when nothing is charged.
    fn advance(&mut self, cycle: Cycle, now: Micros) -> bool;

    fn used(&self, period: Micros, now: Micros) -> u64;

    fn charge(&mut self, amount: u64, params: &Params, now: Micros);

    /// Takes back the marked charge, or else the newest ones, as far as there are any.
    fn refund(&mut self, amount: u64, params: &Params);

    /// When no more than `level` will be in use. Asked only while more is.
    fn falls_to(&self, level: u64, period: Micros) -> Micros;

    /// The end of the current window, for a meter that has windows.
    fn window_end(&self) -> Option<Micros> {
        None
    }

    /// Called before a check is judged. True if it changes the state.
    fn prepare(&mut self, _: &Params) -> bool {
        false
    }

    /// The capacity, with any whole unit that the fractions of the state and the parameters add up to.
    fn capacity(&self, params: &Params) -> u64 {
        params.capacity
    }

    /// When a check fits that needs no more than `level` in use. Asked only while it does not.
    fn fits_at(&self, level: u64, params: &Params) -> Micros {
        self.falls_to(level, params.period)
    }

    /// How long a call that joins the queue now is held.
    fn delay(&self, _: &Params) -> Micros {
        0
    }
}
