//! Turns a gRPC caller's `grpc-timeout` header into a deadline.

use std::time::Duration;

use crate::time::{self, Instant};

const MAX_MARGIN: Duration = Duration::from_millis(25);

/// Returns the caller's deadline, less a margin for the network: 5 ms of Envoy's default 20 ms.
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
