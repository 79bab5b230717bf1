//! `penstock validate`, which checks a policy without serving it.

mod manifest;

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::output::{counted, escape_controls, print};
use crate::{
    features::pricing::changed_prices,
    policy::{PolicySet, foreign, fresh_budgets, reloading::File},
    server::{PolicyFiles, read_source},
};

#[derive(clap::Args)]
pub struct Flags {
    /// A policy file, a Kubernetes manifest, a directory of them, or - for standard input
    path: PathBuf,

    /// Read the directory's subdirectories too
    #[arg(long)]
    recursive: bool,

    /// Fail on a warning too
    #[arg(long)]
    strict: bool,

    /// Warn of every budget that a change from this policy would start afresh, and list the changed prices
    #[arg(long, value_name = "OLD")]
    against: Option<PathBuf>,
}

pub fn run(Flags { path, recursive, strict, against }: Flags) -> Result<()> {
    ensure!(
        path != *"-" || against.as_ref() != Some(&path),
        "standard input can give only one policy"
    );
    let mut policy = load(&path, recursive)?;
    if let Some(old) = against {
        let old = load(&old, recursive)?;
        policy.warnings.extend(fresh_budgets(&old, &policy));
        let lines =
            changed_prices(&old, &policy).into_iter().map(|line| escape_controls(&line) + "\n");
        print(lines.collect::<String>())?;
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

fn load(path: &Path, is_recursive: bool) -> Result<PolicySet> {
    let (files, sources) = read_policies(path, is_recursive)?;
    files.compile_whole(&sources)
}

/// Reads policies from files or Kubernetes manifests, or from standard input if `path` is `-`.
pub fn read_policies(path: &Path, is_recursive: bool) -> Result<(PolicyFiles, Vec<File>)> {
    let files = PolicyFiles::at(path.to_owned(), is_recursive);
    let read = match path == "-" {
        true => vec![Ok(read_source("stdin".into(), io::stdin())?)],
        false => files.read_each()?,
    };
    let (mut sources, mut advice) = (Vec::new(), None);
    for file in read {
        advice = advice.or(file.as_ref().ok().and_then(|file| foreign::advice(&file.text)));
        match file.and_then(manifest::policies_in) {
            Ok(policies) => sources.extend(policies.into_iter().map(|policy| Ok(policy.into()))),
            Err(problem) => sources.push(Err(problem)),
        }
    }
    let cause = advice.unwrap_or("no ConfigMap here holds a policy");
    ensure!(!sources.is_empty(), "{}: {cause}", path.display());
    Ok((files, sources))
}
