//! Clocks, and the parsing and formatting of durations. All clock reads go through this module.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

pub use tokio::time::Instant;

/// Microseconds: a duration, or a time since the Unix epoch. Both are exact as Lua numbers.
pub type Micros = u64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000 * MILLISECOND;
pub const MINUTE: Micros = 60 * SECOND;
pub const HOUR: Micros = 60 * MINUTE;
pub const DAY: Micros = 24 * HOUR;
pub const YEAR: Micros = 365 * DAY;

const UNITS: [(&str, Micros); 5] =
    [("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", MILLISECOND)];

/// The monotonic clock, for deadlines and latencies.
#[expect(clippy::disallowed_methods)]
pub fn now() -> Instant {
    Instant::now()
}

/// The clock used for budgets that are kept in memory.
#[derive(Clone, Debug)]
pub enum Clock {
    /// The wall-clock time at startup plus the monotonic time since then, so it never jumps.
    Anchored { wall: Micros, at: Instant },
    /// Changes only when it is set. Tests and simulations use it.
    Manual(Arc<AtomicU64>),
}

impl Clock {
    #[expect(clippy::disallowed_methods)]
    pub fn anchored() -> Self {
        let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self::Anchored { wall: micros(wall), at: now() }
    }

    pub fn now(&self) -> Micros {
        match self {
            Self::Anchored { wall, at } => wall + micros(now() - *at),
            Self::Manual(time) => time.load(Relaxed),
        }
    }

    /// Where a manual clock starts: a midnight so far ahead that a real Redis expires no keys during a test.
    pub const MANUAL_START: Micros = 100 * YEAR;

    pub fn manual() -> Self {
        Self::Manual(Arc::new(Self::MANUAL_START.into()))
    }

    /// Sets a manual clock. Does nothing to an anchored one.
    pub fn set(&self, to: Micros) {
        if let Self::Manual(time) = self {
            time.store(to, Relaxed);
        }
    }
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}

/// Converts to seconds, rounding up so that a caller who waits this long is never early.
pub fn whole_seconds(span: Micros) -> u64 {
    span.div_ceil(SECOND)
}

/// Reads `250ms`, `15m`, `1.5s` or `1h30m`.
///
/// General-purpose parsers read `1M` as a month. This one refuses it, since it could be a typo for `1m`.
pub fn parse_span(text: &str) -> Result<Micros, String> {
    let invalid =
        || format!("{text:?} is not a duration: write a number and ms, s, m, h or d, as in 15m");
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let mut total: Micros = 0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !in_number(c)).ok_or_else(invalid)?);
        let (unit, after) = after.split_at(after.find(in_number).unwrap_or(after.len()));
        let unit = unit.trim();
        if unit == "M" {
            return Err(format!(
                "{text:?} could mean minutes or months: write m for minutes, or 30d"
            ));
        }
        let (_, size) =
            UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).ok_or_else(invalid)?;
        let number: f64 = number.parse().map_err(|_| invalid())?;
        total = total.saturating_add((number * *size as f64).round() as Micros);
        rest = after;
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

/// Formats a duration in the largest unit that divides it, in a form that [`parse_span`] accepts.
pub fn format_span(span: Micros) -> String {
    match UNITS.iter().find(|(_, size)| span >= *size && span.is_multiple_of(*size)) {
        Some((name, size)) => format!("{}{name}", span / size),
        None => format!("{}ms", span as f64 / MILLISECOND as f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_read_as_typed() {
        for (text, span) in [
            ("10ms", 10 * MILLISECOND),
            ("1.5s", 1_500 * MILLISECOND),
            ("15 m", 15 * MINUTE),
            ("1H", HOUR),
            ("1h30m", 90 * MINUTE),
            ("365d", YEAR),
            ("0s", 0),
        ] {
            assert_eq!(parse_span(text), Ok(span), "{text}");
            assert_eq!(parse_span(&format_span(span)), Ok(span), "{text}");
        }
    }

    #[test]
    fn unclear_spans_are_refused() {
        for text in ["", "60", "m", "-1s", "1w", "1 month", "1M", "1.2.3s", "1h30"] {
            assert!(parse_span(text).is_err(), "{text}");
        }
    }
}
