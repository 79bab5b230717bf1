//! Reservations and request ids: `hold`, and the calls that settle and renew.
//!
//! A call's true cost is often known only when it ends, and a permit must be freed then. So a check charges
//! an estimate, and a settle corrects it. People bill from the result, so each call must be charged exactly
//! once, even when callers retry, replies are lost and replicas stop.

pub mod limiter;
mod policy;
mod postgres;
mod redis;
pub mod store;

#[cfg(test)]
mod tests;

pub use self::{
    limiter::{Actual, Attempt, Retries, SettleError, SettleState, Settlement, domain_tag_of},
    policy::{KEYS, domain_tag, in_words, read_hold, rule_tag},
    store::LegacyReservations,
};
