//! Pauses: `pausable`.
//!
//! When a provider answers 429 with `Retry-After`, only one caller hears it, and the rest of the mesh goes on
//! calling. With `pausable`, that caller's settle can pause the budget. The store then denies every call on
//! it, from any replica, until the pause has passed.

mod limiter;
mod memory;
mod policy;
mod redis;
mod store;

#[cfg(test)]
mod tests;

pub use self::{
    limiter::{DEFAULT_HOLD, asked_for, pausing, plan},
    memory::Pauses,
    policy::{KEYS, LONGEST, in_words, read},
    redis::{read_reply, write_arguments},
    store::{PauseCheck, conclude, is_barred, key_of},
};
