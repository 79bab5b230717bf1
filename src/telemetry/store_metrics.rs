//! The metrics of one store.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use metrics::{Counter, Histogram, Label, counter, gauge, histogram};
use parking_lot::Mutex;

use crate::time::{self, Instant};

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
    /// The store's name, for errors and the log. A store lasts as long as the process.
    pub name: &'static str,
    pub labels: Vec<Label>,
    duration: Histogram,
    batch_size: Histogram,
    failures: [Counter; FailureLabel::NAMES.len()],
    pub lost_charges: Counter,
    losses: Counter,
    last_loss: Arc<Mutex<Option<Instant>>>,
    outages: Troubles,
    full_nodes: Troubles,
}

/// The store counts as down, or as full, for as long as one of these lives.
pub type Condition = Arc<Trouble>;

pub struct Trouble {
    pub cause: String,
    pub remedy: Option<&'static str>,
    pub since: Instant,
}

/// Weak references to a store's conditions, oldest first.
#[derive(Clone, Default)]
struct Troubles(Arc<Mutex<Vec<Weak<Trouble>>>>);

impl Troubles {
    fn begin(&self, cause: String, remedy: Option<&'static str>) -> Condition {
        let (condition, mut all) =
            (Arc::new(Trouble { cause, remedy, since: time::now() }), self.0.lock());
        all.retain(|trouble| trouble.strong_count() > 0);
        all.push(Arc::downgrade(&condition));
        condition
    }

    fn oldest(&self) -> Option<Condition> {
        self.0.lock().iter().find_map(Weak::upgrade)
    }
}

impl StoreMetrics {
    /// Registers the metrics in the current recorder.
    pub(super) fn register(name: &str, is_labelled: bool) -> Self {
        let name = &*name.to_owned().leak();
        let labels = Vec::from_iter(is_labelled.then(|| Label::new("store", name)));
        let failures = |cause| {
            let labels = [labels.clone(), vec![Label::new("cause", cause)]].concat();
            counter!("penstock_store_failures_total", labels)
        };
        Self {
            name,
            duration: histogram!("penstock_store_duration_seconds", labels.clone()),
            batch_size: histogram!("penstock_store_batch_size", labels.clone()),
            failures: FailureLabel::NAMES.map(failures),
            lost_charges: counter!("penstock_lost_charges_total", labels.clone()),
            losses: counter!("penstock_store_losses_total", labels.clone()),
            last_loss: Arc::default(),
            outages: Troubles::default(),
            full_nodes: Troubles::default(),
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

    pub fn lost_data(&self) {
        self.losses.increment(1);
        *self.last_loss.lock() = Some(time::now());
    }

    pub fn since_last_loss(&self) -> Option<Duration> {
        self.last_loss.lock().map(|at| time::now() - at)
    }

    pub fn outage(&self, cause: String, remedy: Option<&'static str>) -> Condition {
        self.outages.begin(cause, remedy)
    }

    pub fn full(&self, cause: String, remedy: &'static str) -> Condition {
        self.full_nodes.begin(cause, Some(remedy))
    }

    pub fn why_down(&self) -> Option<Condition> {
        self.outages.oldest()
    }

    pub fn why_full(&self) -> Option<Condition> {
        self.full_nodes.oldest()
    }

    pub fn is_up(&self) -> bool {
        self.why_down().is_none()
    }

    /// Records the store's current state in the current recorder.
    pub fn record_gauges(&self, replicas: u64) {
        gauge!("penstock_store_up", self.labels.clone()).set(u8::from(self.is_up()));
        let is_full = self.why_full().is_some();
        gauge!("penstock_store_full", self.labels.clone()).set(u8::from(is_full));
        gauge!("penstock_replicas", self.labels.clone()).set(replicas as f64);
    }
}
