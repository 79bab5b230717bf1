//! The interface to the stores that hold budgets: memory, Redis and PostgreSQL.
//!
//! To add a kind of store, implement [`Backend`] and [`Store`] and add a variant to [`Location`]. A store
//! outside this process also implements [`Remote`], and gets its queue and its circuit breaker from
//! [`batcher`].

mod batcher;
pub mod call;
mod catalog;
mod ledger;
mod memory;
pub mod postgres;
pub mod redis;
mod summaries;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;

pub use self::{
    batcher::Breaker,
    call::{
        BudgetId, Call, Handling, Item, MAX_WEIGHT,
        failure::{Cause, Failure},
        place::{ClassicKey, Place, StoreId},
        records::{
            ABSENT, Conflict, Progress, Receipt, Record, RecordEdit, RecordWrite, Version,
            new_version,
        },
        verdict::{Basis, Degraded, Outcome, Verdict},
    },
    catalog::{Catalog, Location, NamedStore, StoreSettings},
    ledger::{
        Label, Ledger, UsagePart, UsageQuery, UsageRow, Windows,
        charges::{Charge, ChargeQuery, ChargeState, ListedCharge, ListedState, Origin},
    },
    memory::{MemoryBounds, MemoryStore},
    postgres::{ConnectionString, PostgresSettings},
    redis::{RedisSettings, RedisUrl},
    summaries::{MAX_SUMMARIES, SummaryStore},
};
use crate::{
    algorithm::Kind,
    features::{
        credit::CreditStore, notify::EventQueue, overrides::OverrideStore,
        reservations::LegacyReservations,
    },
    policy::BudgetKey,
    time::{Instant, Micros},
};

/// The future result of a request that is already queued. Dropping it does not cancel the request.
pub type Answer<T> = BoxFuture<'static, Result<T, Failure>>;

/// What the current policy will ask of a store, so that the store can be probed before any call arrives.
#[derive(Default, PartialEq)]
pub struct PolicyNeeds {
    pub has_policy: bool,
    pub kinds: Vec<Kind>,
    /// Samples of the classic keys that the policy will use.
    pub classic_keys: Vec<ClassicKey>,
}

/// The part of a store that all threads share.
#[async_trait]
pub trait Backend: Send + Sync {
    /// The kind of store, such as "redis". It must be in the table of [`crate::features::compatibility`].
    fn kind(&self) -> &'static str;

    /// Returns a handle for the current thread, once the first attempt to connect has succeeded or failed.
    async fn connect(self: Arc<Self>) -> Arc<dyn Store>;

    /// Starts the tasks that run once for the whole process.
    async fn start(self: Arc<Self>) {}

    /// Returns the ledger, if the store keeps ended windows and lists charges. Its items carry a [`Label`].
    fn ledger(&self) -> Option<&dyn Ledger> {
        None
    }

    fn credit(&self) -> Option<&dyn CreditStore> {
        None
    }

    /// Returns the queue of events, if the store records those that a [`Label`]'s `notify` asks for.
    fn events(&self) -> Option<&dyn EventQueue> {
        None
    }

    /// Tells the store what a newly loaded policy needs.
    fn prepare_for(&self, _: PolicyNeeds) {}

    /// Whether the store has never worked, and fails with an error that a retry cannot fix.
    fn is_misconfigured(&self) -> bool {
        false
    }
}

/// One thread's handle on a store.
///
/// Operations on one budget take effect in the order in which they were requested. Each ends within a few
/// times [`Remote::timeout`], unless the store is still finding out whether it took effect.
#[async_trait]
pub trait Store: Send + Sync {
    /// Decides a call whose items are all in one partition, and writes its records, in one atomic step.
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict>;

    /// Makes the budget full again by deleting all of [`Item::keys`], and records the time of the reset under
    /// [`BudgetKey::of_reset`].
    async fn reset(&self, item: &Item) -> Result<(), Failure>;

    /// The store's time, to within a round trip.
    fn now(&self) -> Micros;

    fn overrides(&self) -> &dyn OverrideStore;

    /// Returns `None` for a store in this process, which answers at once and needs no leases or caches.
    fn remote(&self) -> Option<&dyn Remote>;

    /// Items can be decided in one atomic step if they have the same partition. Only a sharded store
    /// has more than one.
    fn partition_of(&self, _: &Item) -> u64 {
        0
    }

    /// Budgets can share a record if this returns the same value for them. Unlike [`Self::partition_of`], the
    /// value must not change when servers are added or removed.
    fn record_partition(&self, _: BudgetKey) -> u8 {
        0
    }

    /// The name under which an operator finds the budget in the store, if it has one.
    fn name_of(&self, _: &Item) -> Option<String> {
        None
    }
}

/// A store outside this process, which can fail and which other replicas may share.
#[async_trait]
pub trait Remote: Send + Sync {
    /// How long to wait for a decision.
    fn timeout(&self) -> Duration;

    /// Returns the circuit breaker of the server that holds the item's budget, if that server is known.
    fn breaker(&self, item: &Item) -> Option<Arc<Breaker>>;

    /// Waits until everything that has been queued is answered.
    async fn flush(&self);

    /// Tells the store that this replica is alive.
    async fn heartbeat(&self) -> Heartbeat;

    /// Removes this replica's heartbeat before it expires by itself.
    async fn leave(&self) {}

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        None
    }

    fn legacy_reservations(&self) -> Option<&dyn LegacyReservations> {
        None
    }
}

#[derive(Default)]
pub struct Heartbeat {
    /// How many replicas share the store. `None` if the store did not answer.
    pub replicas: Option<u64>,
    /// Data has been lost since the last heartbeat, as after a restart or a restore from a backup.
    pub has_lost_data: bool,
}

impl dyn Store + '_ {
    /// Returns `None` for a store in this process.
    pub fn timeout(&self) -> Option<Duration> {
        self.remote().map(Remote::timeout)
    }

    /// Returns false while a call on this item would fail at once.
    pub fn can_reach(&self, item: &Item) -> bool {
        self.remote()
            .is_none_or(|remote| remote.breaker(item).is_some_and(|breaker| !breaker.is_open()))
    }

    /// Why a call on this item has not been answered in time.
    pub fn timeout_cause(&self, item: &Item, asked_at: Instant) -> Cause {
        let breaker = self.remote().and_then(|remote| remote.breaker(item));
        breaker.map_or(Cause::Unavailable, |breaker| breaker.timeout_cause(asked_at))
    }

    pub fn summaries(&self) -> Option<&dyn SummaryStore> {
        self.remote()?.summaries()
    }
}
