//! Metrics, logs and traces.

mod denial_log;
mod escaping;
mod heavy_hitters;
mod limit_stats;
mod logging;
mod metrics;
mod otlp;
mod page;
mod rule_stats;
mod shown;
mod span_queue;
mod store_metrics;
mod top;
mod top_report;
mod trace_context;
mod tracer;

pub use self::{
    denial_log::{Denial, LogCap},
    escaping::{escape_as_in_json, escape_hidden, write_bytes},
    heavy_hitters::{Caller, HeavyHitters, heaviest},
    limit_stats::LimitResult,
    logging::{LogFormat, LogSettings},
    metrics::{GateResult, Metrics, Refused, SettleResult, Shed},
    otlp::{OtlpProtocol, OtlpSettings},
    page::{Page, label},
    rule_stats::{Answers, Decisions, Flow, Outcome, PolicyStats, RuleStats},
    shown::{
        hide_secrets, parse_entries, shown, shown_entries, why_inexact, write_entries, write_part,
    },
    store_metrics::{Condition, FailureLabel, StoreMetrics},
    top::{Top, Tracker},
    top_report::{
        CallerCounts, LastDenial, List, NearQuota, Standing, TopCaller, TopLimit, TopReport,
    },
    tracer::{OpenSpan, Tracer},
};
