//! The arithmetic of a decision: terms, state and time in; verdict and next state out. No I/O.
//!
//! Each meter has a twin of the same name in `store/redis/lua`.

mod bucket;
mod concurrency;
mod decision;
mod fixed_window;
mod meter;
mod rate;
mod sliding_counter;
mod sliding_log;
mod terms;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

pub use bucket::Bucket;
pub use decision::{Check, Reading, Readings, Wait, admits, decide, retry_time};
pub use fixed_window::FixedWindow;
pub use meter::{Kind, Meter, Report, State};
pub use rate::{Algorithm, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate};
pub use sliding_counter::SlidingCounter;
pub use terms::{Action, Cycle, Demand, Terms};
