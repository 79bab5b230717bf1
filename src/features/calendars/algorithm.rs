//! Windows that follow the calendar of a time zone.

use std::{fmt, ops::Range};

use jiff::{
    Span, Timestamp,
    civil::{DateTime, date},
    tz::TimeZone,
};

use super::dates;
use crate::{
    algorithm::Boundaries,
    time::{DAY, HOUR, Micros, SECOND, YEAR},
};

/// A Monday that is also 1 January, so it can anchor calendar days, weeks, months and years alike.
const PLAIN_ANCHOR: DateTime = date(2024, 1, 1).at(0, 0, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unit {
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    pub const ALL: [Self; 4] = [Self::Day, Self::Week, Self::Month, Self::Year];

    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Calendar {
    unit: Unit,
    zone: TimeZone,
    /// The local time from which it repeats.
    anchor: DateTime,
}

impl Calendar {
    /// Makes a calendar with the usual boundaries: midnight, Monday, the first of the month or 1 January.
    pub(super) fn plain(unit: Unit, zone: TimeZone) -> Self {
        Self { unit, zone, anchor: PLAIN_ANCHOR }
    }

    /// Returns a copy with a new anchor, in any spelling that [`dates::read`] knows.
    pub fn anchored_at(&self, text: &[u8]) -> Option<Self> {
        let anchor = dates::read(str::from_utf8(text).ok()?, &self.zone)?;
        (1970..2200).contains(&anchor.year()).then(|| Self { anchor, ..self.clone() })
    }

    /// The anchor, in a form that [`Self::anchored_at`] can parse. None for a plain calendar.
    pub fn anchor(&self) -> Option<String> {
        (self.anchor != PLAIN_ANCHOR).then(|| self.anchor.to_string())
    }

    /// Parses the `Display` form, such as `month in UTC`.
    pub fn parse(text: &str) -> Option<Self> {
        let (unit, zone) = text.split_once(" in ")?;
        let unit = Unit::ALL.into_iter().find(|known| known.name() == unit)?;
        Some(Self::plain(unit, TimeZone::get(zone).ok()?))
    }

    /// The nominal length of a window, for headers and metrics.
    pub fn period(&self) -> Micros {
        match self.unit {
            Unit::Day => DAY,
            Unit::Week => 7 * DAY,
            Unit::Month => 30 * DAY,
            Unit::Year => YEAR,
        }
    }

    /// An upper bound on a window's length, allowing for long months, leap years and daylight saving.
    pub fn longest_window(&self) -> Micros {
        let leap = if matches!(self.unit, Unit::Month | Unit::Year) { DAY } else { 0 };
        self.period() + leap + 2 * HOUR
    }

    /// The length that this window would have had, if a change of anchor has shortened it.
    pub fn whole_length_of(&self, window: Range<Micros>) -> Option<Micros> {
        let whole = self.window(window.end - 1);
        if whole.end == window.end {
            return (whole.start < window.start).then_some(whole.end - whole.start);
        }
        // The anchor has changed again, so go by length: a full window is at least 90% of the nominal one.
        (window.end - window.start < self.period() / 10 * 9).then(|| self.period())
    }

    /// Returns the window boundary nearest to `around`, and the one after it. The store's clock may differ
    /// from this replica's, so the store is given both, and ends the window at the first that is still ahead.
    pub fn boundaries(&self, around: Micros) -> Boundaries {
        match self.window(around) {
            Range { start, end } if around < start.midpoint(end) => {
                Boundaries { first: start, second: end }
            }
            Range { end, .. } => Boundaries { first: end, second: self.window(end).end },
        }
    }

    pub fn window(&self, around: Micros) -> Range<Micros> {
        self.try_window(around).unwrap_or_default()
    }

    fn try_window(&self, around: Micros) -> Result<Range<Micros>, jiff::Error> {
        let around = around as i64;
        let here = self.zone.to_datetime(Timestamp::from_microsecond(around)?);
        let years = i64::from(here.year() - self.anchor.year());
        let mut number = match self.unit {
            Unit::Month => 12 * years + i64::from(here.month() - self.anchor.month()),
            Unit::Year => years,
            _ => here
                .duration_since(self.anchor)
                .as_secs()
                .div_euclid((self.period() / SECOND) as i64),
        };
        // The estimate is off by one before the anchor's day, or near a change of the zone's offset.
        let (mut start, mut end) = (self.boundary(number)?, self.boundary(number + 1)?);
        while around < start {
            number -= 1;
            (start, end) = (self.boundary(number)?, start);
        }
        while around >= end {
            number += 1;
            (start, end) = (end, self.boundary(number + 1)?);
        }
        Ok(start.max(0) as Micros..end as Micros)
    }

    /// Returns boundary `number`, counted from the anchor so that the 31st comes back after a short month.
    fn boundary(&self, number: i64) -> Result<i64, jiff::Error> {
        let span = match self.unit {
            Unit::Day => Span::new().try_days(number),
            Unit::Week => Span::new().try_weeks(number),
            Unit::Month => Span::new().try_months(number),
            Unit::Year => Span::new().try_years(number),
        };
        Ok(self.zone.to_timestamp(self.anchor.checked_add(span?)?)?.as_microsecond())
    }
}

/// This text is part of a budget's identity, so it leaves out the anchor.
impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.unit.name(), self.zone.iana_name().unwrap_or("UTC"))
    }
}

/// The policy's hash is made from this text, so it must not depend on how the zone was loaded.
impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} from {}", self.anchor)
    }
}
