//! Timelines of the workers' loads.

use super::*;
use crate::time;

struct Timeline {
    scaling: Scaling,
    now: Instant,
}

impl Timeline {
    fn new(bounds: RangeInclusive<usize>) -> Self {
        let now = time::now();
        Self { scaling: Scaling::new(bounds, now), now }
    }

    /// The first workers report these loads for so many milliseconds. Returns how many are then active.
    fn run(&mut self, millis: u32, loads: &[f64]) -> usize {
        for _ in 0..millis / 10 {
            self.now += REPORT_INTERVAL;
            for (worker, &load) in loads.iter().enumerate() {
                self.scaling.report(worker, load, self.now);
            }
        }
        self.scaling.active()
    }
}

#[test]
fn workers_are_added_at_once_and_given_up_after_a_while() {
    let mut timeline = Timeline::new(1..=6);
    assert_eq!(timeline.run(5_000, &[0.55]), 1);
    assert_eq!(timeline.run(10, &[1.0]), 2);
    assert_eq!(timeline.run(10, &[1.0, 1.0]), 4);
    assert_eq!(timeline.run(10, &[1.0; 4]), 6);
    assert_eq!(timeline.run(900, &[0.14; 6]), 6);
    assert_eq!(timeline.run(1_200, &[0.14; 6]), 2);
    assert_eq!(timeline.run(5_000, &[0.4, 0.4]), 2);
    assert_eq!(timeline.run(2_100, &[0.2, 0.2]), 1);
}

#[test]
fn a_high_load_that_lasts_adds_a_worker_and_a_brief_one_does_not() {
    let mut timeline = Timeline::new(1..=4);
    timeline.run(200, &[0.8]);
    assert_eq!(timeline.run(1_800, &[0.3]), 1);
    assert_eq!(timeline.run(1_000, &[0.8]), 2);
}

#[test]
fn the_least_number_of_workers_stays_active() {
    let mut timeline = Timeline::new(3..=4);
    assert_eq!(timeline.run(5_000, &[0.01]), 3);
    assert_eq!(timeline.scaling.deal(), 0);
    let dealt: Vec<_> = (0..4).map(|_| timeline.scaling.next_worker(true)).collect();
    assert_eq!(dealt, [0, 1, 2, 0]);
}

#[test]
fn an_uneven_load_is_dealt_out_again_and_takes_no_more_workers() {
    let mut timeline = Timeline::new(1..=8);
    assert_eq!(timeline.run(3_500, &[1.0, 0.05]), 2);
    assert_eq!(timeline.scaling.deal(), 4);
    timeline.run(5_000, &[0.55, 0.55]);
    assert_eq!(timeline.scaling.deal(), 4);
}
