//! Sorts arrivals by time. An access log is written as requests end, so its start times are out of order.

use std::collections::VecDeque;

use super::Arrival;
use crate::time::{MINUTE, Micros};

const MAX_LATENESS: Micros = 5 * MINUTE;
const MAX_WAITING: usize = 50_000;
const MAX_WAITING_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Reorder {
    waiting: VecDeque<Arrival>,
    waiting_bytes: usize,
    released: Micros,
}

impl Reorder {
    /// Adds an arrival. Returns false if it is too late to be sorted in, and so will be replayed late.
    pub fn push(&mut self, mut arrival: Arrival) -> bool {
        let in_time = arrival.at >= self.released;
        arrival.at = arrival.at.max(self.released);
        self.waiting_bytes += arrival.bytes();
        match self.waiting.back() {
            Some(last) if last.at > arrival.at => {
                self.waiting
                    .insert(self.waiting.partition_point(|other| other.at <= arrival.at), arrival);
            }
            _ => self.waiting.push_back(arrival),
        }
        in_time
    }

    /// The earliest arrival, once no earlier one is expected.
    pub fn pop(&mut self) -> Option<Arrival> {
        // Compare with the median, so that one stray time far in the future does not flush all the others.
        let middle = self.waiting.get(self.waiting.len() / 2)?.at;
        let is_full = self.waiting.len() > MAX_WAITING || self.waiting_bytes > MAX_WAITING_BYTES;
        let first =
            self.waiting.pop_front_if(|first| is_full || first.at + MAX_LATENESS < middle)?;
        self.waiting_bytes -= first.bytes();
        self.released = first.at;
        Some(first)
    }

    pub fn into_rest(self) -> impl Iterator<Item = Arrival> {
        self.waiting.into_iter()
    }
}
