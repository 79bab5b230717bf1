//! Who has called most, been denied most and matched nothing, in the last minutes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tally::{Tallied, Tally, Who, heaviest};
use crate::policy::Entry;

const GENERATIONS: usize = 5;
const SHOWN: usize = 50;

#[derive(Clone, Copy)]
enum List {
    Busiest,
    Denied,
    Unmatched,
}

/// One thread's tallies, newest generation first. Only a report or a rotation contends for them.
pub struct Tracker(Mutex<[[Tally; 3]; GENERATIONS]>);

impl Tracker {
    pub fn matched(&self, who: Who, denied: bool, redact: bool) {
        let newest = &mut self.0.lock()[0];
        newest[List::Busiest as usize].add(who, [1, denied.into()], |_| redact);
        if denied {
            newest[List::Denied as usize].add(who, [0, 1], |_| redact);
        }
    }

    pub fn unmatched(&self, who: Who, is_secret: impl Fn(&Entry) -> bool) {
        self.0.lock()[0][List::Unmatched as usize].add(who, [1, 0], is_secret);
    }
}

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

    /// `size` is how many callers each of its lists has room for.
    pub fn tracker(&self, size: usize) -> Option<Arc<Tracker>> {
        let make =
            || Tracker(Mutex::new([(); GENERATIONS].map(|()| [(); 3].map(|()| Tally::new(size)))));
        (size > 0).then(|| Arc::new(make())).inspect(|tracker| self.0.lock().push(tracker.clone()))
    }

    pub fn rotate(&self) {
        for tracker in self.0.lock().iter() {
            let mut generations = tracker.0.lock();
            generations.rotate_right(1);
            generations[0].iter_mut().for_each(Tally::clear);
        }
    }

    pub fn report(&self) -> TopReport {
        let trackers = self.0.lock().clone();
        let list = |list: List| -> Vec<Tallied> {
            let generations =
                trackers.iter().flat_map(|one| (0..GENERATIONS).map(move |age| (one, age)));
            generations
                .flat_map(|(one, age)| {
                    one.0.lock()[age][list as usize].iter().cloned().collect::<Vec<_>>()
                })
                .collect()
        };
        TopReport::of(1, [List::Denied, List::Busiest, List::Unmatched].map(list))
    }
}

impl TopReport {
    pub fn merge(reports: Vec<Self>) -> Self {
        let (replicas, mut lists) = (reports.len(), [(); 3].map(|()| Vec::new()));
        let tallied = |one: TopCaller| Tallied {
            domain: one.domain,
            descriptor: one.descriptor,
            counts: [one.calls, one.denied],
        };
        for Self { denied, busiest, unmatched, .. } in reports {
            for (all, own) in lists.iter_mut().zip([denied, busiest, unmatched]) {
                all.extend(own.into_iter().map(tallied));
            }
        }
        Self::of(replicas, lists)
    }

    fn of(replicas: usize, [denied, busiest, unmatched]: [Vec<Tallied>; 3]) -> Self {
        let busiest = heaviest(busiest, usize::MAX, |counts| counts[0]);
        let calls_of = |own: &Tallied| {
            let same = busiest
                .iter()
                .find(|one| (&one.domain, &one.descriptor) == (&own.domain, &own.descriptor));
            same.map_or(0, |one| one.counts[0]).max(own.counts[0]).max(own.counts[1])
        };
        let caller = |calls, one: &Tallied| TopCaller {
            domain: one.domain.clone(),
            descriptor: one.descriptor.clone(),
            calls,
            denied: one.counts[1],
        };
        let as_counted = |one: &Tallied| caller(one.counts[0], one);
        Self {
            replicas,
            window_seconds: GENERATIONS as u64 * Top::ROTATION.as_secs(),
            denied: heaviest(denied, SHOWN, |counts| counts[1])
                .iter()
                .map(|one| caller(calls_of(one), one))
                .collect(),
            busiest: busiest.iter().take(SHOWN).map(as_counted).collect(),
            unmatched: heaviest(unmatched, SHOWN, |counts| counts[0])
                .iter()
                .map(as_counted)
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::entries;

    #[test]
    fn threads_are_summed_and_old_minutes_go() {
        let (top, entries) = (Top::default(), entries("k=v"));
        for denied in [false, true] {
            top.tracker(8).unwrap().matched(Who { domain: b"d", entries: &entries }, denied, false);
        }
        for _ in 0..GENERATIONS {
            assert!(matches!(top.report().denied[..], [TopCaller { calls: 2, denied: 1, .. }]));
            top.rotate();
        }
        assert!(top.report().busiest.is_empty());
    }
}
