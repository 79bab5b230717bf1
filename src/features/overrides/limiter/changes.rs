//! Sets, removes and expires overrides, without letting a replaced original (see `migration`) apply again.

use futures_util::future::join_all;

use super::{Overrides, details::Details, table::Record};
use crate::{
    features::overrides::store::{Allowance, Edit, Edited},
    store::{Failure, StoreId},
    time::{DAY, Micros},
};

/// How long a record that may hide an original is kept after it expires. This gives the replicas of every
/// region time to remove the original from their own default store.
const ENDED_KEPT_FOR: Micros = 35 * DAY;

/// Where an override is kept.
#[derive(Clone, Copy)]
pub struct Address {
    pub store: StoreId,
    pub key: u128,
    /// The key that release 0.2.0 gave the same descriptor, if that is different.
    pub dated: Option<u128>,
}

impl Overrides {
    /// Catches up with other replicas' changes, ahead of an operator's change. For another store, the default
    /// store is read too if it is up, and its failure is ignored.
    pub async fn refresh(&self, store: StoreId) -> Result<(), Failure> {
        if store != StoreId::DEFAULT && self.stores.catalog.get(StoreId::DEFAULT).metrics.is_up() {
            self.of(StoreId::DEFAULT).catch_up().await.ok();
        }
        self.of(store).catch_up().await.map(drop)
    }

    /// `message` is an encoded `Override`, for listings.
    pub async fn set(
        &self,
        at: Address,
        allowance: Allowance,
        details: Details,
        message: &[u8],
    ) -> Result<Edited, Failure> {
        let details = Details { hides_original: self.may_have_original(at), ..details };
        self.of(at.store).edit(at.key, Edit::Set(allowance, &details.before(message))).await
    }

    /// Removes an override, and returns whether there was one.
    pub async fn remove(&self, at: Address) -> Result<bool, Failure> {
        if at.store != StoreId::DEFAULT || at.dated.is_some() {
            self.refresh(at.store).await?;
        }
        let store = self.of(at.store);
        if !self.may_have_original(at) {
            return Ok(store.edit(at.key, Edit::Remove).await? == Edited::WasThere);
        }
        let keys = || std::iter::once(at.key).chain(at.dated);
        let in_force: Vec<_> = keys().filter(|&key| self.get(at.store, key).is_some()).collect();
        if in_force.is_empty() {
            return Ok(false);
        }
        let details = Details { hides_original: true, ..Details::default() }.before(&[]);
        for key in keys().filter(|key| *key == at.key || in_force.contains(key)) {
            // A full store has no room for a record that hides the original, so remove the original instead.
            if store.edit(key, Edit::Set(ended(store.now()), &details)).await? == Edited::NoRoom {
                self.remove_original(at.store, key).await?;
            }
        }
        Ok(true)
    }

    /// Finds the store that has the override with this key. Fails only if it may be in an unreachable store.
    pub async fn address_of(&self, key: u128) -> Result<Address, Failure> {
        let find = || self.store_ids().find(|&id| self.table(id).record(key).is_some());
        if find().is_none() {
            let caught_up = join_all(self.store_ids().map(async |id| self.of(id).catch_up().await));
            let failure = caught_up.await.into_iter().find_map(Result::err);
            failure.filter(|_| find().is_none()).map_or(Ok(()), Err)?;
        }
        Ok(Address { store: find().unwrap_or_default(), key, dated: None })
    }

    pub fn description(&self, at: Address) -> Option<Vec<u8>> {
        Some(self.table(at.store).stored(at.key)?.description)
    }

    fn may_have_original(&self, Address { store, key, dated }: Address) -> bool {
        let default = self.table(StoreId::DEFAULT);
        let is_elsewhere = store != StoreId::DEFAULT
            && (!self.are_read(StoreId::DEFAULT) || default.record(key).is_some());
        is_elsewhere
            || dated.is_some_and(|key| self.record(store, key).is_some())
            || self
                .table(store)
                .record(key)
                .is_some_and(|record| record.details.must_outlive_expiry())
    }

    /// Removes the default store's record under a key for which `store` has its own.
    pub(super) async fn remove_original(&self, store: StoreId, key: u128) -> Result<(), Failure> {
        let default = self.of(StoreId::DEFAULT);
        match default.table.record(key).filter(|_| store != StoreId::DEFAULT) {
            Some(original) => default.edit(key, Edit::Expire(original.allowance)).await.map(drop),
            None => Ok(()),
        }
    }

    /// Deletes a store's expired overrides, which decisions already ignore.
    pub async fn expire(&self, id: StoreId) -> Result<(), Failure> {
        let (store, now) = (self.of(id), self.of(id).now());
        let knows_originals = self.are_read(StoreId::DEFAULT);
        let is_due = |Record { allowance, details }| match details.must_outlive_expiry() {
            true => knows_originals && allowance.expires.saturating_add(ENDED_KEPT_FOR) <= now,
            false => allowance.expires <= now,
        };
        for key in store.table.keys_where(is_due) {
            if let Some(record) = store.table.record(key).filter(|&record| is_due(record))
                && self.remove_original(id, key).await.is_ok()
            {
                store.edit(key, Edit::Expire(record.allowance)).await?;
            }
        }
        Ok(())
    }
}

/// The allowance of a record that exists only to hide an original. It expired a day ago, so all clocks agree.
pub(super) fn ended(now: Micros) -> Allowance {
    Allowance { limit: 0, expires: now.saturating_sub(DAY) }
}
