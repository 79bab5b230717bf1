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
    policy::{Change, PolicySet, changes, foreign, reloading::File},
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

    /// The policy that is in force. Warns of limits that the change removes and of budgets that it
    /// starts afresh, and lists the changed prices
    #[arg(long, value_name = "OLD")]
    against: Option<PathBuf>,

    /// Accept a change that you intend, by the name that its warning gives. You can repeat it
    #[arg(long, value_name = "CHANGE", requires = "against")]
    accept: Vec<String>,
}

pub fn run(Flags { path, recursive, strict, against, accept }: Flags) -> Result<()> {
    ensure!(
        path != *"-" || against.as_ref() != Some(&path),
        "standard input can give only one policy"
    );
    let policy = load(&path, recursive)?;
    let mut warnings = Vec::from_iter(policy.warnings.iter().map(ToString::to_string));
    if let Some(old) = against {
        let old = load(&old, recursive)?;
        let (accepted, others) = review(changes(&old, &policy), &accept);
        warnings.extend(others);
        let lines = changed_prices(&old, &policy).into_iter().chain(accepted);
        print(lines.map(|line| escape_controls(&line) + "\n").collect::<String>())?;
    }
    for warning in &warnings {
        eprintln!("warning: {warning}");
    }
    let (is_clean, warnings) = (warnings.is_empty(), counted(warnings.len() as u64, "warning"));
    ensure!(!strict || is_clean, "{warnings}, and --strict allows none");
    let counts = [
        (policy.domains().len(), "domain"),
        (policy.rules.len(), "rule"),
        (policy.rules.iter().map(|rule| rule.limits.len()).sum(), "limit"),
    ];
    let counts = counts.map(|(count, noun)| counted(count as u64, noun));
    print(format!("ok: {}, {warnings}\n", counts.join(", ")))
}

/// Returns a line for each accepted change, and the warnings. A name that matches no change gets a warning too,
/// so that it cannot stay in a pipeline and accept a later change unseen.
fn review(changes: Vec<Change>, names: &[String]) -> (Vec<String>, Vec<String>) {
    let unused = names.iter().filter(|name| changes.iter().all(|change| change.name != **name));
    let unused = unused.map(|name| format!("--accept {name:?} matches no change, so remove it"));
    let (accepted, others): (Vec<_>, Vec<_>) =
        changes.iter().partition(|change| names.contains(&change.name));
    let warn = |Change { name, warning }: &Change| {
        format!("{warning}. If you intend that, add --accept {}", escape_controls(name))
    };
    (
        accepted.into_iter().map(|change| format!("accepted: {}", change.warning)).collect(),
        others.into_iter().map(warn).chain(unused).collect(),
    )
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
