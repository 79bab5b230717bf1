//! Where budgets live. A new kind of store is a module that implements [`Store`] and [`Backend`],
//! and an arm of [`Location`].

mod call;
mod catalog;
mod charges;
mod failure;
mod memory;
mod overrides;
mod placement;
mod pools;
mod postgres;
mod records;
mod redis;
mod reply;
mod summaries;
mod usage;
mod verdict;

#[cfg(test)]
pub mod scripted;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;

pub use self::{
    call::{BudgetId, Call, Handling, Item, MAX_WEIGHT, Pool, Tenant},
    catalog::{Catalog, Location, NamedStore, StoreSettings},
    charges::{Charge, ChargeQuery, ChargeState, ListedCharge, ListedState, Origin},
    failure::{Cause, Failure},
    memory::{MemoryBounds, MemoryStore},
    overrides::{
        Allowance, Change, ChangeFeed, Edit, Edited, Expected, MAX_OVERRIDES, OverrideStore, Page,
        Position, StoredOverride,
    },
    placement::{ClassicKey, Place, StoreId},
    postgres::{PostgresSettings, PostgresUrl},
    records::{
        ABSENT, Conflict, LegacyReservation, Progress, Receipt, Record, RecordEdit, RecordWrite,
        Version, new_version,
    },
    redis::{RedisSettings, RedisUrl},
    summaries::{MAX_SUMMARIES, SummaryStore},
    usage::{Label, Ledger, UsageQuery, UsageRow, Windows},
    verdict::{Basis, Degraded, Outcome, Verdict},
};
use crate::{
    algorithm::Kind,
    policy::{BudgetKey, Limit},
    time::{Instant, Micros},
};

/// The answer to work that is already on its way: dropping it takes nothing back.
pub type Answer<T> = BoxFuture<'static, Result<T, Failure>>;

/// What the policy in force will ask of a store, so that it can be tried before any call is.
#[derive(Default, PartialEq)]
pub struct PolicyNeeds {
    pub has_policy: bool,
    pub kinds: Vec<Kind>,
    /// Like the ones that it will use.
    pub classic_keys: Vec<ClassicKey>,
}

/// What all threads share of one store.
#[async_trait]
pub trait Backend: Send + Sync {
    /// As in "redis", for the status page.
    fn kind(&self) -> &'static str;

    /// Why it cannot keep this limit's budgets, if it cannot.
    fn objection(&self, limit: &Limit) -> Option<&'static str>;

    /// None if it forgets a window when that ends. Items for one that does not carry a [`Label`].
    fn ledger(&self) -> Option<&dyn Ledger>;

    fn expect(&self, needs: PolicyNeeds);

    /// Whether it has never worked, and answers with an error that waiting will not mend.
    fn is_misconfigured(&self) -> bool;

    /// Starts what runs once for the process. Returns when the first attempt has ended, either way.
    async fn start(self: Arc<Self>);

    /// A handle for the current thread. Returns when the first attempt has ended, either way.
    async fn connect(self: Arc<Self>) -> Arc<dyn Store>;
}

/// One thread's handle on one store.
///
/// Every operation ends, in an answer or a failure, within a few times [`Self::timeout`], unless the
/// store can find out later whether it took effect. Those on one budget take effect in the order in
/// which they were asked for.
#[async_trait]
pub trait Store: Send + Sync {
    /// Decides a call whose items are all of one partition, and writes its records, atomically.
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict>;

    /// Items can be decided together if this is the same for all of them.
    fn partition_of(&self, item: &Item) -> u64;

    /// Items can share a record if this is the same for all of them, whatever becomes of the servers.
    /// It is the partition of that record's key.
    fn record_partition(&self, budget: BudgetKey) -> u8;

    /// Makes an item's budget full again, forgets the rest of its [`Item::keys`], and records the moment
    /// under [`BudgetKey::of_reset`].
    async fn reset(&self, item: &Item) -> Result<(), Failure>;

    /// The name under which an operator finds the budget in the store.
    fn name_of(&self, item: &Item) -> Option<String>;

    /// The store's time, to within a round trip.
    fn now(&self) -> Micros;

    /// How long a decision is worth waiting for. None for a store in this process, which answers
    /// at once and so needs neither leases nor caches.
    fn timeout(&self) -> Option<Duration>;

    /// False while a call on this item would fail at once.
    fn can_reach(&self, item: &Item) -> bool;

    /// Why a call on this item is still unanswered.
    fn timeout_cause(&self, item: &Item, asked_at: Instant) -> Cause;

    /// Says that this replica is alive, and gives how many that share the store are.
    async fn heartbeat(&self) -> Result<u64, Failure>;

    /// Whether it has come back empty or older since this was last asked.
    async fn has_lost_data(&self) -> bool;

    /// Takes back the heartbeats.
    async fn leave(&self);

    /// Waits until all that has been asked for is answered.
    async fn flush(&self);

    /// Finds a reservation that release 0.2 opened, by the digest of its id.
    async fn earlier_reservation(
        &self,
        key: [u8; 16],
    ) -> Result<Option<LegacyReservation>, Failure>;

    async fn remove_earlier_reservation(&self, key: [u8; 16]) -> Result<(), Failure>;

    fn overrides(&self) -> &dyn OverrideStore;

    /// None for a store that no other replica can reach.
    fn summaries(&self) -> Option<&dyn SummaryStore>;
}
