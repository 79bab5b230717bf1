//! Metrics, logs and traces.

mod denial_log;
mod heavy_hitters;
mod logging;
mod metrics;
mod otlp;
mod page;
mod rule_stats;
mod store_metrics;
mod top;
mod trace_context;
mod tracer;

use std::borrow::Cow;

use crate::policy::Entry;

pub use self::{
    denial_log::{Denial, LogCap},
    heavy_hitters::{Caller, HeavyHitters, heaviest},
    logging::{LogFormat, LogSettings},
    metrics::{GateResult, Metrics, Shed},
    otlp::{OtlpProtocol, OtlpSettings},
    page::{Page, label},
    rule_stats::{Decisions, Flow, Outcome, PolicyStats, RuleStats},
    store_metrics::{Condition, FailureLabel, StoreMetrics},
    top::{Top, TopCaller, TopReport, Tracker},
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
    let mut text = String::new();
    write_entries(&mut text, entries, |_| redact);
    text
}

/// Appends what [`shown_entries`] gives, but redacts only the values that `is_secret` picks.
pub fn write_entries(text: &mut String, entries: &[Entry], is_secret: impl Fn(&Entry) -> bool) {
    for (index, entry) in entries.iter().take(SHOWN_ENTRIES).enumerate() {
        let comma = if index == 0 { "" } else { "," };
        text.extend([
            comma,
            &shown(&entry.key, false),
            "=",
            &shown(&entry.value, is_secret(entry)),
        ]);
    }
}
