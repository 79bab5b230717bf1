//! Calendars: `calendar`, `timezone` and `anchor`.
//!
//! A monthly quota must start again on the first of the month, or on the customer's billing date, and not
//! every 30 days from 1970. The replica works out the window boundaries near the present, and sends them
//! with the call. So no store needs to know about time zones.

mod algorithm;
mod dates;
mod limiter;
mod policy;

#[cfg(test)]
mod tests;

pub use self::{
    algorithm::Calendar,
    dates::read as read_date,
    limiter::{anchored, warn_of_anchor},
    policy::{KEYS, anchor_entry, in_words, read},
};
