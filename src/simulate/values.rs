//! Reads a row's time, cost, amounts and duration.

use clap::ValueEnum;
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};

use crate::time::{MILLISECOND, Micros, SECOND, YEAR, parse_span};

/// About the year 2200. A larger time is probably in milliseconds, and is refused.
const MAX_SECONDS: f64 = 7.3e9;

/// What a plain number counts.
#[derive(Clone, Copy, ValueEnum)]
pub enum Unit {
    S,
    Ms,
    Us,
    Ns,
}

impl Unit {
    fn to_micros(self, number: f64) -> f64 {
        let micros = match self {
            Self::S => number * SECOND as f64,
            Self::Ms => number * MILLISECOND as f64,
            Self::Us => number,
            Self::Ns => number / 1e3,
        };
        micros.round()
    }
}

/// Also accepts a decimal comma, as written by spreadsheets that separate cells with semicolons.
fn read_number(text: &str) -> Option<f64> {
    text.parse()
        .or_else(|_| text.replacen(',', ".", 1).parse())
        .ok()
        .filter(|number: &f64| number.is_finite())
}

pub fn read_time(text: &str, unit: Unit) -> Result<Micros, String> {
    let in_utc = || text.parse::<DateTime>().and_then(|civil| TimeZone::UTC.to_timestamp(civil));
    let to_micros = |parsed: Result<Timestamp, _>| parsed.ok().map(|at| at.as_microsecond() as f64);
    let micros = if text.contains('/') {
        // Caddy's `wall` formats put the year first. No other order of numbers is taken, since it is ambiguous.
        let year_first =
            || TimeZone::UTC.to_timestamp(DateTime::strptime("%Y/%m/%d %H:%M:%S%.f", text)?);
        let common = Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text.trim_matches(['[', ']']));
        to_micros(
            common
                .or_else(|error| if text.find('/') == Some(4) { year_first() } else { Err(error) }),
        )
    } else if text.contains(':') {
        to_micros(text.parse().or_else(|_| in_utc()))
    } else {
        read_number(text).map(|number| unit.to_micros(number))
    };
    match micros {
        Some(micros) if (0.0..MAX_SECONDS * SECOND as f64).contains(&micros) => {
            Ok(micros as Micros)
        }
        Some(_) => Err(format!(
            "`time` {text:.64} is not from 1970 to 2200; a number counts seconds, unless --time-unit is given"
        )),
        None => Err(format!(
            "`time` must be seconds, RFC 3339 or as in 01/Mar/2026:12:00:00 +0000, not {:?}",
            format!("{text:.64}")
        )),
    }
}

pub struct Cost {
    pub amount: u64,
    pub refund: bool,
}

/// A negative number is a refund.
pub fn read_cost(text: &str) -> Result<Cost, String> {
    let cost = text.parse::<f64>().ok().filter(|cost| cost.fract() == 0.0);
    let cost = cost
        .ok_or_else(|| format!("`cost` must be a whole number, not {:?}", format!("{text:.64}")))?;
    Ok(Cost { amount: cost.abs() as u64, refund: cost < 0.0 })
}

/// Reads a span that has its own unit, or a number of `unit`s. With no `unit`, a plain number is refused.
pub fn read_duration(text: &str, unit: Option<Unit>) -> Result<Micros, String> {
    let span = match (read_number(text), unit) {
        (Some(number), Some(unit)) => (number >= 0.0).then(|| unit.to_micros(number) as Micros),
        (Some(_), None) => {
            return Err(format!("`duration` {text:.64} has no known unit: give --duration-unit"));
        }
        // Go writes small spans in units of its own.
        (None, _) => parse_span(text)
            .ok()
            .or_else(|| text.parse::<SignedDuration>().ok()?.as_micros().try_into().ok()),
    };
    let cause = || {
        format!(
            "`duration` must be a number, or a span such as 2s, not {:?}",
            format!("{text:.64}")
        )
    };
    span.map(|span| span.min(YEAR)).ok_or_else(cause)
}

pub fn read_amount(name: &str, text: &str) -> Result<u64, String> {
    let amount = read_cost(text).ok().filter(|cost| !cost.refund).map(|cost| cost.amount);
    amount
        .ok_or_else(|| format!("`{name}` must be a whole number, not {:?}", format!("{text:.64}")))
}
