//! How sources become a policy, whether they come from files or over xDS.

use anyhow::Result;

use crate::policy::{PolicySet, Source};

/// A function that compiles a policy. Drop-in mode supplies its own.
pub type Compile = fn(Vec<Source>) -> Result<PolicySet>;

pub fn compile(sources: Vec<Source>) -> Result<PolicySet> {
    Ok(PolicySet::compile(&sources)?)
}
