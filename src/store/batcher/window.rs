//! Decides how many batches may be in flight on one connection, from its round-trip times.
//!
//! The shortest round trip is the network's, and the rest of a round trip is time spent queueing at the
//! server. Batches are spaced by that queueing time. So a distant, idle server gets each call at once, and a
//! near or busy one gets one large batch at a time.

use std::time::Duration;

use super::Room;

/// Batches are never spaced closer than this, since each one costs the server about as much as ten calls.
const LEAST_SPACING: Duration = Duration::from_micros(100);
const MAX_SIZE: usize = 32;
/// The server's own work adds little to the round trip of a batch with this many requests.
const SMALL_BATCH: usize = 4;

#[derive(Default)]
pub struct Window {
    /// None until the first reply.
    network: Option<Duration>,
    /// A moving average.
    queueing: Duration,
    batches: usize,
    requests: usize,
}

impl Window {
    /// Batches can outnumber the window's size while they grow to suit a rising load.
    pub const MOST_BATCHES: usize = 4 * MAX_SIZE;

    pub fn note_sent(&mut self, requests: usize) {
        self.batches += 1;
        self.requests += requests;
    }

    /// `was_alone` says that nothing else was in flight when the batch was sent.
    pub fn note_answered(&mut self, requests: usize, was_alone: bool, round_trip: Duration) {
        self.batches -= 1;
        self.requests -= requests;
        let mut network = self.network.map_or(round_trip, |network| network.min(round_trip));
        if was_alone && requests <= SMALL_BATCH {
            // The route may have become longer.
            network += (round_trip - network) / 64;
        }
        self.queueing = (7 * self.queueing + (round_trip - network)) / 8;
        self.network = Some(network);
    }

    /// `oldest` gives how long the oldest batch has been in flight.
    pub fn room(&self, oldest: impl FnOnce() -> Duration) -> Room {
        if self.batches == 0 {
            return Room::Idle;
        }
        let network = self.network.unwrap_or_default();
        let spacing = self.queueing.max(LEAST_SPACING);
        let size = MAX_SIZE.min((network.as_micros() / spacing.as_micros()) as usize);
        // If the server has failed, every call in flight is in doubt. So nothing follows an overdue batch.
        if size < 2 || self.batches >= 4 * size || oldest() > 2 * (network + self.queueing) {
            return Room::Full;
        }
        // Batches of equal size leave at equal intervals, which needs no timer.
        Room::ForBatchOf(self.requests.div_ceil(size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a window that has seen these round trips, in microseconds, of batches of `requests`.
    fn after(round_trips: impl IntoIterator<Item = u64>, requests: usize) -> Window {
        let mut window = Window::default();
        for micros in round_trips {
            window.note_sent(requests);
            window.note_answered(requests, true, Duration::from_micros(micros));
        }
        window
    }

    fn room_behind(mut window: Window, batches: &[usize]) -> Room {
        batches.iter().for_each(|&requests| window.note_sent(requests));
        window.room(|| Duration::ZERO)
    }

    #[test]
    fn a_near_or_unknown_server_gets_one_batch_at_a_time() {
        assert_eq!(room_behind(after([], 1), &[]), Room::Idle);
        assert_eq!(room_behind(after([], 1), &[1]), Room::Full);
        assert_eq!(room_behind(after([80; 100], 1), &[1]), Room::Full);
    }

    #[test]
    fn a_distant_server_gets_lone_calls_at_once_and_a_heavy_load_in_equal_batches() {
        let distant = || after([2_000; 10], 1);
        assert_eq!(room_behind(distant(), &[1; 19]), Room::ForBatchOf(1));
        assert_eq!(room_behind(distant(), &[10; 20]), Room::ForBatchOf(10));
        assert_eq!(room_behind(distant(), &[1; 80]), Room::Full);
    }

    #[test]
    fn a_busy_server_gets_fewer_and_larger_batches() {
        let queueing_for =
            |micros: u64| after([2_000].into_iter().chain([2_000 + micros; 200]), 50);
        assert_eq!(room_behind(queueing_for(490), &[50; 4]), Room::ForBatchOf(50));
        assert_eq!(room_behind(queueing_for(1_500), &[50]), Room::Full);
        let near_and_busy = after([60].into_iter().chain([5_000; 1_000]), 50);
        assert_eq!(room_behind(near_and_busy, &[50]), Room::Full);
    }

    #[test]
    fn a_route_that_has_become_longer_is_noticed() {
        let moved = after([60].into_iter().chain([5_000; 300]), 1);
        assert_eq!(room_behind(moved, &[1; 10]), Room::ForBatchOf(1));
    }

    #[test]
    fn nothing_follows_an_overdue_batch() {
        let mut window = after([2_000; 10], 1);
        window.note_sent(1);
        assert_eq!(window.room(|| Duration::from_micros(4_000)), Room::ForBatchOf(1));
        assert_eq!(window.room(|| Duration::from_micros(4_001)), Room::Full);
    }
}
