//! `penstock usage`, which reports what each owner has used of the fixed windows in a ledger.

use anyhow::Result;

use super::report::{Report, ReportFlags};
use crate::api::{Usage, UsageOfValue};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    report: ReportFlags,

    /// The windows that were open on this date, or at this RFC 3339 time [default: now]
    #[arg(long, value_name = "DATE", conflicts_with_all = ["from", "to"])]
    at: Option<String>,

    /// The windows that ended after this date's start in UTC, or after this RFC 3339 time
    #[arg(long, value_name = "DATE")]
    from: Option<String>,

    /// The windows that had ended by this date's start in UTC, or by this RFC 3339 time
    #[arg(long, value_name = "DATE")]
    to: Option<String>,

    /// Only owners who have used at least this much of their limit, as in 80%. Estimates do not count
    #[arg(long, value_name = "PERCENT")]
    above: Option<String>,

    /// Split each window by the values of this key, such as model
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
}

pub fn run(Flags { report, at, from, to, above, by }: Flags) -> Result<()> {
    let filters = [("at", &at), ("from", &from), ("to", &to), ("above", &above), ("by", &by)];
    let route = "/v1/usage";
    let if_empty = if above.is_some() { "nobody has used that much" } else { "nothing was used" };
    if by.is_some() {
        let heading = ["name", "owner", "start", "end", "value", "used", "reserved"];
        return Report { route, heading, figures: 5..7, cells: cells_of_value, if_empty }
            .print(&report, &filters);
    }
    let heading =
        ["name", "owner", "start", "end", "used", "limit", "reserved", "credit_used", "credit"];
    Report { route, heading, figures: 4..9, cells, if_empty }.print(&report, &filters)
}

fn cells_of_value(
    UsageOfValue { name, owner, start, end, value, used, reserved }: UsageOfValue,
) -> [String; 7] {
    [name, owner, start, end, value.unwrap_or_default(), used.to_string(), reserved.to_string()]
}

fn cells(row: Usage) -> [String; 9] {
    let [used, limit, reserved, credit_used, credit] =
        [row.used, row.limit, row.reserved, row.credit_used, row.credit]
            .map(|figure| figure.to_string());
    [row.name, row.owner, row.start, row.end, used, limit, reserved, credit_used, credit]
}
