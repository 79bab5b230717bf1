//! `penstock validate`, which checks a policy without serving it.

mod manifest;

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::output::{counted, print};
use crate::{
    policy::{PolicySet, Source, foreign, fresh_budgets},
    server::{PolicyFiles, read_source},
};

#[derive(clap::Args)]
pub struct Flags {
    /// A policy file, a Kubernetes manifest, a directory of them, or - for standard input
    path: PathBuf,

    /// Fail on a warning too
    #[arg(long)]
    strict: bool,

    /// Warn of every budget that a change from this policy would start afresh
    #[arg(long, value_name = "OLD")]
    against: Option<PathBuf>,
}

pub fn run(Flags { path, strict, against }: Flags) -> Result<()> {
    ensure!(
        path != *"-" || against.as_ref() != Some(&path),
        "standard input can give only one policy"
    );
    let mut policy = load(&path)?;
    if let Some(old) = against {
        policy.warnings.extend(fresh_budgets(&load(&old)?, &policy));
    }
    for warning in &policy.warnings {
        eprintln!("warning: {warning}");
    }
    let warnings = counted(policy.warnings.len() as u64, "warning");
    ensure!(!strict || policy.warnings.is_empty(), "{warnings}, and --strict allows none");
    let counts = [
        (policy.domains().len(), "domain"),
        (policy.rules.len(), "rule"),
        (policy.rules.iter().map(|rule| rule.limits.len()).sum(), "limit"),
    ];
    let counts = counts.map(|(count, noun)| counted(count as u64, noun));
    print(format!("ok: {}, {warnings}\n", counts.join(", ")))
}

fn load(path: &Path) -> Result<PolicySet> {
    Ok(PolicySet::compile(&read_policies(path)?)?)
}

/// Reads policies from files or Kubernetes manifests, or from standard input if `path` is `-`.
pub fn read_policies(path: &Path) -> Result<Vec<Source>> {
    let files = match path == "-" {
        true => vec![read_source("stdin".into(), io::stdin())?],
        false => PolicyFiles::at(path.to_owned()).read()?,
    };
    let (mut sources, mut advice) = (Vec::new(), None);
    for file in files {
        advice = advice.or(foreign::advice(&file.text));
        sources.extend(manifest::policies_in(file)?);
    }
    let cause = advice.unwrap_or("no ConfigMap here holds a policy");
    ensure!(!sources.is_empty(), "{}: {cause}", path.display());
    Source::check_together(&sources)?;
    Ok(sources)
}
