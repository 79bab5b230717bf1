//! `penstock credits`, which lists the grants of credit and what has become of each.

use anyhow::Result;

use super::report::{Report, ReportFlags};
use crate::api::Credit;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    report: ReportFlags,

    /// Only this owner, written as `penstock usage` shows it
    #[arg(long, value_name = "KEY=VALUE,...")]
    owner: Option<String>,
}

pub fn run(Flags { report, owner }: Flags) -> Result<()> {
    let credits = Report {
        route: "/v1/credits",
        heading: ["at", "name", "owner", "id", "amount", "spent", "expired", "left", "expires"],
        figures: 4..8,
        cells,
        if_empty: "no credit has been granted",
    };
    credits.print(&report, &[("owner", &owner)])
}

fn cells(row: Credit) -> [String; 9] {
    let [amount, spent, expired, left] =
        [row.amount, row.spent, row.expired, row.left].map(|figure| figure.to_string());
    let expires = match row.taken_back {
        true => "taken back".to_owned(),
        false => row.expires.unwrap_or("never".to_owned()),
    };
    [row.at, row.name, row.owner, row.id, amount, spent, expired, left, expires]
}
