//! Open reservations in this process's memory, up to a fixed number of them.

use async_trait::async_trait;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::{
    store::{Claim, Claimed, Failure, Item, Opened, ReservationKey, ReservationStore},
    time::{Clock, Micros},
};

const EVICTION_SAMPLE: usize = 8;
const SWEPT_AT_ONCE: usize = 4096;

pub struct MemoryReservations {
    open: Mutex<IndexMap<ReservationKey, Reservation, RandomState>>,
    capacity: usize,
    clock: Clock,
}

struct Reservation {
    since: Micros,
    hold: Micros,
    contents: Vec<u8>,
}

impl Reservation {
    fn end(&self) -> Micros {
        self.since + self.hold
    }
}

impl MemoryReservations {
    pub fn new(capacity: usize, clock: Clock) -> Self {
        Self { open: Mutex::default(), capacity, clock }
    }

    /// When it is full, the one of a sample that ends first gives way.
    pub fn open_now(&self, key: ReservationKey, hold: Micros, contents: Vec<u8>) -> Opened {
        let (mut open, now) = (self.open.lock(), self.clock.now());
        let mut evicted = false;
        if open.len() >= self.capacity {
            let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..open.len()));
            let first = sample.min_by_key(|&index| open[index].end()).unwrap_or(0);
            evicted = open.swap_remove_index(first).is_some_and(|(_, gone)| now < gone.end());
        }
        open.insert(key, Reservation { since: now, hold, contents });
        Opened { evicted }
    }

    pub fn claim_now(&self, key: ReservationKey, claim: Claim) -> Option<Claimed> {
        let (mut open, now) = (self.open.lock(), self.clock.now());
        let found = open.get_mut(&key).filter(|found| now < found.end())?;
        let claimed = Claimed {
            age: now.saturating_sub(found.since),
            contents: found.contents.clone(),
            amended: None,
        };
        found.since = now;
        if claim != Claim::Renew {
            open.swap_remove(&key);
        }
        Some(claimed)
    }

    /// Drops those that have ended, a few at a time so that calls are not held up.
    pub fn sweep(&self) {
        let (mut index, now) = (self.len(), self.clock.now());
        while index > 0 {
            let (mut open, stop) = (self.open.lock(), index.saturating_sub(SWEPT_AT_ONCE));
            for index in (stop..index.min(open.len())).rev() {
                if open[index].end() <= now {
                    open.swap_remove_index(index);
                }
            }
            index = stop;
        }
        let mut open = self.open.lock();
        let room = 4 * open.len();
        open.shrink_to(room);
    }

    pub fn len(&self) -> usize {
        self.open.lock().len()
    }
}

#[async_trait]
impl ReservationStore for MemoryReservations {
    fn can_open(&self, _: ReservationKey) -> bool {
        true
    }

    fn partitions_beside(&self, _: &Item) -> u128 {
        0
    }

    async fn open(
        &self,
        key: ReservationKey,
        hold: Micros,
        contents: &[u8],
    ) -> Result<Opened, Failure> {
        Ok(self.open_now(key, hold, contents.into()))
    }

    async fn claim(&self, key: ReservationKey, claim: Claim) -> Result<Option<Claimed>, Failure> {
        Ok(self.claim_now(key, claim))
    }
}
