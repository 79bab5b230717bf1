//! Shadows: `shadow_mode` and `--shadow`.
//!
//! A new limit is safest tried on real traffic before it denies anyone. A shadow limit is decided, charged
//! and counted like any other, on a budget of its own, but never denies a call. It must also never take the
//! place of a live limit, or trying it out would switch that limit off.

mod limiter;
pub mod policy;

#[cfg(test)]
mod tests;

pub use self::{
    limiter::apply_flag,
    policy::{lint, live_root},
};
