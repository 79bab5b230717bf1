//! A service with some workers, and one queue for them.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use fastrand::Rng;

use crate::time::Micros;

pub struct Service {
    /// If this is lowered, calls that are already being served still finish.
    pub workers: u64,
    /// The mean time to serve a call. Each takes from half to one and a half times this.
    service_time: Micros,
    /// The arrival time and reservation of each queued call.
    waiting: VecDeque<(Micros, String)>,
    at_work: BinaryHeap<Reverse<Answer>>,
    rng: Rng,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub at: Micros,
    pub latency: Micros,
    pub reservation: String,
}

impl Service {
    pub fn new(service_time: Micros) -> Self {
        Self {
            workers: 0,
            service_time,
            waiting: VecDeque::new(),
            at_work: BinaryHeap::new(),
            rng: Rng::with_seed(2),
        }
    }

    pub fn accept(&mut self, at: Micros, reservation: String) {
        self.waiting.push_back((at, reservation));
        self.start_work(at);
    }

    /// Returns the earliest answer that is due by the time `by`, and starts work on the next call.
    pub fn next_answer(&mut self, by: Micros) -> Option<Answer> {
        self.at_work.peek().filter(|Reverse(first)| first.at <= by)?;
        let Reverse(answer) = self.at_work.pop()?;
        self.start_work(answer.at);
        Some(answer)
    }

    fn start_work(&mut self, now: Micros) {
        while (self.at_work.len() as u64) < self.workers
            && let Some((came, reservation)) = self.waiting.pop_front()
        {
            let at = now + self.rng.u64(self.service_time / 2..=self.service_time * 3 / 2);
            self.at_work.push(Reverse(Answer { at, latency: at - came, reservation }));
        }
    }
}
