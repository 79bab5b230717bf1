//! Text for the terminal.

use std::io::{self, Write};

use anyhow::Result;

use crate::telemetry::escape_as_in_json;

/// Unlike `print!`, does not panic when the reader has gone.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(&escape_as_in_json(text.as_ref())) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)? + "\n")
}

/// Escapes the characters in callers' text that a terminal would act on.
pub fn escape_controls(text: &str) -> String {
    let escape =
        |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

/// Formats rows as columns under a heading. The columns in `figures` are aligned right.
pub fn table<const N: usize>(
    heading: [&str; N],
    figures: std::ops::Range<usize>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = [heading.map(str::to_uppercase)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape_controls(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max)
    });
    let line = |row: &[String; N]| {
        let cell = |(column, (cell, &width))| match figures.contains(&column) {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        };
        let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(cell).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats a duration as seconds, rounded up to the millisecond.
pub fn seconds(duration: prost_types::Duration) -> String {
    format!("{}s", duration.seconds as f64 + (f64::from(duration.nanos) / 1e6).ceil() / 1e3)
}
