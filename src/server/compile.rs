//! How sources become a policy when one error must refuse them all: over xDS, and in drop-in mode.

use anyhow::Result;

use crate::policy::{PolicySet, Source};

/// A function that compiles a policy. Drop-in mode supplies its own.
pub type Compile = fn(Vec<Source>) -> Result<PolicySet>;

pub fn compile(sources: Vec<Source>) -> Result<PolicySet> {
    Ok(PolicySet::compile(&sources)?)
}
