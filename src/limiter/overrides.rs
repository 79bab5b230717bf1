//! This replica's copy of the operators' overrides, so that a decision needs no trip to read one.
//! They are kept in the default store. While it is away, those last seen stay in force,
//! and if it comes back empty they are put back.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::{
    chain::Stores,
    grants::{self, Grant},
};
use crate::{
    background::Upkeep,
    policy::BudgetKey,
    store::{
        Allowance, Change, Edit, Edited, Failure, News, OverrideStore, Page, Position, StoreId,
        StoredOverride,
    },
    time::Micros,
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

const RESTORED_AT_ONCE: usize = 200;
/// Past this an override is kept, and put back, without its description.
const DESCRIPTION_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Table {
    copy: RwLock<Copies>,
    /// Spares a policy without overrides the lock.
    any: AtomicBool,
    any_grants: AtomicBool,
    /// Held while catching up.
    position: tokio::sync::Mutex<Position>,
    /// This replica's own edits, by which its copy is ahead of `position`.
    unfollowed_edits: AtomicU64,
}

#[derive(Default)]
struct Copies {
    by_key: HashMap<u128, Kept>,
    grants: grants::Index,
    description_bytes: usize,
}

struct Kept {
    allowance: Allowance,
    description: Box<[u8]>,
}

impl Copies {
    fn set(&mut self, key: u128, allowance: Allowance, description: &[u8]) {
        self.remove(key);
        let fits = self.description_bytes + description.len() <= DESCRIPTION_BYTES;
        let description = if fits { description } else { &[] };
        self.description_bytes += description.len();
        self.grants.add(key);
        self.by_key.insert(key, Kept { allowance, description: description.into() });
    }

    fn remove(&mut self, key: u128) {
        self.grants.remove(key);
        self.description_bytes -= self.by_key.remove(&key).map_or(0, |kept| kept.description.len());
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Set(stored) => self.set(stored.key, stored.allowance, &stored.description),
            Change::Removed(key) => self.remove(key),
        }
    }
}

impl Table {
    pub fn len(&self) -> usize {
        self.copy.read().by_key.len()
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Copies) -> T) -> T {
        let mut copy = self.copy.write();
        let outcome = edit(&mut copy);
        self.any.store(!copy.by_key.is_empty(), Relaxed);
        self.any_grants.store(!copy.grants.is_empty(), Relaxed);
        outcome
    }
}

pub struct Overrides {
    pub(super) table: Arc<Table>,
    pub(super) stores: Arc<Stores>,
}

impl Overrides {
    fn store(&self) -> &dyn OverrideStore {
        self.stores.get(StoreId::DEFAULT).overrides()
    }

    /// The time by which overrides expire.
    pub fn now(&self) -> Micros {
        self.stores.get(StoreId::DEFAULT).now()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.table.any.load(Relaxed)
    }

    pub fn get(&self, key: u128) -> Option<u64> {
        let found = self.table.copy.read().by_key.get(&key)?.allowance;
        (self.now() < found.expires).then_some(found.limit)
    }

    /// Whether it is in force or not.
    pub fn grant(&self, key: u128) -> Option<Grant> {
        self.table.copy.read().by_key.get(&key).map(|kept| Grant::stored_as(kept.allowance))
    }

    /// Counts those that are only remembered too.
    pub fn grants_to(&self, budget: BudgetKey) -> usize {
        self.table.copy.read().grants.keys_of(budget).len()
    }

    /// The sum of a budget's grants that are in force.
    pub(super) fn granted(&self, budget: BudgetKey) -> u64 {
        if !self.table.any_grants.load(Relaxed) {
            return 0;
        }
        let (copy, now) = (self.table.copy.read(), self.now());
        let kept = copy.grants.keys_of(budget).iter().filter_map(|key| copy.by_key.get(key));
        let grants = kept.map(|kept| Grant::stored_as(kept.allowance));
        grants
            .filter(|grant| now < grant.ends)
            .map(|grant| grant.amount)
            .fold(0, u64::saturating_add)
    }

