//! `penstock usage`

use anyhow::Result;
use url::form_urlencoded::Serializer;

use super::{
    admin_client::AdminFlags,
    output::{print, table},
};
use crate::api::{LARGEST_PAGE, Usage, UsagePage};

const HEADING: [&str; 6] = ["name", "owner", "start", "end", "used", "limit"];

#[derive(clap::Args)]
pub struct Flags {
    domain: String,

    /// Only this limit
    #[arg(long)]
    name: Option<String>,

    /// The windows that were open on this date, or at this RFC 3339 time [default: now]
    #[arg(long, value_name = "DATE")]
    at: Option<String>,

    /// Only owners who have used at least this much of their limit, as in 80%
    #[arg(long, value_name = "PERCENT")]
    above: Option<String>,

    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    #[command(flatten)]
    admin: AdminFlags,
}

/// Prints each page as it comes.
pub fn run(flags: Flags) -> Result<()> {
    let mut cursor = None;
    loop {
        let mut query = Serializer::new(String::new());
        query.append_pair("domain", &flags.domain).append_pair("most", &LARGEST_PAGE.to_string());
        let given = [
            ("name", &flags.name),
            ("at", &flags.at),
            ("above", &flags.above),
            ("cursor", &cursor),
        ];
        query.extend_pairs(given.iter().filter_map(|(key, value)| Some((key, value.as_ref()?))));
        let path = format!("/v1/usage?{}", query.finish());
        let reply = flags.admin.client.call(&flags.admin.admin_addr, "GET", &path, Vec::new())?;
        let UsagePage { rows, next } = serde_json::from_slice(&reply)?;
        let is_first = cursor.is_none();
        print(match rows.is_empty() {
            _ if flags.csv => as_csv(rows, is_first)?,
            _ if flags.admin.client.json => as_json_lines(&rows)?,
            true if !is_first => Vec::new(),
            true if flags.above.is_some() => "nobody has used that much\n".into(),
            true => "nothing was used\n".into(),
            false => table(HEADING, 4..6, rows.into_iter().map(cells)).into(),
        })?;
        if next.is_none() {
            return Ok(());
        }
        cursor = next;
    }
}

fn cells(Usage { name, owner, start, end, used, limit }: Usage) -> [String; 6] {
    [name, owner, start, end, used.to_string(), limit.to_string()]
}

fn as_json_lines(rows: &[Usage]) -> Result<Vec<u8>> {
    let lines = rows.iter().map(|row| serde_json::to_string(row).map(|line| line + "\n"));
    Ok(lines.collect::<Result<String, _>>()?.into())
}

/// All text is quoted, so that a spreadsheet which splits at semicolons starts no cell inside it.
fn as_csv(rows: Vec<Usage>, with_heading: bool) -> Result<Vec<u8>> {
    let mut csv =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    if with_heading {
        csv.write_record(HEADING)?;
    }
    for row in rows {
        csv.write_record(cells(row).map(as_text))?;
    }
    Ok(csv.into_inner()?)
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}
