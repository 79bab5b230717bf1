//! Who has called most, been denied most and matched nothing, in the last minutes.

use std::{ops::AddAssign, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::heavy_hitters::{Caller, Counted, HeavyHitters, heaviest};
use crate::policy::Entry;

/// Each covers one [`Top::ROTATION`].
const GENERATIONS: usize = 5;
const SHOWN: usize = 50;

#[derive(Clone, Copy, Default, PartialEq)]
struct Counts {
    calls: u64,
    denied: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.denied += other.denied;
    }
}

/// The three lists of a report.
#[derive(Default)]
struct Lists<T> {
    busiest: T,
    denied: T,
    unmatched: T,
}

type Generation = Lists<HeavyHitters<Counts>>;

/// One thread's counts, newest generation first. Only a report or a rotation contends for them.
pub struct Tracker(Mutex<[Generation; GENERATIONS]>);

impl Tracker {
    pub fn matched(&self, caller: Caller, denied: bool, redact: bool) {
        let [newest, ..] = &mut *self.0.lock();
        newest.busiest.add(caller, Counts { calls: 1, denied: denied.into() }, |_| redact);
        if denied {
            newest.denied.add(caller, Counts { calls: 0, denied: 1 }, |_| redact);
        }
    }

    pub fn unmatched(&self, caller: Caller, is_secret: impl Fn(&Entry) -> bool) {
        let [newest, ..] = &mut *self.0.lock();
        newest.unmatched.add(caller, Counts { calls: 1, denied: 0 }, is_secret);
    }
}

/// Every thread's tracker.
#[derive(Default)]
pub struct Top(Mutex<Vec<Arc<Tracker>>>);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopReport {
    pub replicas: usize,
    /// At most; the oldest minute is dropped each minute.
    pub window_seconds: u64,
    pub denied: Vec<TopCaller>,
    pub busiest: Vec<TopCaller>,
    pub unmatched: Vec<TopCaller>,
}

#[derive(Serialize, Deserialize)]
pub struct TopCaller {
    pub domain: String,
    pub descriptor: String,
    pub calls: u64,
    pub denied: u64,
}

impl Top {
    pub const ROTATION: Duration = Duration::from_secs(60);

    /// A tracker for one more thread, with room for `size` callers in each list. None if that is 0.
    pub fn tracker(&self, size: usize) -> Option<Arc<Tracker>> {
        if size == 0 {
            return None;
        }
        let list = || HeavyHitters::new(size);
        let generation = |_| Lists { busiest: list(), denied: list(), unmatched: list() };
        let tracker = Arc::new(Tracker(Mutex::new(std::array::from_fn(generation))));
        self.0.lock().push(tracker.clone());
        Some(tracker)
    }

    /// Empties the oldest generation, and makes it the newest.
    pub fn rotate(&self) {
        for tracker in self.0.lock().iter() {
            let mut generations = tracker.0.lock();
            generations.rotate_right(1);
            let [newest, ..] = &mut *generations;
            newest.busiest.clear();
            newest.denied.clear();
            newest.unmatched.clear();
        }
    }

    pub fn report(&self) -> TopReport {
        let trackers = self.0.lock().clone();
        let mut all = Lists::<Vec<_>>::default();
        for tracker in &trackers {
            for age in 0..GENERATIONS {
                // Locked for one list at a time, so that the thread's calls wait only briefly.
                all.busiest.extend(tracker.0.lock()[age].busiest.iter().cloned());
                all.denied.extend(tracker.0.lock()[age].denied.iter().cloned());
                all.unmatched.extend(tracker.0.lock()[age].unmatched.iter().cloned());
            }
        }
        TopReport::rank(1, all)
    }
}

impl TopReport {
    /// One report from those of several replicas.
    pub fn merge(reports: Vec<Self>) -> Self {
        let replicas = reports.len();
        let mut all = Lists::<Vec<_>>::default();
        for report in reports {
            all.busiest.extend(report.busiest.into_iter().map(Counted::from));
            all.denied.extend(report.denied.into_iter().map(Counted::from));
            all.unmatched.extend(report.unmatched.into_iter().map(Counted::from));
        }
        Self::rank(replicas, all)
    }

    fn rank(replicas: usize, lists: Lists<Vec<Counted<Counts>>>) -> Self {
        let busiest = heaviest(lists.busiest, usize::MAX, |counts| counts.calls);
        let mut denied = heaviest(lists.denied, SHOWN, |counts| counts.denied);
        let unmatched = heaviest(lists.unmatched, SHOWN, |counts| counts.calls);
        // That list counts only denials, so a caller's calls come from the busiest, if it is there.
        for Counted { domain, descriptor, counts } in &mut denied {
            let same = busiest
                .iter()
                .find(|busy| busy.domain == *domain && busy.descriptor == *descriptor);
            let calls = same.map_or(0, |busy| busy.counts.calls);
            counts.calls = calls.max(counts.calls).max(counts.denied);
        }
        let shown = |list: Vec<Counted<Counts>>| {
            list.into_iter().take(SHOWN).map(TopCaller::from).collect()
        };
        Self {
            replicas,
            window_seconds: GENERATIONS as u64 * Top::ROTATION.as_secs(),
            denied: shown(denied),
            busiest: shown(busiest),
            unmatched: shown(unmatched),
        }
    }
}

impl From<TopCaller> for Counted<Counts> {
    fn from(TopCaller { domain, descriptor, calls, denied }: TopCaller) -> Self {
        Self { domain, descriptor, counts: Counts { calls, denied } }
    }
}

impl From<Counted<Counts>> for TopCaller {
    fn from(Counted { domain, descriptor, counts }: Counted<Counts>) -> Self {
        Self { domain, descriptor, calls: counts.calls, denied: counts.denied }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::entries;

    #[test]
    fn threads_are_summed_and_old_minutes_go() {
        let top = Top::default();
        let entries = entries("k=v");
        for denied in [false, true] {
            top.tracker(8).unwrap().matched(
                Caller { domain: b"d", entries: &entries },
                denied,
                false,
            );
        }
        for _ in 0..GENERATIONS {
            assert!(matches!(top.report().denied[..], [TopCaller { calls: 2, denied: 1, .. }]));
            top.rotate();
        }
        assert!(top.report().busiest.is_empty());
    }
}
