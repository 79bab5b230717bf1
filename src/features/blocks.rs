//! Blocks: `block` and `forgive`.
//!
//! A rate limit alone lets a password guesser go on at that rate for ever. With `block`, a caller who is
//! denied is shut out for a time, and for longer after each further offence. The block begins in the same
//! atomic step as the denial, so all replicas agree on it.

mod algorithm;
mod limiter;
pub mod memory;
pub mod policy;
mod redis;
mod store;

#[cfg(test)]
mod tests;

pub use self::{
    algorithm::{Block, Schedule},
    limiter::plan,
    memory::Blocks,
    policy::{KEYS, in_words, read},
    redis::{read_reply, write_arguments},
    store::{BlockCheck, conclude, key_of, shown_by},
};
