//! Metrics, logs and traces.

mod denial_log;
mod logging;
mod metrics;
mod otlp;
mod rule_stats;
mod tracer;

use std::borrow::Cow;

use crate::policy::Entry;

pub use self::{
    denial_log::{Denial, LogCap},
    logging::{LogFormat, init_logging},
    metrics::{Metrics, Outage, Shed, StoreMetrics},
    otlp::{OtlpProtocol, OtlpSettings},
    rule_stats::{Outcome, PolicyStats, label},
    tracer::{OpenSpan, Tracer},
};

const SHOWN_BYTES: usize = 96;
const SHOWN_ENTRIES: usize = 8;

/// A caller's bytes as short text, or as a digest under `redact`. Whoever prints it escapes it.
pub fn shown(value: &[u8], redact: bool) -> Cow<'_, str> {
    if redact {
        return format!("#{}", &blake3::hash(value).to_hex()[..16]).into();
    }
    match value.get(..SHOWN_BYTES).filter(|_| value.len() > SHOWN_BYTES) {
        Some(start) => format!("{}…", String::from_utf8_lossy(start)).into(),
        None => String::from_utf8_lossy(value),
    }
}

/// `k=v,k=v`, with each part as [`shown`] gives it.
pub fn shown_entries(entries: &[Entry], redact: bool) -> String {
    let entry =
        |entry: &Entry| format!("{}={}", shown(&entry.key, false), shown(&entry.value, redact));
    entries.iter().take(SHOWN_ENTRIES).map(entry).collect::<Vec<_>>().join(",")
}
