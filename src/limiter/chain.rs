//! The steps between a planned call and its verdict. Each answers what it can and asks the next:
//!
//! 1. [`leases`] spends units that this replica has taken ahead of need.
//! 2. [`denials`] denies again what a store has just denied.
//! 3. [`commit`] makes a call across partitions all or nothing.
//! 4. [`failures`] answers for a partition that gives no verdict in time.
//! 5. [`pending_writes`] first pays what the call's budgets are owed.
//! 6. [`stores`] asks the store, and remembers which budgets it says are spent.
//!
//! Each thread has its own chain and connections. A step's table is shared by all of them.

mod commit;
mod denials;
mod failures;
mod leases;
mod pending_writes;
mod spent;
mod stores;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::{commit::Commit, denials::KnownDenials, failures::FailureAnswers, leases::Leases};
pub use self::{pending_writes::PendingWrites, stores::Stores};
use crate::{
    algorithm::{Action, Params, Reading},
    background::{Background, Maintenance},
    store::{Call, Catalog, Failure, Item, Verdict},
    time::{Clock, Instant},
};

pub struct Tables {
    leases: Arc<leases::Table>,
    denials: Arc<denials::Table>,
    pending_writes: Arc<pending_writes::Table>,
    stores: Arc<stores::Table>,
}

impl Tables {
    pub fn new(store_count: usize, denial_cache_size: usize, clock: &Clock) -> Self {
        Self {
            leases: Arc::new(leases::Table::new(clock.clone())),
            denials: Arc::new(denials::Table::new(denial_cache_size, clock.clone())),
            pending_writes: Arc::default(),
            stores: Arc::new(stores::Table::new(store_count, clock.clone())),
        }
    }

    pub fn leased_units(&self) -> u64 {
        self.leases.units()
    }
}

pub struct Chain {
    pub leases: Arc<Leases>,
    pub pending_writes: Arc<PendingWrites>,
    pub stores: Arc<Stores>,
    background: Background,
}

/// Abandons a call whose caller stops waiting.
pub struct Waiting<'a>(Option<&'a Call>);

impl Waiting<'_> {
    pub async fn for_call<T>(call: &Call, answer: impl Future<Output = T>) -> T {
        let mut waiting = Waiting(Some(call));
        let answer = answer.await;
        waiting.0 = None;
        answer
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.inspect(|call| call.abandon());
    }
}

impl Chain {
    pub async fn connect(
        catalog: &Arc<Catalog>,
        tables: &Tables,
        cache_hits: metrics::Counter,
        background: &Background,
    ) -> Arc<Self> {
        let stores = Stores::connect(catalog.clone(), tables.stores.clone()).await;
        let pending_writes =
            PendingWrites::new(tables.pending_writes.clone(), stores.clone(), background.clone());
        let failures = FailureAnswers::new(pending_writes.clone(), background.clone());
        let commit = Commit::new(failures, pending_writes.clone());
        let denials =
            KnownDenials::new(tables.denials.clone(), commit, pending_writes.clone(), cache_hits);
        let leases =
            Leases::new(tables.leases.clone(), denials, pending_writes.clone(), background.clone());
        Arc::new(Self { leases, pending_writes, stores, background: background.clone() })
    }

    /// Answers by `deadline`. Once begun, a call goes through every step even if this future is
    /// dropped, so that no step is left with half of its work done.
    pub async fn decide(&self, call: &Arc<Call>, deadline: Option<Instant>) -> Verdict {
        let (leases, own_call) = (self.leases.clone(), call.clone());
        let deciding = async move { leases.decide(&own_call, deadline).await };
        Waiting::for_call(call, self.background.uncancellable(deciding)).await
    }

    /// An item's budget as its store has it. The mark is that of a charge made now.
    pub async fn read(&self, item: &Item) -> Result<Reading, Failure> {
        let free = Params { action: Action::ChargeAlways, cost: 0, ..*item.params() };
        let features = item.features.for_reading();
        let verdict = self
            .pending_writes
            .decide(&Call::single(Item { features, ..item.with_params(free) }))
            .await?;
        Ok(verdict.outcomes[0].reading)
    }

    /// Makes an item's budget full again, in its store and in every step.
    pub async fn reset(&self, item: &Item) -> Result<(), Failure> {
        // The store goes first: if it fails, what it is owed must stay owed.
        self.stores.reset(item).await?;
        self.leases.reset(item);
        self.pending_writes.reset(item);
        Ok(())
    }

    /// For one thread's chain only.
    pub async fn start_maintenance(&self, maintenance: &mut Maintenance) {
        self.leases.start_maintenance(maintenance);
        self.leases.next.start_maintenance(maintenance);
        self.pending_writes.start_maintenance(maintenance);
        self.stores.start_maintenance(maintenance).await;
    }

    /// Leaves the stores owed nothing, once no more calls will come.
    pub async fn close(&self) {
        self.leases.give_back_all().await;
        self.pending_writes.close().await;
        self.stores.leave().await;
    }
}
