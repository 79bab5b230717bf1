//! `penstock validate`

use std::path::Path;

use anyhow::Result;

use crate::server::PolicyFiles;

pub fn run(path: &Path) -> Result<()> {
    let policy = PolicyFiles::at(path.to_owned()).load()?;
    for warning in &policy.warnings {
        eprintln!("warning: {warning}");
    }
    let counts = [
        (policy.domains().len(), "domain"),
        (policy.rules.len(), "rule"),
        (policy.rules.iter().map(|rule| rule.limits.len()).sum(), "limit"),
        (policy.warnings.len(), "warning"),
    ];
    let counts = counts.map(|(count, noun)| super::output::counted(count as u64, noun));
    super::output::print(format!("ok: {}\n", counts.join(", ")))
}
