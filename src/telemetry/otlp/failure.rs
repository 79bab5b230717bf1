//! Which failures the OTLP specification lets a client retry, and how soon.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::anyhow;
use http::{HeaderMap, StatusCode, header::RETRY_AFTER};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::time::Clock;

pub struct Failure {
    pub cause: anyhow::Error,
    pub retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Never,
    WithBackoff,
    /// The collector asked for this wait.
    After(Duration),
}

impl Failure {
    /// The collector could not be reached, hung up or stayed silent.
    pub fn unanswered(cause: anyhow::Error) -> Self {
        Self { cause, retry: Retry::WithBackoff }
    }

    pub fn from_http(status: StatusCode, headers: &HeaderMap) -> Self {
        let retry = match status.as_u16() {
            429 | 502 | 503 | 504 => retry_after(headers).map_or(Retry::WithBackoff, Retry::After),
            _ => Retry::Never,
        };
        Self { cause: anyhow!("the collector answered {status}"), retry }
    }

    pub fn from_grpc(status: &Status) -> Self {
        let asked = status.get_details_retry_info();
        let asked = asked.map(|info| Retry::After(info.retry_delay.unwrap_or_default()));
        let retry = match status.code() {
            Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Aborted
            | Code::OutOfRange
            | Code::Unavailable
            | Code::DataLoss => asked.unwrap_or(Retry::WithBackoff),
            // With no retry delay, this may mean that the batch is too large, which a retry cannot fix.
            Code::ResourceExhausted => asked.unwrap_or(Retry::Never),
            _ => Retry::Never,
        };
        let cause =
            anyhow!("the collector answered {:?}: {:.256}", status.code(), status.message());
        Self { cause, retry }
    }
}

/// The header holds a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = UNIX_EPOCH + Duration::from_micros(Clock::anchored().now());
    httpdate::parse_http_date(text).ok()?.duration_since(now).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn http_retry(status: u16, retry_after: &str) -> Retry {
        let headers = HeaderMap::from_iter([(RETRY_AFTER, retry_after.parse().unwrap())]);
        Failure::from_http(StatusCode::from_u16(status).unwrap(), &headers).retry
    }

    #[test]
    fn only_the_specifications_codes_are_retried() {
        let http: Vec<_> =
            (300..600).filter(|&code| http_retry(code, "") != Retry::Never).collect();
        assert_eq!(http, [429, 502, 503, 504]);
        let retry = |code| Failure::from_grpc(&Status::new(Code::from_i32(code), "")).retry;
        let grpc: Vec<_> = (1..=16).filter(|&code| retry(code) != Retry::Never).collect();
        assert_eq!(grpc, [1, 4, 10, 11, 14, 15]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(http_retry(503, "7"), Retry::After(Duration::from_secs(7)));
        assert_eq!(http_retry(400, "7"), Retry::Never);
        let distant = http_retry(429, "Fri, 31 Dec 9999 23:59:59 GMT");
        assert!(matches!(distant, Retry::After(wait) if wait > Duration::from_hours(24)));
        for unusable in ["-1", "soon", "Thu, 01 Jan 1970 00:00:00 GMT"] {
            assert_eq!(http_retry(429, unusable), Retry::WithBackoff, "{unusable}");
        }
    }
}
