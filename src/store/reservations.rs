//! What is kept for each open reservation: bytes that the limiter wrote, until `hold` ends.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::{Failure, Store};
use crate::time::{Instant, Micros};

const EVICTION_SAMPLE: usize = 8;

/// A digest of the reservation's id, which is a secret.
pub type ReservationKey = [u8; 16];

#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// Removes it, so that nobody else gets it.
    Settle,
    Renew,
}

/// How long ago it was opened or renewed, and its contents.
pub type Claimed = Option<(Micros, Vec<u8>)>;

impl Store {
    pub async fn reserve(
        &self,
        key: ReservationKey,
        hold: Micros,
        contents: Vec<u8>,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        match self {
            Self::Memory(store) => store.reservations.open(key, hold, contents, store.now()),
            Self::Redis(store) => store.reserve(key, hold, &contents, deadline).await?,
        }
        Ok(())
    }

    pub async fn claim(&self, key: ReservationKey, claim: Claim) -> Result<Claimed, Failure> {
        match self {
            Self::Memory(store) => Ok(store.reservations.claim(key, claim, store.now())),
            Self::Redis(store) => store.claim(key, claim).await,
        }
    }
}

pub(super) struct MemoryReservations {
    open: Mutex<IndexMap<ReservationKey, Reservation, RandomState>>,
    capacity: usize,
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
    pub fn new(capacity: usize) -> Self {
        Self { open: Mutex::default(), capacity }
    }

    /// When it is full, the one of a sample that ends first gives way.
    fn open(&self, key: ReservationKey, hold: Micros, contents: Vec<u8>, now: Micros) {
        let mut open = self.open.lock();
        if open.len() >= self.capacity {
            let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..open.len()));
            let first = sample.min_by_key(|&index| open[index].end()).unwrap_or(0);
            open.swap_remove_index(first);
        }
        open.insert(key, Reservation { since: now, hold, contents });
    }

    fn claim(&self, key: ReservationKey, claim: Claim, now: Micros) -> Claimed {
        let mut open = self.open.lock();
        let found = open.get_mut(&key).filter(|found| now < found.end())?;
        let claimed = (now.saturating_sub(found.since), found.contents.clone());
        found.since = now;
        if claim == Claim::Settle {
            open.swap_remove(&key);
        }
        Some(claimed)
    }

    /// A little at a time, so that calls are not held up.
    pub fn sweep(&self, now: Micros) {
        let mut index = self.open.lock().len();
        while index > 0 {
            let (mut open, stop) = (self.open.lock(), index.saturating_sub(4096));
            for index in (stop..index.min(open.len())).rev() {
                if open[index].end() <= now {
                    open.swap_remove_index(index);
                }
            }
            index = stop;
        }
    }

    pub fn len(&self) -> usize {
        self.open.lock().len()
    }
}
