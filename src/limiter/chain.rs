//! The steps between a planned call and its verdict. Each answers what it can and passes on the rest:
//!
//! 1. [`leases`] spends units that this replica has taken in advance.
//! 2. [`denials`] repeats a store's recent denials from a cache.
//! 3. [`commit`] makes a call that spans partitions all or nothing.
//! 4. [`failures`] answers for a partition that gives no verdict in time.
//! 5. [`pending_writes`] first sends any writes that are pending for the call's budgets.
//! 6. [`stores`] asks the store, and remembers which budgets it says are spent.
//!
//! Each thread has its own chain and connections. The steps' [`Tables`] are shared by all threads.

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
pub use self::{
    pending_writes::{PendingWrites, log_lost_charge},
    stores::Stores,
};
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

/// A drop guard that marks a call as abandoned if its caller stops waiting.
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
        let (leases, task_call) = (self.leases.clone(), call.clone());
        let deciding = async move { leases.decide(&task_call, deadline).await };
        Waiting::for_call(call, self.background.uncancellable(deciding)).await
    }

    /// Reads an item's budget from its store. The charge position is where a charge made now would go.
    pub async fn read(&self, item: &Item) -> Result<Reading, Failure> {
        let free = Params { action: Action::ChargeAlways, cost: 0, ..*item.params() };
        let features = item.features.for_reading();
        let verdict = self
            .pending_writes
            .decide(&Call::single(Item { features, ..item.with_params(free) }))
            .await?;
        Ok(verdict.outcomes[0].reading)
    }

    /// Resets an item's budget in its store, and clears what each step knows about it.
    pub async fn reset(&self, item: &Item) -> Result<(), Failure> {
        // Reset the store first: if that fails, the pending writes must be kept.
        self.stores.reset(item).await?;
        self.leases.reset(item);
        self.pending_writes.reset(item);
        Ok(())
    }

    /// Call this on only one thread's chain.
    pub async fn start_maintenance(&self, maintenance: &mut Maintenance) {
        self.leases.start_maintenance(maintenance);
        self.leases.next.start_maintenance(maintenance);
        self.pending_writes.start_maintenance(maintenance);
        self.stores.start_maintenance(maintenance).await;
    }

    /// At shutdown, refunds the leases, sends the pending writes and removes this replica's heartbeats.
    pub async fn close(&self) {
        self.leases.refund_all().await;
        self.pending_writes.close().await;
        self.stores.leave().await;
    }
}
