//! The open connections, up to a number. At that number the idlest gives way to a new one.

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
const BUSY: Duration = Duration::from_secs(1);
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

/// A call in flight.
pub struct Busy(Arc<Activity>);

impl Activity {
    pub fn begin_call(self: &Arc<Self>) -> Busy {
        self.calls.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub fn is_unused(&self) -> bool {
        self.last_answer().is_none() && self.calls.load(Relaxed) == 0
    }

    pub fn is_quiet(&self) -> bool {
        self.calls.load(Relaxed) == 0 && !self.is_busy()
    }

    fn is_busy(&self) -> bool {
        self.last_answer().is_some_and(|at| time::now() - at < BUSY)
    }

    fn last_answer(&self) -> Option<Instant> {
        let after = Some(self.answered.load(Relaxed)).filter(|&after| after > 0)?;
        Some(self.opened + Duration::from_micros(after))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.answered.store(time::micros(time::now() - self.0.opened).max(1), Relaxed);
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

pub struct Roster {
    open: Mutex<HashMap<u64, Arc<Activity>>>,
    next_id: AtomicU64,
    capacity: usize,
}

/// A connection's entry, which goes when this does.
pub struct Seat {
    pub activity: Arc<Activity>,
    roster: Arc<Roster>,
    id: u64,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roster.open.lock().remove(&self.id);
    }
}

impl Roster {
    /// Holds fewer than `wanted` if the process may not open that many files.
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

    /// None if the roster is full of busy connections.
    pub fn seat(self: &Arc<Self>, metrics: &Metrics) -> Option<Seat> {
        let (mut open, now) = (self.open.lock(), time::now());
        if open.len() >= self.capacity {
            // Those that never had an answer go first, oldest first, so idlers push each other out.
            let worth = |one: &Activity| (one.last_answer(), one.opened);
            let idlest =
                open.iter().min_by_key(|(_, one)| worth(one)).filter(|(_, one)| !one.is_busy());
            let Some(evicted) = idlest.map(|(id, _)| *id).and_then(|id| open.remove(&id)) else {
                metrics.shed(Shed::RefusedConnection);
                return None;
            };
            metrics.shed(Shed::EvictedConnection);
            evicted.evicted.notify_one();
        }
        let activity = Arc::new(Activity {
            opened: now,
            answered: AtomicU64::new(0),
            calls: AtomicUsize::new(0),
            evicted: Notify::new(),
        });
        let id = self.next_id.fetch_add(1, Relaxed);
        open.insert(id, activity.clone());
        Some(Seat { activity, roster: self.clone(), id })
    }
}
