//! `penstock simulate`, which replays a trace or a made-up scenario under a policy.

mod pools;
mod threshold;
mod trace;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};

use self::{threshold::Percentage, trace::RowCounts};
use super::output::{counted, escape_controls, print, print_json, table};
use crate::{
    algorithm::Algorithm,
    server::PolicyFiles,
    simulate::{
        Arrival, CallerCalls, DescriptorSpec, Filter, LogFormat, LogReader, MissingAmounts,
        Outcome, PolicyRun, Report, Scenario, Simulation, Stage, Unit, draw,
    },
};

#[derive(clap::Args)]
pub struct Flags {
    /// CSV or JSON Lines with a `time` column, or a proxy's log. Files may be gzipped, and several are merged
    /// by time. With - or no file, it reads standard input
    #[arg(conflicts_with = "scenario")]
    trace: Vec<PathBuf>,

    /// A policy file, or a directory of them
    #[arg(long, value_name = "PATH")]
    config: PathBuf,

    /// Read the directory's subdirectories too
    #[arg(long)]
    recursive: bool,

    /// Read this proxy's default text log
    #[arg(long, ignore_case = true, conflicts_with = "scenario")]
    format: Option<LogFormat>,

    /// What a time counts if it is a plain number [default: s]
    #[arg(long, value_name = "UNIT", ignore_case = true, conflicts_with = "scenario")]
    time_unit: Option<Unit>,

    /// What a duration counts if it is a plain number [default: s for Caddy, ns for Traefik, and
    /// otherwise ms]
    #[arg(long, value_name = "UNIT", ignore_case = true, conflicts_with = "scenario")]
    duration_unit: Option<Unit>,

    /// The domain of rows that name none [default: the policy's only one]
    #[arg(long)]
    domain: Option<String>,

    /// Make a descriptor from these columns. Repeat it for several [default: one descriptor, from all the
    /// columns that have no other meaning]
    #[arg(long, value_name = "KEY[=COLUMN|:=TEXT],...", conflicts_with = "scenario")]
    descriptor: Vec<DescriptorSpec>,

    /// Replay only the rows whose column KEY matches PATTERN, in which * is any text. With != it leaves them
    /// out. If you repeat it, a row must meet every condition
    #[arg(long = "where", value_name = "KEY=PATTERN", conflicts_with = "scenario")]
    filters: Vec<Filter>,

    /// Make up traffic, instead of reading a log
    #[arg(long, ignore_case = true)]
    scenario: Option<Scenario>,

    /// Make up traffic only for this rule, as in route=/login,account
    #[arg(long, requires = "scenario")]
    rule: Option<String>,

    /// Run the same traffic under every algorithm
    #[arg(long)]
    compare: bool,

    /// Show who gains and loses if this policy replaces the one in --config
    #[arg(long, value_name = "NEW", conflicts_with = "compare")]
    against: Option<PathBuf>,

    /// Exit with 1 if the policy in --against newly denies more than this share of the calls, as in 0.1%
    #[arg(long, value_name = "PERCENT", requires = "against")]
    max_newly_denied: Option<Percentage>,

