//! Looks up operators' overrides and grants. Each is kept in the store of the budget that it changes, and
//! every replica keeps a copy of every store's.
//!
//! If a store has no record under a key, the default store's record applies until [`migration`] copies it.

mod changes;
mod details;
mod follower;
mod grants;
mod migration;
mod table;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout_at;

pub use self::{changes::Address, details::Details, grants::Grant, table::Table};
use self::{follower::Follower, table::Record};
use super::{policy::OverrideKeys, store::StoredOverride};
use crate::{
    background::Maintenance,
    features::calendars::Calendar,
    limiter::{Shared, chain::Stores},
    policy::BudgetKey,
    store::{Call, StoreId},
    time::{self, Instant, Micros},
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

/// The numbers with which an override replaces the policy's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Numbers {
    pub limit: Option<u64>,
    pub burst: Option<u64>,
    /// The override is set on the budget's owner, rather than on the descriptor.
    pub is_owners: bool,
    /// The key that the override is stored under.
    pub key: [u8; 16],
}

impl Numbers {
    /// An override of 0 admits nothing, whatever grants or credit the budget has.
    pub fn suspends(self) -> bool {
        self.limit == Some(0)
    }
}

pub struct Overrides {
    shared: Arc<Shared>,
    stores: Arc<Stores>,
}

impl Overrides {
    pub fn new(shared: Arc<Shared>, stores: Arc<Stores>) -> Self {
        Self { shared, stores }
    }

