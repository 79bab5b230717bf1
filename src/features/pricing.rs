//! Pricing: a `cost` that is a price list.
//!
//! A call to a language model uses several kinds of token, each at its own price. The caller reports named
//! amounts, and each limit turns them into a cost with its own list. An amount that no limit prices would
//! be free without anyone knowing, so it is counted and logged.

pub mod limiter;
pub mod policy;

#[cfg(test)]
pub mod tests;

pub use self::{
    limiter::{
        count_unpriced_cost, count_unpriced_of_check, warn_of_unpriced, why_cost_is_unpriced,
    },
    policy::{Amounts, Prices, in_words, read, total_price},
};
