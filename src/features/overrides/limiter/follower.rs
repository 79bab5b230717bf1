//! Keeps a table in sync with its store. While the store is unreachable, the overrides last seen stay in
//! force, and if it comes back empty they are restored.

use std::sync::atomic::Ordering::Relaxed;

use super::table::{Records, Table};
use crate::{
    features::overrides::store::{Change, ChangeFeed, Edit, Edited, OverrideStore, Page, Position},
    limiter::chain::Stores,
    store::{Cause, Failure, StoreId},
    time::Micros,
};

const RESTORED_AT_ONCE: usize = 200;

/// One store's overrides, through this thread's handle on it.
#[derive(Clone, Copy)]
pub struct Follower<'a> {
    pub(super) id: StoreId,
    pub(super) table: &'a Table,
    pub(super) stores: &'a Stores,
}

impl Follower<'_> {
    fn store(&self) -> &dyn OverrideStore {
        self.stores.get(self.id).overrides()
    }

    /// The store's time, against which overrides expire.
    pub fn now(&self) -> Micros {
        self.stores.get(self.id).now()
    }

    /// Changes an override. It takes effect on this replica at once, and on the others when they next poll.
    pub async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let edited = self.store().edit(key, edit).await.map_err(self.stores.naming(self.id))?;
        self.table.edit(|all| match (edit, &edited) {
            (_, Edited::NoRoom | Edited::Unexpected) | (Edit::Expire(_), Edited::WasAbsent) => {}
            (Edit::Set(allowance, description) | Edit::SetIf(_, allowance, description), _) => {
                all.set(key, allowance, description);
            }
            (Edit::Remove | Edit::Expire(_), _) => all.remove(key),
        });
        if edited != Edited::Unexpected {
            self.table.unfollowed_edits.fetch_add(1, Relaxed);
        }
        // The first override creates the epoch, which this replica must know in order to detect a loss.
        if self.table.position.try_lock().is_ok_and(|position| position.epoch.is_none()) {
            self.catch_up().await.ok();
        }
        Ok(edited)
    }

    pub async fn page(&self, cursor: u128) -> Result<Page, Failure> {
        self.store().page(cursor).await.map_err(self.stores.naming(self.id))
    }

    /// Reads the store's changes. Returns how many times it had to reload all the overrides.
    pub async fn catch_up(&self) -> Result<usize, Failure> {
        self.follow(&mut *self.table.position.lock().await).await
    }

    /// Catches up. A store that works but has never given its overrides decides nothing, so it counts as refusing.
    pub(super) async fn keep_up(&self) -> Result<(), Failure> {
        const CAUSE: &str = "it answers, but does not give its overrides";
        const REMEDY: &str =
            "give its user the permissions in the manual, and room for all its connections";
        let metrics = &self.stores.catalog.get(self.id).metrics;
        let was_up = metrics.is_up();
        let caught_up = self.catch_up().await;
        let is_refused =
            |failure: Failure| matches!(failure.cause, Cause::Unavailable | Cause::Unreadable);
        if self.table.is_read() {
            *self.table.refusal.lock() = None;
        } else if caught_up.is_err_and(is_refused) && was_up && metrics.is_up() {
            tracing::warn!(
                store = metrics.name,
                error = CAUSE,
                remedy = REMEDY,
                "the store is unavailable"
            );
            *self.table.refusal.lock() = Some(metrics.outage(CAUSE.into(), Some(REMEDY)));
        }
        caught_up.map(drop)
    }

    /// Catches up, unless the table has already been read once.
    pub(super) async fn read_once(&self) -> Result<(), Failure> {
        let mut position = self.table.position.lock().await;
        if !self.table.is_read() {
            self.follow(&mut position).await?;
        }
        Ok(())
    }

    /// `position` is the table's own, which the caller has locked.
    pub(super) async fn follow(&self, position: &mut Position) -> Result<usize, Failure> {
        let (own_edits, mut rereads) = (self.table.unfollowed_edits.load(Relaxed), 0);
        loop {
            let changes_since =
                self.store().changes_since(*position).await.map_err(self.stores.naming(self.id));
            // Behind a proxy, a failure is the only sign of a restart, so treat it as a new connection.
            *position = match changes_since.inspect_err(|_| position.connection = u64::MAX)? {
                ChangeFeed::Nothing => {
                    self.table.unfollowed_edits.fetch_sub(own_edits, Relaxed);
                    self.table.mark_read();
                    return Ok(rereads);
                }
                ChangeFeed::Changes(changes, reached) => {
                    self.table.edit(|all| changes.into_iter().for_each(|change| all.apply(change)));
                    *position = reached;
                    continue;
                }
                ChangeFeed::Lost(reached) => {
                    self.stores.saw_loss(self.id).await;
                    if reached.epoch != position.epoch {
                        let version = position.version + own_edits;
                        self.restore(Position { version, ..*position }).await?;
                    }
                    self.reread().await.map(|()| reached)?
                }
                ChangeFeed::TooMany(reached) => self.reread().await.map(|()| reached)?,
            };
            rereads += 1;
        }
    }

    async fn reread(&self) -> Result<(), Failure> {
        let (mut read, mut cursor) = (Records::default(), Some(0));
        while let Some(at) = cursor {
            let page = self.page(at).await?;
            page.overrides.into_iter().for_each(|stored| read.apply(Change::Set(stored)));
            cursor = page.next;
        }
        // Drop the old records outside the lock, which decisions wait for.
        drop(self.table.edit(|all| std::mem::replace(all, read)));
        self.table.mark_read();
        Ok(())
    }

    async fn restore(&self, lost: Position) -> Result<(), Failure> {
        let keys = self.table.keys();
        // Restore even an empty set, so that a replica which is behind cannot bring back removed overrides.
        for start in (0..keys.len().max(1)).step_by(RESTORED_AT_ONCE) {
            let end = keys.len().min(start + RESTORED_AT_ONCE);
            let some: Vec<_> =
                keys[start..end].iter().filter_map(|&key| self.table.stored(key)).collect();
            let is_last = end == keys.len();
            if !self
                .store()
                .restore(lost, &some, is_last)
                .await
                .map_err(self.stores.naming(self.id))?
            {
                break;
            }
            if is_last && !keys.is_empty() {
                tracing::warn!(
                    store = self.stores.catalog.get(self.id).name,
                    overrides = keys.len(),
                    "the overrides that the store lost are put back"
                );
            }
        }
        Ok(())
    }
}
