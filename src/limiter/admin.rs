//! What operators ask of the limiter: to explain a call, and to read, reset or adjust a budget.

pub mod adjustments;
mod budget;
pub mod explain;
