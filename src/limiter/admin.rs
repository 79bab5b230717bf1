//! Admin operations on the limiter: explaining a call, and reading, resetting or adjusting a budget.

pub mod adjustments;
mod budget;
pub mod explain;
