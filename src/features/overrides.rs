//! Overrides and grants.
//!
//! An operator must be able to raise one customer's limit now, without a change of policy. An override
//! replaces a limit's number for one descriptor or owner, and a grant adds to one budget until its window
//! ends. Both are kept in the budget's store. Each replica keeps a copy, so a decision never waits to
//! read one.

pub mod limiter;
pub mod memory;
mod policy;
pub mod postgres;
mod redis;
mod store;

#[cfg(test)]
mod tests;

#[cfg(test)]
pub use self::store::Edit;
pub use self::{
    limiter::{Address, Details, Grant, Table},
    policy::{DescriptorDigests, limit_tag},
    store::{Allowance, Edited, MAX_OVERRIDES, OverrideStore, StoredOverride},
};
