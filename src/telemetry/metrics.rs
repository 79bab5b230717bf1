//! The metrics that do not depend on the policy, and the page that Prometheus scrapes.

use metrics::{
    Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge,
    histogram, with_local_recorder,
};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusRecorder};

use super::store_metrics::StoreMetrics;

/// The latency buckets, which are dense around Envoy's default deadline of 20 ms.
const SECONDS: [f64; 13] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0];
const CALLS: [f64; 10] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];

pub struct Metrics {
    recorder: PrometheusRecorder,
    pub call_duration: Histogram,
    pub invalid_calls: Counter,
    pub denial_cache_hits: Counter,
    pub unpriced_amounts: Counter,
    settles: [Counter; SettleResult::NAMES.len()],
    gate: [Counter; GateResult::NAMES.len()],
    shed: [Counter; Shed::CAUSES.len()],
    refused: [Counter; 3],
}

#[derive(Clone, Copy)]
pub enum SettleResult {
    Settled,
    NotOpen,
    Refused,
    Failed,
}

impl SettleResult {
    const NAMES: [&str; 4] = ["settled", "not_open", "refused", "failed"];
}

#[derive(Clone, Copy)]
pub enum GateResult {
    Allowed,
    Denied,
    /// Each descriptor uses an optional header that the request lacks, so the request is allowed.
    NoDescriptors,
    UnknownDomain,
    NoRequests,
    Failed,
}

impl GateResult {
    const NAMES: [&str; 6] =
        ["allowed", "denied", "no_descriptors", "unknown_domain", "no_requests", "failed"];
}

/// What a caller was refused for.
#[derive(Clone, Copy)]
pub enum Refused {
    Certificate,
    /// TLS has failed for another reason, such as the caller's refusing this server's certificate.
    Handshake,
    Permission,
}

/// What was turned away to keep within a bound.
#[derive(Clone, Copy)]
pub enum Shed {
    RefusedConnection,
    EvictedConnection,
    HeldCall,
    LargeMessage,
    SlowMessage,
    SlowReader,
    Listing,
}

impl Shed {
    const CAUSES: [&str; 7] = [
        "refused_connection",
        "evicted_connection",
        "held_call",
        "large_message",
        "slow_message",
        "slow_reader",
        "listing",
    ];
}

impl Metrics {
    pub fn new() -> Result<Self, BuildError> {
        let recorder = PrometheusBuilder::new()
            .set_buckets(&SECONDS)?
            .set_buckets_for_metric(Matcher::Suffix("batch_size".into()), &CALLS)?
            .build_recorder();
        let recorder_guard = metrics::set_default_local_recorder(&recorder);
        describe();
        gauge!("penstock_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        for result in ["success", "failure"] {
            counter!("penstock_config_reloads_total", "result" => result).absolute(0);
            counter!("penstock_tls_reloads_total", "result" => result).absolute(0);
        }
        let call_duration = histogram!("penstock_call_duration_seconds");
        let invalid_calls = counter!("penstock_invalid_calls_total");
        let denial_cache_hits = counter!("penstock_denial_cache_hits_total");
        let unpriced_amounts = counter!("penstock_unpriced_amounts_total");
        let shed = Shed::CAUSES.map(|cause| counter!("penstock_shed_total", "cause" => cause));
        let gate = GateResult::NAMES
            .map(|result| counter!("penstock_gate_requests_total", "result" => result));
        let settles = SettleResult::NAMES
            .map(|result| counter!("penstock_settles_total", "result" => result));
        let refused = ["certificate", "handshake", "permission"]
            .map(|cause| counter!("penstock_refused_total", "cause" => cause));
        drop(recorder_guard);
        Ok(Self {
            recorder,
            call_duration,
            invalid_calls,
            denial_cache_hits,
            unpriced_amounts,
            settles,
            gate,
            shed,
            refused,
        })
    }

    pub fn settled(&self, result: SettleResult) {
        self.settles[result as usize].increment(1);
    }

    /// Registers one store's metrics. They have a `store` label only if there are `several` stores.
    pub fn of_store(&self, name: &str, several: bool) -> StoreMetrics {
        self.with(|| StoreMetrics::register(name, several))
    }

    pub fn gate_answered(&self, result: GateResult) {
        self.gate[result as usize].increment(1);
    }

    pub fn refused(&self, cause: Refused) {
        self.refused[cause as usize].increment(1);
    }

    pub fn shed(&self, what: Shed) {
        self.shed[what as usize].increment(1);
    }