    /// In force here at once, and elsewhere when each replica next looks.
    pub async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let edited = self.store().edit(key, edit).await?;
        self.table.edit(|all| match (edit, &edited) {
            (_, Edited::NoRoom) | (Edit::Expire(_), Edited::WasAbsent) => {}
            (Edit::Set(allowance, description), _) => all.set(key, allowance, description),
            (Edit::Remove | Edit::Expire(_), _) => all.remove(key),
        });
        self.table.unfollowed_edits.fetch_add(1, Relaxed);
        // The first override makes the epoch, which this replica must know to see it lost.
        if self.table.position.try_lock().is_ok_and(|position| position.epoch.is_none()) {
            self.catch_up().await.ok();
        }
        Ok(edited)
    }

    /// Locks the table for one at a time, since decisions wait for it.
    pub fn copies(&self) -> impl Iterator<Item = StoredOverride> {
        let keys: Vec<_> = self.table.copy.read().by_key.keys().copied().collect();
        keys.into_iter().filter_map(|key| self.copy_of(key))
    }

    fn copy_of(&self, key: u128) -> Option<StoredOverride> {
        let copy = self.table.copy.read();
        let Kept { allowance, description } = copy.by_key.get(&key)?;
        Some(StoredOverride { key, allowance: *allowance, description: description.to_vec() })
    }

    pub async fn page(&self, cursor: u128) -> Result<Page, Failure> {
        self.store().page(cursor).await
    }

    pub(super) async fn start_upkeep(self: &Arc<Self>, upkeep: &mut Upkeep) {
        self.catch_up().await.ok();
        upkeep.every(FOLLOW_INTERVAL, self, |own| async move { own.catch_up().await });
        upkeep.every(EXPIRY_INTERVAL, self, |own| async move { own.expire().await });
    }

    /// Gives how many times it had to read them all.
    pub async fn catch_up(&self) -> Result<usize, Failure> {
        let (mut position, mut rereads) = (self.table.position.lock().await, 0);
        let own_edits = self.table.unfollowed_edits.load(Relaxed);
        loop {
            let news = self.store().news(*position).await;
            // Behind a proxy, a failure is the only sign of a restart.
            *position = match news.inspect_err(|_| position.connection = u64::MAX)? {
                News::Nothing => {
                    self.table.unfollowed_edits.fetch_sub(own_edits, Relaxed);
                    return Ok(rereads);
                }
                News::Changes(changes, reached) => {
                    self.table
                        .edit(|copy| changes.into_iter().for_each(|change| copy.apply(change)));
                    *position = reached;
                    continue;
                }
                News::Lost(reached) => {
                    self.stores.saw_loss(StoreId::DEFAULT).await;
                    if reached.epoch != position.epoch {
                        self.restore(Position {
                            version: position.version + own_edits,
                            ..*position
                        })
                        .await?;
                    }
                    self.reread().await.map(|()| reached)?
                }
                News::TooMany(reached) => self.reread().await.map(|()| reached)?,
            };
            rereads += 1;
        }
    }

    async fn reread(&self) -> Result<(), Failure> {
        let (mut read, mut cursor) = (Copies::default(), Some(0));
        while let Some(at) = cursor {
            let page = self.page(at).await?;
            page.overrides.into_iter().for_each(|stored| read.apply(Change::Set(stored)));
            cursor = page.next;
        }
        // Dropped outside the lock, which decisions wait for.
        drop(self.table.edit(|copy| std::mem::replace(copy, read)));
        Ok(())
    }

    async fn restore(&self, lost: Position) -> Result<(), Failure> {
        let keys: Vec<_> = self.table.copy.read().by_key.keys().copied().collect();
        // Having none is said too, so that a replica which is behind brings none back.
        for start in (0..keys.len().max(1)).step_by(RESTORED_AT_ONCE) {
            let end = keys.len().min(start + RESTORED_AT_ONCE);
            let some: Vec<_> =
                keys[start..end].iter().filter_map(|&key| self.copy_of(key)).collect();
            let is_last = end == keys.len();
            if !self.store().restore(lost, &some, is_last).await? {
                break;
            }
            if is_last && !keys.is_empty() {
                tracing::warn!(
                    overrides = keys.len(),
                    "the overrides that the store lost are put back"
                );
            }
        }
        Ok(())
    }

    /// Removes the overrides whose time is up. They already count for nothing.
    pub(super) async fn expire(&self) -> Result<(), Failure> {
        let now = self.now();
        let expired: Vec<_> = (self.table.copy.read().by_key.iter())
            .filter(|(_, kept)| kept.allowance.expires <= now)
            .map(|(key, kept)| (*key, kept.allowance))
            .collect();
        for (key, allowance) in expired {
            self.edit(key, Edit::Expire(allowance)).await?;
        }
        Ok(())
    }
}
