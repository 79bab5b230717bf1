//! Tracks the top callers of the last few minutes, such as the busiest and the most denied.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    heavy_hitters::{Caller, HeavyHitters},
    top_report::{CallerCounts, LISTS, List, TopReport},
};

/// How many generations of counts are kept. Each covers one [`Top::ROTATION`].
pub(super) const GENERATIONS: usize = 5;

/// One rotation's counts, indexed by [`List`]. A list takes memory only once it has a caller.
type Generation = [Option<HeavyHitters<CallerCounts>>; LISTS];

/// One thread's counts.
pub struct Tracker {
    /// Newest first. Only a report or a rotation contends for them.
    generations: Mutex<[Generation; GENERATIONS]>,
    size: usize,
}

impl Tracker {
    pub fn add(
        &self,
        list: List,
        caller: Caller,
        counts: CallerCounts,
        is_secret: impl Fn(&[u8]) -> bool,
    ) {
        let [newest, ..] = &mut *self.generations.lock();
        let hitters = newest[list as usize].get_or_insert_with(|| HeavyHitters::new(self.size));
        hitters.add(caller, counts, is_secret);
    }
}

/// Every thread's tracker.
#[derive(Default)]
pub struct Top(Mutex<Vec<Arc<Tracker>>>);

impl Top {
    pub const ROTATION: Duration = Duration::from_secs(60);

    /// A tracker for one more thread, with room for `size` callers in each list. None if that is 0.
    pub fn tracker(&self, size: usize) -> Option<Arc<Tracker>> {
        let tracker = (size > 0).then(|| Arc::new(Tracker { generations: Mutex::default(), size }));
        self.0.lock().extend(tracker.clone());
        tracker
    }

    /// Drops the oldest generation, and begins a new one.
    pub fn rotate(&self) {
        for tracker in self.0.lock().iter() {
            let mut generations = tracker.generations.lock();
            generations.rotate_right(1);
            let oldest = std::mem::take(&mut generations[0]);
            // Unlock before freeing the oldest generation, so that the thread's calls do not wait for that.
            drop((generations, oldest));
        }
    }

    /// Returns every tracked caller, summed over the threads and generations. The lists are not ranked yet.
    pub fn unranked(&self) -> TopReport {
        let window_seconds = GENERATIONS as u64 * Self::ROTATION.as_secs();
        let mut report = TopReport { replicas: 1, window_seconds, ..TopReport::default() };
        let trackers = self.0.lock().clone();
        for (index, list) in report.lists().into_iter().take(LISTS).enumerate() {
            for (tracker, age) in
                trackers.iter().flat_map(|tracker| (0..GENERATIONS).map(move |age| (tracker, age)))
            {
                // Locked for one list at a time, so that the thread's calls wait only briefly.
                let generations = tracker.generations.lock();
                list.extend(generations[age][index].iter().flat_map(HeavyHitters::iter).cloned());
            }
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{policy::testing::entries, telemetry::Standing};

    #[test]
    fn threads_are_summed_the_latest_standing_wins_and_old_minutes_go() {
        let (top, entries) = (Top::default(), entries("k=v"));
        let caller = Caller { domain: b"d", entries: &entries };
        let standing = |at| Some(Standing { at, blocked_until: 9 - at, share: None });
        for (at, list) in
            [(2, List::Denied), (3, List::Denied), (1, List::Denied), (4, List::Waived)]
        {
            let (tracker, counts) = (
                top.tracker(8).unwrap(),
                CallerCounts { calls: 1, denied: 1, standing: standing(at), last_denial: None },
            );
            tracker.add(list, caller, counts.clone(), |_| false);
            tracker.add(List::Busiest, caller, counts, |_| false);
        }
        for _ in 0..GENERATIONS {
            let counts: Vec<_> =
                top.unranked().ranked().denied.into_iter().map(|caller| caller.counts).collect();
            assert_eq!(
                counts,
                [CallerCounts { calls: 4, denied: 3, standing: standing(3), last_denial: None }]
            );
            top.rotate();
        }
        assert!(top.unranked().ranked().busiest.is_empty());
    }
}
