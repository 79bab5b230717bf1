//! When a row's request started and how long it took. Each proxy has its own names and units for these.

use std::borrow::Cow;

use super::{
    cell::Cell,
    proxy::Proxy,
    values::{Unit, read_duration, read_time},
};
use crate::time::Micros;

/// A row's time is in the first of these columns that it has. Traefik's `time` is only to the second.
pub const TIME_COLUMNS: [&str; 7] =
    ["StartUTC", "StartLocal", "time", "start_time", "timestamp", "@timestamp", "ts"];

/// The units of plain numbers, where the user has given them.
#[derive(Clone, Copy, Default)]
pub struct Units {
    pub time: Option<Unit>,
    pub duration: Option<Unit>,
}

pub struct Timing {
    pub start: Micros,
    pub duration: Option<Micros>,
    /// The position of the cell that gave the time.
    pub time_column: usize,
}

/// The duration is read only if it is needed: by the caller, or to find the start.
pub fn read(cells: &[Cell], units: Units, needs_duration: bool) -> Result<Timing, String> {
    let text = |cell: &'_ Cell| -> Option<String> {
        cell.text
            .as_deref()
            .filter(|text| *text != b"-")
            .map(String::from_utf8_lossy)
            .map(Cow::into_owned)
    };
    let find = |name: &str| cells.iter().position(|cell| cell.is(name));
    let time_column = TIME_COLUMNS.into_iter().find_map(find).ok_or("`time` is missing")?;
    let time = cells[time_column].text.as_deref().ok_or("`time` is missing")?;
    let time = read_time(&String::from_utf8_lossy(time), units.time.unwrap_or(Unit::S))?;
    let proxy = Proxy::of(cells);
    // Caddy logs the time at which a request has ended.
    let is_end = proxy == Some(Proxy::Caddy);
    let duration =
        find("duration").filter(|_| needs_duration || is_end).and_then(|at| text(&cells[at]));
    let duration = duration.map(|text| {
        let usual = match proxy {
            // It writes seconds with a fraction. A whole number comes from another `duration_format`.
            Some(Proxy::Caddy) => (text == "0" || text.contains(['.', 'e'])).then_some(Unit::S),
            Some(Proxy::Traefik) => Some(Unit::Ns),
            // The loggers that write `ts` have no usual unit.
            None => (!cells[time_column].is("ts")).then_some(Unit::Ms),
        };
        read_duration(&text, units.duration.or(usual))
    });
    let duration = duration.transpose()?;
    let start = time.saturating_sub(duration.filter(|_| is_end).unwrap_or(0));
    Ok(Timing { start, duration: duration.filter(|_| needs_duration), time_column })
}
