//! Adaptive limits: `adaptive`.
//!
//! Nobody knows the right concurrency limit for a service, and it changes as the service does. With
//! `adaptive`, each settle tells the store how its call went, and the store moves the limit to where calls
//! take the target latency and are not turned away. The policy's `limit` is the ceiling.

mod algorithm;
pub mod limiter;
pub mod memory;
mod policy;
mod redis;
mod store;

#[cfg(test)]
pub mod tests;

pub use self::{
    algorithm::{Adaptive, PERMIT_RETENTION, Sample},
    limiter::{AdaptiveLimit, KnownLimits},
    memory::AdaptiveStates,
    policy::{KEYS, SharedLatencies, in_words, on_store_failure, read, read_statuses},
    redis::{read_reply, write_arguments},
    store::{AdaptiveCheck, apply_limits, keys_of, show_limits, with_sample},
};
