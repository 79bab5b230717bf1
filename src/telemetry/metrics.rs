//! The metrics that do not depend on the policy, and the page that Prometheus scrapes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{
    Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge,
    histogram, with_local_recorder,
};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusRecorder};

/// Close together around Envoy's default deadline of 20 ms.
const SECONDS: [f64; 13] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0];
const CALLS: [f64; 10] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];

pub struct Metrics {
    recorder: PrometheusRecorder,
    pub call_duration: Histogram,
    pub invalid_calls: Counter,
    pub store: StoreMetrics,
}

#[derive(Clone)]
pub struct StoreMetrics {
    duration: Histogram,
    batch_size: Histogram,
    connections_down: Arc<AtomicUsize>,
}

impl StoreMetrics {
    pub fn batch(&self, calls: usize, took: Duration) {
        self.batch_size.record(calls as f64);
        self.duration.record(took);
    }

    pub fn connection_lost(&self) {
        self.connections_down.fetch_add(1, Relaxed);
    }

    pub fn connection_restored(&self) {
        self.connections_down.fetch_sub(1, Relaxed);
    }

    pub fn is_up(&self) -> bool {
        self.connections_down.load(Relaxed) == 0
    }
}

impl Metrics {
    pub fn new() -> Result<Self, BuildError> {
        let recorder = PrometheusBuilder::new()
            .set_buckets(&SECONDS)?
            .set_buckets_for_metric(Matcher::Suffix("batch_size".into()), &CALLS)?
            .build_recorder();
        let (call_duration, invalid_calls, store) = with_local_recorder(&recorder, || {
            describe();
            gauge!("penstock_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
            for result in ["success", "failure"] {
                counter!("penstock_config_reloads_total", "result" => result).absolute(0);
            }
            let store = StoreMetrics {
                duration: histogram!("penstock_store_duration_seconds"),
                batch_size: histogram!("penstock_store_batch_size"),
                connections_down: Arc::default(),
            };
            let calls = histogram!("penstock_call_duration_seconds");
            (calls, counter!("penstock_invalid_calls_total"), store)
        });
        Ok(Self { recorder, call_duration, invalid_calls, store })
    }

    /// Runs `record` with the `metrics` macros aimed at this registry. Not for the request path.
    pub fn with<T>(&self, record: impl FnOnce() -> T) -> T {
        with_local_recorder(&self.recorder, record)
    }

    /// Folds the latency samples into their buckets; until then they take memory.
    pub fn upkeep(&self) {
        self.recorder.handle().run_upkeep();
    }

    /// `current` records into a registry that lasts for this page only, so that the series of a
    /// rule go when the rule does.
    pub fn render(&self, current: impl FnOnce()) -> String {
        let page = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&page, || {
            describe();
            gauge!("penstock_store_up").set(u8::from(self.store.is_up()));
            record_process();
            current();
        });
        self.recorder.handle().render() + &page.handle().render()
    }
}

fn record_process() {
    let process = metrics_process::collector::collect();
    let gauges = [
        ("process_cpu_seconds_total", process.cpu_seconds_total),
        ("process_open_fds", process.open_fds.map(|count| count as f64)),
        ("process_max_fds", process.max_fds.map(|count| count as f64)),
        ("process_resident_memory_bytes", process.resident_memory_bytes.map(|size| size as f64)),
        ("process_start_time_seconds", process.start_time_seconds.map(|time| time as f64)),
        ("process_threads", process.threads.map(|count| count as f64)),
    ];
    for (name, value) in gauges.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        describe_gauge!(name, "As the operating system reports it.");
        gauge!(name).set(value);
    }
}

fn describe() {
    for (name, help) in [
        ("penstock_decisions_total", "Descriptors decided."),
        ("penstock_cost_total", "Cost charged."),
        ("penstock_near_limit_total", "Descriptors allowed with under a fifth of a limit left."),
        ("penstock_unmatched_total", "Descriptors that matched no rule."),
        ("penstock_ignored_overrides_total", "Callers' overrides with no valid domain or unit."),
        ("penstock_invalid_calls_total", "Calls refused as malformed or too large."),
        ("penstock_store_failures_total", "Calls that got no verdict from the store."),
        ("penstock_config_reloads_total", "Attempts to reload the policy."),
        ("penstock_memory_evictions_total", "Budgets forgotten early because of --max-keys."),
    ] {
        describe_counter!(name, help);
    }
    for (name, help) in [
        ("penstock_rule_limit", "A limit's configured cost per period."),
        ("penstock_rule_period_seconds", "A limit's configured period."),
        ("penstock_store_up", "1 while every connection to the store works."),
        ("penstock_memory_keys", "Budgets held in memory."),
        ("penstock_build_info", "Always 1."),
    ] {
        describe_gauge!(name, help);
    }
    for (name, help) in [
        ("penstock_call_duration_seconds", "Time to decide a call, less any leaky-bucket delay."),
        ("penstock_store_duration_seconds", "Round trip of one batch to Redis."),
        ("penstock_store_batch_size", "Calls in one batch to Redis."),
    ] {
        describe_histogram!(name, help);
    }
}
