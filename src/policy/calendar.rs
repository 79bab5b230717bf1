//! Windows that follow the calendar of a time zone.

use std::{fmt, ops::Range};

use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};

use super::{Problem, node::Record, problem::suggest};
use crate::{
    algorithm::Edges,
    time::{DAY, Micros, YEAR},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    const ALL: [Self; 4] = [Self::Day, Self::Week, Self::Month, Self::Year];

    fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Calendar {
    unit: Unit,
    zone: TimeZone,
}

impl Calendar {
    pub(super) fn read(record: &Record) -> Result<Option<Self>, Problem> {
        let zone = record.get("timezone");
        let Some(unit) = record.get("calendar") else {
            return zone
                .map_or(Ok(None), |zone| Err(zone.origin.problem("`timezone` needs `calendar`")));
        };
        let zone = zone.map_or(Ok(TimeZone::UTC), |field| {
            TimeZone::get(field.text()).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
                let names: Vec<_> =
                    jiff::tz::db().available().map(|name| name.to_string()).collect();
                let hint = suggest(field.text(), names.iter().map(String::as_str));
                let hint = if hint.ends_with('?') {
                    &hint
                } else {
                    "expected a name such as Europe/Paris"
                };
                field.origin.problem(format!("`timezone` cannot be {:?}: {hint}", field.text()))
            })
        })?;
        Ok(Some(Self { unit: unit.choice(&Unit::ALL.map(|unit| (unit.name(), unit)))?, zone }))
    }

    /// Reads the form that it is displayed in, such as `month in UTC`.
    pub fn parse(text: &str) -> Option<Self> {
        let (unit, zone) = text.split_once(" in ")?;
        let unit = Unit::ALL.into_iter().find(|known| known.name() == unit)?;
        Some(Self { unit, zone: TimeZone::get(zone).ok()? })
    }

    /// The usual length, for headers and metrics.
    pub fn period(&self) -> Micros {
        match self.unit {
            Unit::Day => DAY,
            Unit::Week => 7 * DAY,
            Unit::Month => 30 * DAY,
            Unit::Year => YEAR,
        }
    }

    /// The window boundary nearest to `around`, and the one after it. The store's clock may differ
    /// from this replica's, so the store is given both, and ends the window at the first that is
    /// still ahead.
    pub fn edges(&self, around: Micros) -> Edges {
        match self.window(around) {
            Range { start, end } if around < start.midpoint(end) => {
                Edges { first: start, second: end }
            }
            Range { end, .. } => Edges { first: end, second: self.window(end).end },
        }
    }

    pub fn window(&self, around: Micros) -> Range<Micros> {
        self.try_window(around).unwrap_or_default()
    }

    fn try_window(&self, around: Micros) -> Result<Range<Micros>, jiff::Error> {
        let date = self.zone.to_datetime(Timestamp::from_microsecond(around as i64)?).date();
        let (first, step) = match self.unit {
            Unit::Day => (date, 1.day()),
            Unit::Week => {
                (date.checked_sub(date.weekday().to_monday_zero_offset().days())?, 1.week())
            }
            Unit::Month => (date.first_of_month(), 1.month()),
            Unit::Year => (date.first_of_year(), 1.year()),
        };
        let start_of = |date: Date| {
            self.zone.to_timestamp(date.into()).map(|at| at.as_microsecond() as Micros)
        };
        Ok(start_of(first)?..start_of(first.checked_add(step)?)?)
    }
}

/// Part of a budget's identity.
impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.unit.name(), self.zone.iana_name().unwrap_or("UTC"))
    }
}
