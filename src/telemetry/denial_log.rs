//! Logs a line for each denial, at a capped rate for each rule.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{
    algorithm::{Reading, Wait},
    policy::Limit,
    time::{Micros, SECOND, format_span},
};

/// Lets a few lines a second through, and counts the rest.
#[derive(Debug, Default)]
pub struct LogCap {
    second: AtomicU64,
    lines: AtomicU64,
    suppressed: AtomicU64,
}

impl LogCap {
    /// Returns None if this line must be dropped, and otherwise how many were dropped since the last one.
    pub fn admit(&self, per_second: u64, now: Micros) -> Option<u64> {
        if self.second.fetch_max(now / SECOND, Relaxed) < now / SECOND {
            self.lines.store(0, Relaxed);
        }
        if self.lines.fetch_add(1, Relaxed) < per_second {
            return Some(self.suppressed.swap(0, Relaxed));
        }
        self.suppressed.fetch_add(1, Relaxed);
        None
    }
}

pub struct Denial<'a> {
    pub domain: &'a str,
    pub rule: &'a str,
    /// As [`shown_entries`](super::shown_entries) gives it.
    pub descriptor: &'a str,
    pub limit: &'a Limit,
    pub cost: u64,
    pub reading: &'a Reading,
    pub reason: &'static str,
    pub shadow: bool,
    pub suppressed: u64,
}

impl Denial<'_> {
    pub fn log(&self) {
        let rate = &self.limit.rate;
        let retry_after_ms = match self.reading.retry {
            Wait::For(wait) => Some(wait.div_ceil(1000)),
            Wait::Never => None,
        };
        tracing::info!(
            domain = self.domain,
            rule = self.rule,
            descriptor = self.descriptor,
            name = &*self.limit.public_name,
            algorithm = rate.algorithm.name(),
            limit = rate.limit,
            per = format_span(rate.period),
            cost = self.cost,
            remaining = self.reading.remaining,
            retry_after_ms,
            blocked_ms = Some(self.reading.blocked_for.div_ceil(1000)).filter(|&left| left > 0),
            reason = self.reason,
            shadow = self.shadow,
            suppressed = self.suppressed,
            "denied"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_renews_each_second_and_reports_what_it_dropped() {
        let cap = LogCap::default();
        let flood: Vec<_> = (0..5).map(|_| cap.admit(2, SECOND)).collect();
        assert_eq!(flood, [Some(0), Some(0), None, None, None]);
        assert_eq!(cap.admit(2, 2 * SECOND), Some(3));
    }
}
