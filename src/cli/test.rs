//! `penstock test`, which runs files of tests against a policy.

mod file;
mod timeline;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use self::timeline::Timeline;
use super::{
    output::{counted, escape_controls, print},
    validate::read_policies,
};
use crate::{policy::PolicySet, server::PolicyFiles};

const MAX_LISTED_RULES: usize = 100;

#[derive(clap::Args)]
pub struct Flags {
    /// A policy file, a Kubernetes manifest, a directory of them, or - for standard input
    #[arg(long, value_name = "PATH")]
    config: PathBuf,

    /// Read the directory's subdirectories too
    #[arg(long)]
    recursive: bool,

    /// Files of tests, or directories of them
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags) -> Result<ExitCode> {
    let (files, sources) = read_policies(&flags.config, flags.recursive)?;
    let policy = files.compile_whole(&sources)?;
    let mut tests = Vec::new();
    for path in flags.files {
        for source in PolicyFiles::at(path, false).read()? {
            tests.extend(file::read(&source)?);
        }
    }

    let (mut lines, mut reached) = (Vec::new(), vec![false; policy.rules.len()]);
    let mut failed = 0;
    for test in &tests {
        let mut timeline =
            Timeline::start(files.compile_whole(&sources)?, test.start, &mut reached)?;
        if let Err(problem) = timeline.follow(&test.steps).await {
            lines.push(format!("{}: {:?}: {}", problem.origin, test.name, problem.cause));
            failed += 1;
        }
    }
    lines.extend(unreached(&policy, &reached));
    lines.push(match failed {
        0 => format!("ok: {}", counted(tests.len() as u64, "test")),
        _ => format!("failed: {failed} of {}", counted(tests.len() as u64, "test")),
    });
    print(lines.iter().map(|line| escape_controls(line) + "\n").collect::<String>())?;
    Ok(u8::from(failed > 0).into())
}

fn unreached(policy: &PolicySet, reached: &[bool]) -> Vec<String> {
    let rules: Vec<_> = policy.rules.iter().filter(|rule| !reached[rule.id]).collect();
    let Some(count) = Some(rules.len()).filter(|&count| count > 0) else { return Vec::new() };
    let mut lines = vec![format!("no test reached {}:", counted(count as u64, "rule"))];
    for rule in rules.iter().take(MAX_LISTED_RULES) {
        let at = rule.path.last().map(|step| step.origin.to_string()).unwrap_or_default();
        lines.push(format!("  {at}: {} {}", rule.domain, rule.label));
    }
    let more = count.checked_sub(MAX_LISTED_RULES).filter(|&more| more > 0);
    lines.extend(more.map(|more| format!("  and {more} more")));
    lines
}
