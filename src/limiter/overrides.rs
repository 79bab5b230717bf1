//! This replica's copy of the operators' overrides, so that a decision needs no trip to read one.
//! They are kept in the default store. While it is away, those last seen stay in force.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::chain::Stores;
use crate::{
    background::Upkeep,
    store::{
        Allowance, Change, Edit, Edited, Failure, News, OverrideStore, Page, Position, StoreId,
    },
    time::Micros,
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Table {
    all: RwLock<HashMap<u128, Allowance>>,
    /// Spares a policy without overrides the lock.
    any: AtomicBool,
    /// Held while catching up.
    position: tokio::sync::Mutex<Position>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.all.read().len()
    }

    fn edit(&self, edit: impl FnOnce(&mut HashMap<u128, Allowance>)) {
        let mut all = self.all.write();
        edit(&mut all);
        self.any.store(!all.is_empty(), Relaxed);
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

    pub(super) fn get(&self, key: u128) -> Option<u64> {
        let found = *self.table.all.read().get(&key)?;
        (self.now() < found.expires).then_some(found.limit)
    }

    /// In force here at once, and elsewhere when each replica next looks.
    pub async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let edited = self.store().edit(key, edit).await?;
        self.table.edit(|all| match (edit, &edited) {
            (_, Edited::NoRoom) | (Edit::Expire(_), Edited::WasAbsent) => {}
            (Edit::Set(allowance, _), _) => drop(all.insert(key, allowance)),
            (Edit::Remove | Edit::Expire(_), _) => drop(all.remove(&key)),
        });
        Ok(edited)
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
    pub(super) async fn catch_up(&self) -> Result<usize, Failure> {
        let (mut position, mut rereads) = (self.table.position.lock().await, 0);
        loop {
            *position = match self.store().news(*position).await? {
                News::Nothing => return Ok(rereads),
                News::Changes(changes, reached) => {
                    self.table.edit(|all| changes.into_iter().for_each(|one| apply(all, one)));
                    reached
                }
                News::TooMany(reached) => {
                    let read = self.read_all().await?;
                    self.table.edit(|all| *all = read);
                    rereads += 1;
                    reached
                }
            };
        }
    }

    async fn read_all(&self) -> Result<HashMap<u128, Allowance>, Failure> {
        let (mut all, mut cursor) = (HashMap::default(), Some(0));
        while let Some(at) = cursor {
            let page = self.page(at).await?;
            all.extend(page.overrides.iter().map(|stored| (stored.key, stored.allowance)));
            cursor = page.next;
        }
        Ok(all)
    }

    /// Removes the overrides whose time is up. They already count for nothing.
    pub(super) async fn expire(&self) -> Result<(), Failure> {
        let now = self.now();
        let expired: Vec<_> = (self.table.all.read().iter())
            .filter(|(_, allowance)| allowance.expires <= now)
            .map(|(key, allowance)| (*key, *allowance))
            .collect();
        for (key, allowance) in expired {
            self.edit(key, Edit::Expire(allowance)).await?;
        }
        Ok(())
    }
}

fn apply(all: &mut HashMap<u128, Allowance>, change: Change) {
    match change {
        Change::Set(stored) => all.insert(stored.key, stored.allowance),
        Change::Removed(key) => all.remove(&key),
    };
}
