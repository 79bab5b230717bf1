//! When a gRPC caller stops waiting.

use std::time::Duration;

use crate::time::{self, Instant};

const MAX_MARGIN: Duration = Duration::from_millis(25);

/// The caller's deadline, less a margin for the way here and back: 5 ms of Envoy's default 20.
pub fn answer_by(grpc_timeout: &str) -> Option<Instant> {
    let timeout = parse_timeout(grpc_timeout)?;
    time::now().checked_add(timeout - (timeout / 4).min(MAX_MARGIN))
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
