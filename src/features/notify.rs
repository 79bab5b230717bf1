//! Budget alerts: `notify`.
//!
//! A customer should hear that its budget is running out without anybody polling. So the transaction that
//! passes a share of the limit, or that first denies a call, also records an event. Replicas then send the
//! events to the operator's webhook until it accepts them, and no decision waits for that.

mod algorithm;
mod limiter;
mod policy;
pub mod postgres;
pub mod server;
mod store;

#[cfg(test)]
mod tests;

pub use self::{
    algorithm::{Share, Shares},
    limiter::{alerts_on_denial, shares_of},
    policy::{KEYS, in_words, read},
    store::EventQueue,
};
