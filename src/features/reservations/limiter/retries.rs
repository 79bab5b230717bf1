//! Queues of reservation writes that a store has not confirmed, one for each store and partition.

use std::{collections::VecDeque, hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, HashSet, quality::RandomState};
use parking_lot::Mutex;

use super::update::{Kind, Update};
use crate::{proto::v1::StoredSettle, store::StoreId, time::Micros};

pub enum Work {
    Update(Update),
    /// A settle of a release 0.2 reservation that could not be migrated yet.
    LegacySettle {
        key: [u8; 16],
        partition: u8,
        settle: Arc<StoredSettle>,
    },
}

pub struct Retry {
    pub work: Work,
    /// When to give up, on the store's clock.
    pub until: Micros,
}

/// The retry queues, which all threads share.
pub struct Retries {
    table: Mutex<Table>,
    capacity: usize,
}

#[derive(Default)]
struct Table {
    queues: HashMap<(StoreId, u8), VecDeque<(u64, Retry)>>,
    /// A digest of each queued write, so that a caller's repeats of a settle take no more room.
    digests: HashSet<u64>,
    hasher: RandomState,
}

impl Work {
    pub fn place(&self) -> (StoreId, u8) {
        match self {
            Self::Update(update) => (update.store, update.key.partition),
            Self::LegacySettle { partition, .. } => (StoreId::DEFAULT, *partition),
        }
    }

    fn digest(&self, hasher: &RandomState) -> u64 {
        let of_settle = |settle: &StoredSettle| {
            let amounts =
                settle.amounts.iter().fold(0, |all, amount| all ^ hasher.hash_one(amount));
            hasher.hash_one((settle.cost, amounts))
        };
        match self {
            Self::Update(Update { key, secret, kind: Kind::Settle(settle), .. }) => {
                hasher.hash_one((key, secret, of_settle(settle)))
            }
            Self::Update(Update { key, secret, kind, .. }) => {
                hasher.hash_one((key, secret, std::mem::discriminant(kind)))
            }
            Self::LegacySettle { key, settle, .. } => hasher.hash_one((key, of_settle(settle))),
        }
    }
}

impl Retries {
    pub fn new(capacity: usize) -> Self {
        Self { table: Mutex::default(), capacity }
    }

    pub fn len(&self) -> usize {
        self.table.lock().digests.len()
    }

    /// Queues a retry, or returns it if there is no room.
    pub(super) fn push(&self, retry: Retry) -> Result<(), Retry> {
        let table = &mut *self.table.lock();
        let digest = retry.work.digest(&table.hasher);
        if table.digests.len() >= self.capacity && !table.digests.contains(&digest) {
            return Err(retry);
        }
        if table.digests.insert(digest) {
            table.queues.entry(retry.work.place()).or_default().push_back((digest, retry));
        }
        Ok(())
    }

    pub(super) fn partitions(&self, store: StoreId) -> Vec<u8> {
        let table = self.table.lock();
        table
            .queues
            .keys()
            .filter(|(id, _)| *id == store)
            .map(|(_, partition)| *partition)
            .collect()
    }

    pub(super) fn len_of(&self, store: StoreId, partition: u8) -> usize {
        self.table.lock().queues.get(&(store, partition)).map_or(0, VecDeque::len)
    }

    /// Takes up to `most` retries from the front of a queue.
    pub(super) fn take(&self, store: StoreId, partition: u8, most: usize) -> Vec<Retry> {
        self.take_while((store, partition), |count, _| count < most)
    }

    pub(super) fn take_expired(&self, store: StoreId, partition: u8, now: Micros) -> Vec<Retry> {
        self.take_while((store, partition), |_, retry| retry.until <= now)
    }

    pub(super) fn take_all(&self) -> Vec<Retry> {
        let table = std::mem::take(&mut *self.table.lock());
        table.queues.into_values().flatten().map(|(_, retry)| retry).collect()
    }

    /// `is_wanted` is told how many have been taken so far.
    fn take_while(
        &self,
        place: (StoreId, u8),
        is_wanted: impl Fn(usize, &Retry) -> bool,
    ) -> Vec<Retry> {
        let (table, mut taken) = (&mut *self.table.lock(), Vec::new());
        let Some(queue) = table.queues.get_mut(&place) else { return taken };
        while let Some((digest, retry)) =
            queue.pop_front_if(|(_, retry)| is_wanted(taken.len(), retry))
        {
            table.digests.remove(&digest);
            taken.push(retry);
        }
        if queue.is_empty() {
            table.queues.remove(&place);
        }
        taken
    }
}
