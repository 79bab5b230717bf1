//! What `penstock simulate` prints of fair and adaptive limits.

use std::{fs, process::ExitCode};

use anyhow::{Context, Result, ensure};

use super::Flags;
use crate::{
    cli::output::{escape_controls, print, print_json, table},
    server::PolicyFiles,
    simulate::{Outcome, TenantOutcome, upstream},
};

const TENANTS_SHOWN: usize = 20;

/// Formats the table of tenants. Returns an empty string if there are none.
pub fn describe_tenants(outcome: &Outcome) -> String {
    if outcome.tenants.is_empty() {
        return String::new();
    }
    let row = |tenant: &TenantOutcome| {
        [
            tenant.domain.clone(),
            tenant.name.clone(),
            tenant.tenant.clone(),
            tenant.weight.to_string(),
            format!("{:.2}", tenant.offered_per_second),
            format!("{:.2}", tenant.admitted_per_second),
        ]
    };
    let heading = ["domain", "limit", "tenant", "weight", "offered/s", "admitted/s"];
    let rows = table(heading, 3..6, outcome.tenants.iter().take(TENANTS_SHOWN).map(row));
    let more = match outcome.tenants.len().saturating_sub(TENANTS_SHOWN) {
        0 => String::new(),
        count => format!("and {count} more, which --json lists\n"),
    };
    format!("\nThe tenants' cost under {}:\n{rows}{more}", escape_controls(&outcome.name))
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_upstream(flags: &Flags) -> Result<ExitCode> {
    ensure!(
        !flags.compare && flags.against.is_none(),
        "--scenario upstream compares a limit with itself fixed, so it takes neither --compare nor --against"
    );
    let load = || PolicyFiles::at(flags.config.clone(), flags.recursive).load();
    let report = upstream::simulate(load, flags.rule.as_deref()).await?;
    if flags.json {
        print_json(&report)?;
    } else {
        print(describe_upstream(&report))?;
    }
    if let Some(path) = &flags.plot {
        fs::write(path, upstream::draw(&report)).with_context(|| path.display().to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe_upstream(report: &upstream::Report) -> String {
    let phases =
        report.runs.iter().flat_map(|run| run.phases.iter().map(|phase| (run.name, phase)));
    let rows = phases.map(|(run, phase)| {
        let admitted = phase.rules.iter().map(|calls| {
            format!("{}% of {}", 100 * calls.admitted / calls.offered.max(1), calls.rule)
        });
        [
            run.to_owned(),
            phase.name.to_owned(),
            phase.limit.to_string(),
            format!("{:.1}", phase.capacity_per_second),
            format!("{:.1}", phase.goodput_per_second),
            format!("{:.3} s", phase.median_latency_seconds),
            admitted.collect::<Vec<_>>().join("; "),
        ]
    });
    let heading =
        ["limit", "service", "slots", "capacity/s", "goodput/s", "median latency", "admitted"];
    let target = report.target_seconds;
    format!(
        "The second half of each phase, for a target of {target} s:\n\n{}",
        table(heading, 2..6, rows)
    )
}
