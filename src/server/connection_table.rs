//! A bounded table of the open connections. When it is full, a new connection evicts the idlest one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Notify;

use crate::{
    telemetry::{Metrics, Shed},
    time::{self, Instant},
};

/// A connection that has answered a call within this time is busy, and is never evicted.
const BUSY_PERIOD: Duration = Duration::from_secs(1);
/// File descriptors left for Redis, the policy and the log.
const SPARE_DESCRIPTORS: u64 = 256;

/// What a connection has been doing.
pub struct Activity {
    opened: Instant,
    /// Microseconds from `opened` to its latest answer; 0 before the first.
    answered: AtomicU64,
    calls: AtomicUsize,
    pub evicted: Notify,
}

/// Counts a call as in flight until it is dropped.
pub struct CallGuard(Arc<Activity>);

impl Activity {
    pub fn begin_call(self: &Arc<Self>) -> CallGuard {
        self.calls.fetch_add(1, Relaxed);
        CallGuard(self.clone())
    }

    /// Whether the connection has never carried a call.
    pub fn is_unused(&self) -> bool {
        self.last_answer().is_none() && self.calls.load(Relaxed) == 0
    }

    /// Whether the connection has no call in flight, and has answered none recently.
    pub fn is_idle(&self) -> bool {
        self.calls.load(Relaxed) == 0 && !self.is_busy()
    }

    fn is_busy(&self) -> bool {
        self.last_answer().is_some_and(|at| time::now() - at < BUSY_PERIOD)
    }

    fn last_answer(&self) -> Option<Instant> {
        let after = Some(self.answered.load(Relaxed)).filter(|&after| after > 0)?;
        Some(self.opened + Duration::from_micros(after))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.0.answered.store(time::micros(time::now() - self.0.opened).max(1), Relaxed);
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

pub struct ConnectionTable {
    open: Mutex<HashMap<u64, Arc<Activity>>>,
    next_id: AtomicU64,
    capacity: usize,
}

/// A connection's entry in the table. Dropping it removes the entry.
pub struct Registration {
    pub activity: Arc<Activity>,
    table: Arc<ConnectionTable>,
    id: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.table.open.lock().remove(&self.id);
    }
}

impl ConnectionTable {
    /// Raises the limit on open files as far as it may. If that is too low, the capacity is below `wanted`.
    pub fn new(wanted: usize) -> Arc<Self> {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let capacity = wanted.min((files - SPARE_DESCRIPTORS.min(files / 2)) as usize);
        if capacity < wanted {
            tracing::warn!(capacity, "the limit on open files is below --max-connections");
        }
        Arc::new(Self { open: Mutex::default(), next_id: AtomicU64::new(0), capacity })
    }

    pub fn len(&self) -> usize {
        self.open.lock().len()
    }

    /// Adds a connection, evicting another if necessary. None if the table is full of busy connections.
    pub fn register(self: &Arc<Self>, metrics: &Metrics) -> Option<Registration> {
        let mut open = self.open.lock();
        if open.len() >= self.capacity {
            // Never-answered connections go first, oldest first, so a flood of idle ones evicts only itself.
            let eviction_order = |activity: &Activity| (activity.last_answer(), activity.opened);
            let idlest = open
                .iter()
                .min_by_key(|(_, activity)| eviction_order(activity))
                .filter(|(_, activity)| !activity.is_busy());
            let Some(evicted) = idlest.map(|(id, _)| *id).and_then(|id| open.remove(&id)) else {
                metrics.shed(Shed::RefusedConnection);
                return None;
            };
            metrics.shed(Shed::EvictedConnection);
            evicted.evicted.notify_one();
        }
        let activity = Arc::new(Activity {
            opened: time::now(),
            answered: AtomicU64::new(0),
            calls: AtomicUsize::new(0),
            evicted: Notify::new(),
        });
        let id = self.next_id.fetch_add(1, Relaxed);
        open.insert(id, activity.clone());
        Some(Registration { activity, table: self.clone(), id })
    }
}
