//! Fetches a report page by page, and prints each as it comes: as a table, CSV or lines of JSON.

use std::ops::Range;

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use url::form_urlencoded::Serializer;

use super::{
    admin_client::AdminFlags,
    output::{escape_controls, print, table},
};
use crate::api::{LARGEST_PAGE, ReportPage};

#[derive(clap::Args)]
pub struct ReportFlags {
    domain: String,

    /// Only this limit
    #[arg(long)]
    name: Option<String>,

    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    #[command(flatten)]
    admin: AdminFlags,
}

pub struct Report<Row, const N: usize> {
    pub route: &'static str,
    pub heading: [&'static str; N],
    /// The columns that hold numbers.
    pub figures: Range<usize>,
    pub cells: fn(Row) -> [String; N],
    /// Printed instead of a table with no rows.
    pub if_empty: &'static str,
}

impl<Row: Serialize + DeserializeOwned, const N: usize> Report<Row, N> {
    pub fn print(&self, flags: &ReportFlags, filters: &[(&str, &Option<String>)]) -> Result<()> {
        let (admin, mut cursor) = (&flags.admin, None);
        loop {
            let mut query = Serializer::new(String::new());
            query.append_pair("domain", &flags.domain);
            query.append_pair("most", &LARGEST_PAGE.to_string());
            let common = [("name", &flags.name), ("cursor", &cursor)];
            let given = common.iter().chain(filters);
            query.extend_pairs(given.filter_map(|(key, value)| Some((key, value.as_ref()?))));
            let path = format!("{}?{}", self.route, query.finish());
            let reply = admin.client.call(&admin.admin_addr, "GET", &path, Vec::new())?;
            let ReportPage { rows, next, warning } = serde_json::from_slice(&reply)?;
            let is_first = cursor.is_none();
            if let Some(warning) = warning.filter(|_| is_first) {
                eprintln!("warning: {}", escape_controls(&warning));
            }
            print(match rows.is_empty() {
                _ if flags.csv => self.as_csv(rows, is_first),
                _ if admin.client.json => as_json_lines(&rows)?,
                true if is_first => format!("{}\n", self.if_empty),
                true => String::new(),
                false => {
                    table(self.heading, self.figures.clone(), rows.into_iter().map(self.cells))
                }
            })?;
            if next.is_none() {
                return Ok(());
            }
            cursor = next;
        }
    }

    fn as_csv(&self, rows: Vec<Row>, with_heading: bool) -> String {
        let heading = with_heading.then(|| self.heading.map(csv_text).join(",") + "\n");
        let line = |row| {
            let cell = |(column, cell): (usize, String)| match self.figures.contains(&column) {
                true => cell,
                false => csv_text(&cell),
            };
            let cells: Vec<_> = (self.cells)(row).into_iter().enumerate().map(cell).collect();
            cells.join(",") + "\n"
        };
        heading.into_iter().chain(rows.into_iter().map(line)).collect()
    }
}

fn as_json_lines(rows: &[impl Serialize]) -> serde_json::Result<String> {
    rows.iter().map(|row| serde_json::to_string(row).map(|line| line + "\n")).collect()
}

/// Quotes a cell, so that a spreadsheet which splits at semicolons does not split it. A cell that starts like
/// a formula also gets a leading `'`, or a spreadsheet would run it.
fn csv_text(cell: &str) -> String {
    let prefix = if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{prefix}{}\"", crate::telemetry::escape_hidden(cell).replace('"', "\"\""))
}
