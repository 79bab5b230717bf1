//! Pricing: a `cost` that is a price list, and tables of such lists.
//!
//! A call to a language model uses several kinds of token, each at its own price. The caller reports named
//! amounts, and each limit turns them into a cost with its own list. An amount that no limit prices would
//! be free without anyone knowing, so it is counted and logged.
//!
//! Planning a call replaces a limit's table with the one list that applies, so nothing later knows of tables.

pub mod limiter;
mod list;
pub mod policy;
mod stored;
mod table;
mod weight;

#[cfg(test)]
pub mod tests;

pub use self::{
    limiter::{
        choose_prices, count_unpriced_cost, count_unpriced_of_check, deny_for_no_price,
        warn_of_unpriced, why_cost_is_unpriced,
    },
    list::{Amounts, Prices},
    policy::{
        KEYS, MAX_THRESHOLDS, TABLE, TableUse, Tables, changes::changed_prices, in_words, read,
        read_table_use,
    },
    weight::{PLACES, Weight},
};
