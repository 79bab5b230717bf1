//! The metrics of one store.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{Counter, Histogram, Label, counter, gauge, histogram};

/// The `cause` of `penstock_store_failures_total`.
#[derive(Clone, Copy)]
pub enum FailureLabel {
    Unavailable,
    TimedOut,
    Overloaded,
    Unreadable,
    Full,
}

impl FailureLabel {
    const NAMES: [&str; 5] = ["unavailable", "timed_out", "overloaded", "unreadable", "full"];
}

#[derive(Clone)]
pub struct StoreMetrics {
    labels: Vec<Label>,
    duration: Histogram,
    batch_size: Histogram,
    failures: [Counter; FailureLabel::NAMES.len()],
    pub lost_charges: Counter,
    pub losses: Counter,
    outages: Arc<AtomicUsize>,
    full_nodes: Arc<AtomicUsize>,
}

/// The store counts as down, or as full, for as long as one of these lives.
pub struct Condition(Arc<AtomicUsize>);

impl Condition {
    fn begin(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Condition {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl StoreMetrics {
    /// In the current recorder.
    pub(super) fn register(name: Option<&str>) -> Self {
        let labels: Vec<_> =
            name.iter().map(|&name| Label::new("store", name.to_owned())).collect();
        let failures = |cause| {
            let labels = [labels.clone(), vec![Label::new("cause", cause)]].concat();
            counter!("penstock_store_failures_total", labels)
        };
        Self {
            duration: histogram!("penstock_store_duration_seconds", labels.clone()),
            batch_size: histogram!("penstock_store_batch_size", labels.clone()),
            failures: FailureLabel::NAMES.map(failures),
            lost_charges: counter!("penstock_lost_charges_total", labels.clone()),
            losses: counter!("penstock_store_losses_total", labels.clone()),
            outages: Arc::default(),
            full_nodes: Arc::default(),
            labels,
        }
    }

    pub fn batch(&self, calls: usize, took: Duration) {
        if calls > 0 {
            self.batch_size.record(calls as f64);
            self.duration.record(took);
        }
    }

    pub fn failed(&self, cause: FailureLabel) {
        self.failures[cause as usize].increment(1);
    }

    pub fn outage(&self) -> Condition {
        Condition::begin(&self.outages)
    }

    pub fn full(&self) -> Condition {
        Condition::begin(&self.full_nodes)
    }

    pub fn is_up(&self) -> bool {
        self.outages.load(Relaxed) == 0
    }

    /// Records, in the current recorder, how the store stands now.
    pub fn record_gauges(&self, replicas: u64) {
        gauge!("penstock_store_up", self.labels.clone()).set(u8::from(self.is_up()));
        let is_full = self.full_nodes.load(Relaxed) > 0;
        gauge!("penstock_store_full", self.labels.clone()).set(u8::from(is_full));
        gauge!("penstock_replicas", self.labels.clone()).set(replicas as f64);
    }
}
