//! Text in Prometheus's exposition format.

use std::{
    fmt::Display,
    io::{self, Write},
};

/// Formats a label as `name="value"`, with the value escaped.
pub fn label(name: &str, value: &str) -> String {
    let lines = value.split('\n').map(super::escape_hidden);
    let lines: Vec<_> = lines.map(|line| line.replace('\\', r"\\").replace('"', "\\\"")).collect();
    format!("{name}=\"{}\"", lines.join(r"\n"))
}

pub struct Page<'a>(pub &'a mut dyn Write);

impl Page<'_> {
    /// Writes one metric, with a line for each pair of labels and value.
    pub fn add(
        &mut self,
        name: &str,
        help: &str,
        mut series: impl Iterator<Item = (impl Display, impl Display)>,
    ) -> io::Result<()> {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        series.try_for_each(|(labels, value)| writeln!(self.0, "{name}{{{labels}}} {value}"))
    }
}