    /// Draw the offered and the admitted traffic over time
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(flags: Flags) -> Result<ExitCode> {
    let load = |path: &Path| PolicyFiles::at(path.to_owned(), flags.recursive).load();
    if flags.scenario == Some(Scenario::Upstream) {
        return pools::run_upstream(&flags);
    }
    let policy = load(&flags.config)?;
    if let Some(format) = flags.format.filter(|_| flags.descriptor.is_empty()) {
        let columns = LogReader::new(format).columns().join(", ");
        bail!("--format needs --descriptor KEY=COLUMN, with some of these columns: {columns}");
    }
    let mut runs = Vec::new();
    if flags.compare {
        for algorithm in Algorithm::of_rates() {
            runs.push(PolicyRun::new(
                algorithm.name(),
                load(&flags.config)?.with_algorithm(algorithm),
            )?);
        }
    } else {
        for path in [&flags.config].into_iter().chain(&flags.against) {
            runs.push(PolicyRun::new(path.display().to_string(), load(path)?)?);
        }
    }
    let settles = runs.iter().any(PolicyRun::has_permits);
    let simulation = Simulation::new(runs, flags.against.is_some(), flags.scenario.map(|_| 0));
    let mut simulation = Stage::new(simulation, Simulation::offer);
    let offer = |arrival: Arrival| {
        let bytes = arrival.bytes();
        simulation.push_sized(arrival, bytes);
    };
    let against = flags.against.as_deref().map(load).transpose()?;
    let mut row_counts = RowCounts::default();
    match flags.scenario {
        Some(scenario) => {
            scenario.traffic(&policy, flags.rule.as_deref())?.into_iter().for_each(offer)
        }
        None => trace::read(&flags, (&policy, against.as_ref()), settles, &mut row_counts, offer)?,
    }
    let report = simulation.finish().report();
    if flags.json {
        let mut json = serde_json::to_value(&report)?;
        json["unreadableRows"] = row_counts.unreadable.into();
        json["lateRows"] = row_counts.late.into();
        json["skippedMessages"] = row_counts.messages.into();
        json["leftOutRows"] = row_counts.left_out.into();
        print_json(&json)?;
    } else {
        print(describe(&report, &row_counts))?;
    }
    if let Some(path) = &flags.plot {
        fs::write(path, draw(&report)).with_context(|| path.display().to_string())?;
    }
    if let (Some(most), Some(against)) = (flags.max_newly_denied, &against) {
        threshold::check(&report, most)?;
        threshold::check_descriptors(&flags.descriptor, [&policy, against])?;
    }
    Ok(u8::from(row_counts.unreadable > 0).into())
}

fn describe(report: &Report, row_counts: &RowCounts) -> String {
    let mut text = format!("{} in {} s", counted(report.calls, "call"), report.seconds);
    for (count, what) in [
        (row_counts.unreadable, "could not be read"),
        (row_counts.late, "replayed late"),
        (row_counts.left_out, "left out by --where"),
    ] {
        text.extend((count > 0).then(|| format!("; {} {what}", counted(count, "row"))));
    }
    if row_counts.messages > 0 {
        text +=
            &format!("; {} of the proxy's own skipped", counted(row_counts.messages, "message"));
    }
    // Under --compare every run has the same rules, so only the first is reported.
    let distinct_policies = if report.change.is_some() { 2 } else { 1 };
    for outcome in &report.outcomes[..distinct_policies] {
        for MissingAmounts { limit, names, .. } in &outcome.missing_amounts {
            let line = format!(
                "Under {}, no call gave {limit:?} an amount of {}, so that counts as 0",
                outcome.name,
                names.join(" or ")
            );
            text += &format!("\n{}", escape_controls(&line));
        }
        text.extend(outcome.first_unmatched.as_ref().map(|first| {
            let name = escape_controls(&outcome.name);
            let (count, first) = (counted(outcome.unmatched, "descriptor"), escape_controls(first));
            let hint = "(--descriptor picks columns)";
            format!("\nUnder {name}, {count} matched no rule {hint}, such as\n  {first}")
        }));
    }
    let heading =
        ["under", "domain", "rule", "admitted", "denied", "shadow", "delayed", "worst burst"];
    text += &format!("\n\n{}", table(heading, 3..8, report.outcomes.iter().flat_map(rows)));
    text.extend(report.outcomes[..distinct_policies].iter().map(pools::describe_tenants));
    let callers = |figure, callers: &[CallerCalls]| {
        let row = |caller: &CallerCalls| {
            [caller.calls.to_string(), caller.domain.clone(), caller.descriptor.clone()]
        };
        let listed =
            format!("\n{}", table([figure, "domain", "descriptor"], 0..1, callers.iter().map(row)));
        if callers.is_empty() { String::new() } else { listed }
    };
    match (&report.change, &report.outcomes[..]) {
        (Some(change), [_, new]) => {
            let name = escape_controls(&new.name);
            let gained = change.newly_admitted;
            let lost = change.newly_denied;
            text += &format!(
                "\nUnder {name}, {gained} calls are newly admitted and {lost} newly denied.\n"
            );
            if change.net_denied < lost {
                text += &format!(
                    "Only {} of those denied are not offset by an earlier gain of the same caller.\n",
                    change.net_denied
                );
            }
            text + &callers("gains", &change.gainers) + &callers("loses", &change.losers)
        }
        (_, [only]) => text + &callers("denied", &only.hardest_hit),
        _ => text,
    }
}

fn rows(outcome: &Outcome) -> impl Iterator<Item = [String; 8]> {
    outcome.rules.iter().map(|rule| {
        let longest =
            (rule.delayed > 0).then(|| format!(" (up to {:.2} s)", rule.longest_delay_seconds));
        [
            outcome.name.clone(),
            rule.domain.clone(),
            rule.rule.clone(),
            rule.admitted.to_string(),
            rule.denied.to_string(),
            rule.shadow_denied.to_string(),
            format!("{}{}", rule.delayed, longest.unwrap_or_default()),
            if rule.per.is_empty() {
                String::new()
            } else {
                format!("{} in {}", rule.worst_burst, rule.per)
            },
        ]
    })
}
