//! `penstock top`, which shows the replicas, the busiest rules and the top callers.

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use serde::Serialize;

use super::{
    admin_client::AdminClient,
    output::{counted, print, print_json, table},
};
use crate::{
    fleet::{FleetReport, Overview, Replica, RuleRates},
    telemetry::{TopCaller, TopLimit, TopReport},
};

#[derive(clap::Args)]
pub struct Flags {
    /// A replica's admin listener. Name several if the replicas share no store
    #[arg(
        long,
        env = "PENSTOCK_ADMIN_ADDR",
        value_name = "ADDR,...",
        value_delimiter = ',',
        default_value = "127.0.0.1:6070"
    )]
    admin_addr: Vec<String>,

    /// Leave out the replicas that are not named
    #[arg(long)]
    local: bool,

    /// Rows in each list
    #[arg(short = 'n', long, value_name = "N", default_value = "10")]
    count: usize,

    #[command(flatten)]
    client: AdminClient,
}

#[derive(Serialize)]
struct Output {
    #[serde(flatten)]
    callers: TopReport,
    fleet: Vec<Replica>,
    rules: Vec<RuleRates>,
}

/// A replica that does not answer is left out with a warning. It is an error only if none answers.
pub fn run(flags: Flags) -> Result<()> {
    let (mut summaries, mut sharing) = (Vec::new(), 0);
    for address in flags.admin_addr.iter().collect::<IndexSet<_>>() {
        match ask(&flags.client, address) {
            Ok(report) if flags.local => summaries.extend(report.summaries.into_iter().take(1)),
            Ok(report) => {
                report.error.inspect(|cause| {
                    eprintln!(
                        "warning: {address} cannot read the other replicas' summaries: {cause}"
                    )
                });
                sharing = sharing.max(report.sharing as usize);
                summaries.extend(report.summaries);
            }
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
    ensure!(!summaries.is_empty(), "no replica answered");
    let Overview { replicas, mut rules, callers, .. } = Overview::of(summaries);
    let covered = replicas.iter().filter(|replica| !replica.is_lost).count();
    if sharing > covered {
        eprintln!("warning: {sharing} replicas share the store, but this covers only {covered}");
    }
    rules.truncate(flags.count);
    let output = Output { callers: callers.truncated(flags.count), fleet: replicas, rules };
    if flags.client.json { print_json(&output) } else { print(describe(&output)) }
}

fn ask(client: &AdminClient, address: &str) -> Result<FleetReport> {
    Ok(serde_json::from_slice(&client.call(address, "GET", "/v1/fleet", Vec::new())?)?)
}

fn describe(Output { callers, fleet, rules }: &Output) -> String {
    let mut text = table(
        ["decisions/s", "replica", "version", "policy", "health"],
        0..1,
        fleet.iter().map(replica_row),
    );
    if !rules.is_empty() {
        let heading =
            ["allowed/s", "denied/s", "let through/s", "of them degraded/s", "domain", "rule"];
        text += &format!("\n{}", table(heading, 0..4, rules.iter().map(rule_row)));
    }
    let minutes = callers.window_seconds / 60;
    if !callers.limits.is_empty() {
        let heading = ["denied", "of them degraded", "let through", "domain", "limit"];
        let rows = table(heading, 0..3, callers.limits.iter().map(limit_row));
        text += &format!("\nCalls over each limit in the last {minutes} minutes\n{rows}");
    }
    if !fleet.iter().any(|replica| replica.tracks_callers) {
        return text + "\nCallers are not tracked: --top-size is 0.\n";
    }
    let scope = counted(callers.replicas as u64, "replica");
    text += &format!("\nCallers of the last {minutes} minutes, on {scope}.\n");
    let usual = [
        ("Most denied", &callers.denied),
        ("Busiest", &callers.busiest),
        ("Matched no rule", &callers.unmatched),
    ];
    for (title, list) in usual {
        text += &caller_table(title, "denied", list);
    }
    if !callers.waived.is_empty() {
        text +=
            &caller_table("Over a shadow or quota limit, and let through", "over", &callers.waived);
    }
    text
}

fn replica_row(replica: &Replica) -> [String; 5] {
    let remarks = [
        replica.is_silent.then(|| format!("silent for {} s", replica.age_seconds)),
        replica.shadow.then(|| "denies nothing: --shadow".to_owned()),
    ];
    let remarks: Vec<_> =
        remarks.into_iter().flatten().chain(replica.troubles.iter().cloned()).collect();
    [
        if replica.is_silent { String::new() } else { format!("{:.1}", replica.rate) },
        replica.name.clone(),
        replica.version.clone(),
        replica.policy_hash.clone().unwrap_or_default(),
        if remarks.is_empty() { "healthy".to_owned() } else { remarks.join("; ") },
    ]
}

fn rule_row(RuleRates { name, rates }: &RuleRates) -> [String; 6] {
    let now = rates.now;
    let [allowed, denied, waived, degraded] = [
        now.allowed + now.degraded_allowed,
        now.refused(),
        now.waived,
        now.degraded_allowed + now.degraded_denied,
    ]
    .map(|rate| format!("{rate:.1}"));
    [allowed, denied, waived, degraded, name.domain.clone(), name.rule.clone()]
}

fn limit_row(TopLimit { domain, name, denied, degraded_denied, waived }: &TopLimit) -> [String; 5] {
    let [denied, degraded, waived] = [denied, degraded_denied, waived].map(u64::to_string);
    [denied, degraded, waived, domain.clone(), name.clone()]
}

fn caller_table(title: &str, second_figure: &str, list: &[TopCaller]) -> String {
    let row = |TopCaller { domain, descriptor, counts }: &TopCaller| {
        [counts.calls.to_string(), counts.denied.to_string(), domain.clone(), descriptor.clone()]
    };
    let rows = table(["calls", second_figure, "domain", "descriptor"], 0..2, list.iter().map(row));
    format!("\n{title}\n{}", if list.is_empty() { "none\n" } else { &rows })
}
