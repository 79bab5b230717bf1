//! The two traits that each meter implements: [`Definition`] and [`State`].

use bytes::TryGetError;

use super::{
    params::{Cycle, Params},
    rate::Rate,
};
use crate::time::{Micros, YEAR};

/// Waits are capped at this, so that every timestamp stays exact as a Lua number.
pub const MAX_WAIT: Micros = 100 * YEAR;

/// How a meter tells its charges apart, which determines the kind of charge position that it uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Charges {
    /// All charges are merged into one sum.
    Merged,
    ByWindow,
    ByEntry,
    ByPermit,
}

pub trait Definition: State + Default {
    const CHARGES: Charges;
    /// Whether debt must be capped for the budget to recover and its key to expire.
    const CAPS_DEBT: bool;

    /// Decodes the form that the Lua version stores. A state that grows with the number of calls is never
    /// fetched from Redis, so it decodes as empty.
    fn read(stored: &mut &[u8]) -> Result<Self, TryGetError>;

    /// Encodes the state in the form that `read` decodes.
    fn write(&self, stored: &mut Vec<u8>);

    /// Describes the rate, for example "bursts of 120, then 2 a second".
    fn in_words(rate: &Rate) -> String;
}

/// A meter's arithmetic. Every method except `advance` expects a state that is already advanced to `now`.
pub trait State {
    /// Advances the state to `now`. Returns true if the result must be saved even when nothing is charged.
    fn advance(&mut self, cycle: Cycle, now: Micros) -> bool;

    fn used(&self, period: Micros, now: Micros) -> u64;

    fn charge(&mut self, amount: u64, params: &Params, now: Micros);

    /// Refunds up to `amount` from the charge at `charge_position` or, if none is given, from the newest
    /// charges.
    fn refund(&mut self, amount: u64, params: &Params);

    /// Returns the time at which usage falls to `level`. Only called while usage is above it.
    fn falls_to(&self, level: u64, period: Micros) -> Micros;

    /// The end of the current window, for a meter that has windows.
    fn window_end(&self) -> Option<Micros> {
        None
    }

    /// Called before a check is evaluated. Returns true if it changed the state.
    fn prepare(&mut self, _: &Params) -> bool {
        false
    }

    /// Returns the capacity, plus one if the fractions of a unit in the state and in the parameters add up to
    /// a whole unit.
    fn capacity(&self, params: &Params) -> u64 {
        params.capacity
    }

    /// Returns the time at which a check fits, if it needs usage to be at most `level`. Only called while the
    /// check does not fit.
    fn fits_at(&self, level: u64, params: &Params) -> Micros {
        self.falls_to(level, params.period)
    }

    /// Returns how long a call that joins the queue now must wait.
    fn delay(&self, _: &Params) -> Micros {
        0
    }
}
