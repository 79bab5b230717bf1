//! `penstock charges`, which lists the charges and adjustments in a ledger.

use anyhow::Result;

use super::report::{Report, ReportFlags};
use crate::api::Charge;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    report: ReportFlags,

    /// Only this owner, written as `penstock usage` shows it
    #[arg(long, value_name = "KEY=VALUE,...")]
    owner: Option<String>,

    /// Only those that are reserved, expired, settled or void
    #[arg(long)]
    state: Option<String>,

    /// Only those made from this date's start in UTC on, or from this RFC 3339 time
    #[arg(long, value_name = "DATE")]
    from: Option<String>,

    /// Only those made before this date's start in UTC, or before this RFC 3339 time
    #[arg(long, value_name = "DATE")]
    to: Option<String>,
}

pub fn run(Flags { report, owner, state, from, to }: Flags) -> Result<()> {
    let charges = Report {
        route: "/v1/charges",
        heading: [
            "at",
            "name",
            "owner",
            "entries",
            "request_id",
            "amounts",
            "cost",
            "state",
            "window_end",
            "reason",
        ],
        figures: 6..7,
        cells,
        if_empty: "there are no such charges",
    };
    charges.print(&report, &[("owner", &owner), ("state", &state), ("from", &from), ("to", &to)])
}

fn cells(charge: Charge) -> [String; 10] {
    [
        charge.at,
        charge.name,
        charge.owner,
        pairs(charge.entries.into_iter().map(|entry| (entry.key, entry.value))),
        charge.request_id.unwrap_or_default(),
        pairs(charge.amounts.into_iter().map(|(name, amount)| (name, amount.to_string()))),
        charge.cost.to_string(),
        charge.state,
        charge.window_end,
        charge.reason.unwrap_or_default(),
    ]
}

/// Formats pairs as `k=v,k=v`, escaped as the command line takes them.
fn pairs(all: impl Iterator<Item = (String, String)>) -> String {
    let escaped = |part: String| part.replace('\\', r"\\").replace(',', r"\,");
    let pair = |(key, value)| format!("{}={}", escaped(key).replace('=', r"\="), escaped(value));
    all.map(pair).collect::<Vec<_>>().join(",")
}