    /// Runs `record` with the `metrics` macros writing to this registry. Not for the request path.
    pub fn with<T>(&self, record: impl FnOnce() -> T) -> T {
        with_local_recorder(&self.recorder, record)
    }

    /// Folds the latency samples into their buckets; until then they take memory.
    pub fn maintenance(&self) {
        self.recorder.handle().run_upkeep();
    }

    /// Renders the metrics page. `current` records gauges into a registry that lasts for this page only.
    pub fn render(&self, current: impl FnOnce()) -> String {
        let page = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&page, || {
            describe();
            current();
        });
        self.recorder.handle().render() + &page.handle().render() + &process_figures()
    }
}

/// These are written directly because the recorder's counters are whole numbers, and CPU seconds are not.
fn process_figures() -> String {
    let process = metrics_process::collector::collect();
    let figures = [
        ("process_cpu_seconds_total", process.cpu_seconds_total),
        ("process_open_fds", process.open_fds.map(|count| count as f64)),
        ("process_max_fds", process.max_fds.map(|count| count as f64)),
        ("process_resident_memory_bytes", process.resident_memory_bytes.map(|size| size as f64)),
        ("process_start_time_seconds", process.start_time_seconds.map(|time| time as f64)),
        ("process_threads", process.threads.map(|count| count as f64)),
    ];
    let lines = figures.into_iter().filter_map(|(name, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let help = "As the operating system reports it.";
        Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {}\n", value?))
    });
    lines.collect()
}

fn describe() {
    for (name, help) in [
        ("penstock_invalid_calls_total", "Calls refused as malformed or too large."),
        ("penstock_store_failures_total", "Calls that got no verdict from the store."),
        ("penstock_config_reloads_total", "Attempts to reload the policy."),
        ("penstock_tls_reloads_total", "Attempts to reload the listeners' certificates."),
        (
            "penstock_refused_total",
            "Calls refused because the caller lacks a right, and failed TLS handshakes.",
        ),
        (
            "penstock_lost_charges_total",
            "Charges, refunds and settles that the store never confirmed.",
        ),
        ("penstock_store_losses_total", "Times that the store has come back empty or older."),
        ("penstock_denial_cache_hits_total", "Calls denied without asking the store."),
        ("penstock_unpriced_amounts_total", "Amounts that no limit of their call prices."),
        ("penstock_gate_requests_total", "Proxies' forward-auth requests."),
        ("penstock_settles_total", "Attempts to settle a reservation."),
        ("penstock_shed_total", "Connections and calls turned away to keep within a bound."),
        ("penstock_memory_evictions_total", "Budgets forgotten early because of --max-keys."),
        ("penstock_webhook_events_total", "Attempts to send an event, and events dropped unsent."),
    ] {
        describe_counter!(name, help);
    }
    for (name, help) in [
        ("penstock_store_up", "1 while every part of the store can make decisions."),
        ("penstock_store_full", "1 while the store has no room for new budgets."),
        ("penstock_memory_keys", "Budgets and reservations held in memory."),
        (
            "penstock_waiting_writes",
            "Reservations and settles that wait for a store to confirm them.",
        ),
        ("penstock_webhook_backlog", "Events that the webhook has not accepted yet."),
        ("penstock_webhook_backlog_age_seconds", "The age of the oldest of those events."),
        ("penstock_replicas", "Replicas last known to share the store."),
        ("penstock_overrides", "Operators' overrides known to this replica."),
        ("penstock_leased_units", "Units taken under `lease` and not yet spent."),
        ("penstock_connections", "Callers' open connections."),
        ("penstock_active_threads", "Worker threads that callers' connections are spread over."),
        ("penstock_held_calls", "Calls that have a place in a leaky bucket's queue."),
        ("penstock_config_last_reload_successful", "0 while the policy as given cannot be loaded."),
        ("penstock_config_broken_file", "Always 1, for each file that the latest reload refused."),
        ("penstock_callers_last_reload_successful", "0 while the callers file cannot be loaded."),
        ("penstock_policy_info", "Always 1, with a hash of the policy in force."),
        ("penstock_build_info", "Always 1."),
    ] {
        describe_gauge!(name, help);
    }
    for (name, help) in [
        ("penstock_call_duration_seconds", "Time to decide a call, less any leaky-bucket delay."),
        ("penstock_store_duration_seconds", "Round trip of one batch to the store."),
        ("penstock_store_batch_size", "Calls in one batch to the store."),
    ] {
        describe_histogram!(name, help);
    }
}