    pub fn of(&self, id: StoreId) -> Follower<'_> {
        Follower { id, table: self.table(id), stores: &self.stores }
    }

    /// Returns the id of every store, with the default store last.
    pub fn store_ids(&self) -> impl Iterator<Item = StoreId> + use<> {
        (0..self.shared.overrides.len()).rev().map(StoreId::at)
    }

    fn table(&self, id: StoreId) -> &Table {
        &self.shared.overrides[id.position()]
    }

    /// The tables to search for a store's overrides, in order of precedence.
    fn tables(&self, store: StoreId) -> impl Iterator<Item = &Table> {
        let default = (store != StoreId::DEFAULT).then_some(StoreId::DEFAULT);
        std::iter::once(store).chain(default).map(|id| self.table(id))
    }

    fn record(&self, store: StoreId, key: u128) -> Option<Record> {
        self.tables(store).find_map(|table| table.record(key))
    }

    /// Whether the store's overrides have been read, so that its budgets can be decided. A store in this
    /// process starts with none.
    fn are_read(&self, store: StoreId) -> bool {
        self.table(store).is_read() || self.stores.get(store).timeout().is_none()
    }

    pub fn unread_stores(&self) -> Vec<StoreId> {
        self.store_ids().filter(|&id| !self.are_read(id)).collect()
    }

    /// Tries to read the overrides that a call is missing. It takes at most half of the call's time, so that
    /// the call's other stores can still be asked.
    pub async fn read_for(&self, call: &Call, deadline: Option<Instant>) {
        let missing = call.items.iter().filter(|item| item.handling.lacks_overrides);
        let reachable = missing.filter(|item| self.stores.of(item).can_reach(item));
        let stores: indexmap::IndexSet<_> = reachable.map(|item| item.place.store).collect();
        let read = async |store| {
            let end = self.stores.deadline(store, deadline)?;
            timeout_at(end - (end - time::now()) / 2, self.of(store).read_once()).await.ok()
        };
        join_all(stores.into_iter().map(read)).await;
    }

    pub fn may_have_any(&self, store: StoreId) -> bool {
        self.tables(store).any(|table| !table.is_empty())
    }

    /// The descriptor's override if one is in force, and otherwise its owner's.
    pub fn find(&self, store: StoreId, keys: OverrideKeys) -> Option<Numbers> {
        self.of_descriptor(store, keys).or_else(|| self.of_owner(store, keys))
    }

    pub fn of_owner(&self, store: StoreId, keys: OverrideKeys) -> Option<Numbers> {
        self.get(store, keys.owner).map(|numbers| Numbers { is_owners: true, ..numbers })
    }

    fn of_descriptor(&self, store: StoreId, keys: OverrideKeys) -> Option<Numbers> {
        let record = self.record(store, keys.descriptor);
        // Release 0.2.0 may have kept an override for each billing date, of which only one was copied. So the
        // dated key wins, unless an operator has set the undated one.
        let is_operators = record.is_some_and(|record| record.details.original.is_none());
        let dated = keys.dated.filter(|_| !is_operators).and_then(|key| self.get(store, key));
        dated.or_else(|| self.numbers(store, keys.descriptor, record?))
    }

    /// The override under one key, if it is in force.
    pub fn get(&self, store: StoreId, key: u128) -> Option<Numbers> {
        self.numbers(store, key, self.record(store, key)?)
    }

    fn numbers(
        &self,
        store: StoreId,
        key: u128,
        Record { allowance, details }: Record,
    ) -> Option<Numbers> {
        (self.of(store).now() < allowance.expires).then_some(Numbers {
            limit: (!details.keeps_limit).then_some(allowance.limit),
            burst: details.burst,
            is_owners: false,
            key: key.to_be_bytes(),
        })
    }

    /// The grant under a key, whether or not it is still in force.
    pub fn grant(&self, store: StoreId, key: u128) -> Option<Grant> {
        self.record(store, key).map(|record| Grant::stored_as(record.allowance, &record.details))
    }

    /// A budget's grants, including those that have ended but are still remembered.
    pub fn grants_to(&self, store: StoreId, budget: BudgetKey) -> Vec<Grant> {
        let mut found = Vec::new();
        for table in self.tables(store).filter(|table| table.has_grants()) {
            let Some(records) = table.read() else { continue };
            let keys = records.grants.keys_of(budget).iter();
            found.extend(keys.filter_map(|key| Some((*key, records.by_key.get(key)?.record()))));
        }
        // The sort is stable, so the budget's own store wins.
        found.sort_by_key(|(key, _)| *key);
        found.dedup_by_key(|(key, _)| *key);
        found
            .iter()
            .map(|(_, record)| Grant::stored_as(record.allowance, &record.details))
            .collect()
    }

    /// The sum of a budget's grants that are in force. `calendar` is set if the caller gave a billing date.
    pub fn granted(&self, store: StoreId, budget: BudgetKey, calendar: Option<&Calendar>) -> u64 {
        if !self.tables(store).any(Table::has_grants) {
            return 0;
        }
        let grants = self.grants_to(store, budget).into_iter();
        let in_force = grants.filter(|grant| self.of(store).now() < grant.end_under(calendar));
        in_force.map(|grant| grant.amount).fold(0, u64::saturating_add)
    }

    /// Lists this replica's copy of every record, with its store's time, skipping any that
    /// [`Self::is_replaced`]. It locks a table for one record at a time, since decisions wait for that lock.
    pub fn copies(&self) -> impl Iterator<Item = (StoredOverride, Micros)> {
        let mut seen = std::collections::BTreeSet::new();
        let of_store = move |id| {
            let (table, now) = (self.table(id), self.of(id).now());
            table.keys().into_iter().filter_map(move |key| Some((table.stored(key)?, now)))
        };
        let all = self.store_ids().flat_map(of_store);
        all.filter(move |(stored, _)| seen.insert(stored.key) && !self.is_replaced(stored))
    }

    pub async fn start_maintenance(self: &Arc<Self>, maintenance: &mut Maintenance) {
        join_all(self.store_ids().map(|id| self.read_at_start(id))).await;
        for id in self.store_ids() {
            maintenance.every(FOLLOW_INTERVAL, self, move |overrides| async move {
                overrides.of(id).keep_up().await
            });
            maintenance.every(EXPIRY_INTERVAL, self, move |overrides| async move {
                overrides.expire(id).await
            });
            let migrated = Arc::new(tokio::sync::Mutex::new((Weak::new(), [0; 2])));
            maintenance.every(FOLLOW_INTERVAL, self, move |overrides| {
                let migrated = migrated.clone();
                async move { overrides.migrate_changes(id, &mut *migrated.lock().await).await }
            });
        }
    }

    async fn read_at_start(&self, id: StoreId) {
        if let Err(error) = self.of(id).keep_up().await {
            tracing::warn!(
                store = self.stores.catalog.get(id).name,
                %error,
                "the store's overrides cannot be read: until they are, its limits follow `on_store_failure`"
            );
        }
    }
}
