//! Finds what a change of policy does to callers who are limited today.

mod removals;
pub mod restarts;

use crate::policy::{PolicySet, Problem};

/// A change that lets callers spend more than either policy seems to allow.
pub struct Change {
    /// The name by which `validate --accept` accepts it, such as `restart:api/login`.
    pub name: String,
    pub warning: Problem,
}

pub fn changes(old: &PolicySet, new: &PolicySet) -> Vec<Change> {
    removals::find(old, new).into_iter().chain(restarts::find(old, new)).collect()
}
