//! The rate-limiting algorithms, as pure functions with no I/O. Parameters, state and time go in, and a
//! verdict and the next state come out.
//!
//! [`list`] names every algorithm and explains how to add one. Other modules use [`capabilities`] to ask what
//! an algorithm supports.

mod any_state;
mod capabilities;
pub mod credit_room;
mod decision;
mod demand;
pub mod kind;
mod list;
pub mod meter;
pub mod params;
mod proration;
mod rate;
mod report;
mod state;

macro_rules! declare_modules {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => { $(mod $module;)* };
}
with_every_meter!(declare_modules);

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

pub use self::{decision::decide_with, proration::Proration};

pub use any_state::AnyState;
pub use credit_room::CreditRoom;
pub use decision::{Check, Reading, Readings, Shortage, admits, decide, retry_time};
pub use demand::Demand;
pub use kind::Kind;
pub(crate) use list::with_every_meter;
pub use meter::{Meter, Wait};
pub use params::{Action, Boundaries, ChargePosition, Cycle, MAX_USED, Params};
pub use rate::{Algorithm, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate};
pub use report::Report;
