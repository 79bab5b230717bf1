//! Reads a billing date as databases and billing services print it.

use jiff::{Timestamp, civil::DateTime, fmt::rfc2822, tz::TimeZone};

/// Returns the local time in `zone`. A text with no offset is taken to be one already.
pub fn read(text: &str, zone: &TimeZone) -> Option<DateTime> {
    let text = text.trim();
    let moment = unix_time(text)
        .or_else(|| with_attached_offset(text).parse().ok())
        .or_else(|| rfc2822::parse(text).ok().map(|zoned| zoned.timestamp()));
    moment.map(|moment| zone.to_datetime(moment)).or_else(|| text.parse().ok())
}

/// The units cannot be confused, since the years from 1973 to 2199 have other magnitudes in each.
fn unix_time(text: &str) -> Option<Timestamp> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let number: i64 =
        whole.parse().ok().filter(|_| fraction.bytes().all(|byte| byte.is_ascii_digit()))?;
    let per_second = match number {
        0 | 100_000_000..100_000_000_000 => 1,
        100_000_000_000..100_000_000_000_000 => 1_000,
        100_000_000_000_000..100_000_000_000_000_000 => 1_000_000,
        // A smaller number is more likely a day, a year or a date than a time in the early 1970s.
        _ => return None,
    };
    Timestamp::from_second(number / per_second).ok()
}

/// Rewrites `10:00:00 UTC`, `10:00:00 +0100` and Go's `10:00:00 +0100 CET` as RFC 3339 has them.
fn with_attached_offset(text: &str) -> String {
    match text.split(' ').collect::<Vec<_>>()[..] {
        [date, time, "UTC" | "GMT" | "Z"] => format!("{date}T{time}Z"),
        [date, time, offset] | [date, time, offset, _] if offset.starts_with(['+', '-']) => {
            format!("{date}T{time}{offset}")
        }
        _ => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_paris(text: &str) -> Option<String> {
        read(text, &TimeZone::get("Europe/Paris").unwrap()).map(|local| local.to_string())
    }

    #[test]
    fn every_spelling_of_one_moment_gives_the_same_local_time() {
        for text in [
            "2026-01-30T15:00:00Z",
            "2026-01-30T15:00:00.000+0000",
            "2026-01-30 15:00:00+00",
            "2026-01-30 15:00:00 UTC",
            "2026-01-30 07:00:00.000 -0800",
            "2026-01-30 10:00:00.0000000 -05:00",
            "2026-01-30 16:00:00 +0100 CET",
            "2026-01-30 16:00:00",
            "Fri, 30 Jan 2026 15:00:00 GMT",
            " 1769785200 ",
            "1769785200.000000",
            "1769785200000",
            "1769785200000000",
        ] {
            assert_eq!(in_paris(text).as_deref(), Some("2026-01-30T16:00:00"), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_date_is_not_guessed() {
        for text in [
            "",
            "30",
            "2026",
            "-1769785200",
            "01/02/2026",
            "2026-01-30 15:00:00 CST",
            "1769785200.x",
        ] {
            assert_eq!(in_paris(text), None, "{text}");
        }
    }
}
