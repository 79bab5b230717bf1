//! The arithmetic of a decision: parameters, state and time in; verdict and next state out. No I/O.
//!
//! [`list`] names every algorithm, and says how to add one. Imports point left only:
//!
//! `list <- kind <- proration, rate, params <- state <- each meter <- any_state <- meter, demand <- decision, fair <- block, pool`

mod adaptive;
mod any_state;
mod block;
mod decision;
mod demand;
pub mod fair;
mod kind;
mod list;
mod meter;
mod params;
mod pool;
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

pub use adaptive::{Adaptive, AdaptiveState, LINGER, Sample};
pub use any_state::AnyState;
pub use block::{Block, BlockCheck, Schedule, decide_guarded};
pub use decision::{Check, Reading, Readings, admits, decide, retry_time};
pub use demand::Demand;
pub use kind::Kind;
pub(crate) use list::with_every_meter;
pub use meter::{Meter, Wait};
pub use params::{Action, Boundaries, ChargePosition, Cycle, MAX_USED, Params};
pub use pool::PoolCheck;
pub use proration::Proration;
pub use rate::{Algorithm, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate};
pub use report::Report;
