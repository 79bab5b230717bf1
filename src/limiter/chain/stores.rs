//! The last step of the chain: this thread's store handles. Every call and correction passes through here, so
//! this is where the replica learns from the stores' verdicts.

mod heartbeats;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::{FutureExt, future::join_all};

use self::heartbeats::Heartbeats;
use super::spent::SpentBudgets;
use crate::{
    algorithm::{Action, ChargePosition},
    background::Maintenance,
    store::{BudgetId, Call, Catalog, Failure, Item, Progress, Remote, Store, StoreId, Verdict},
    time::{self, Clock, Instant},
};

/// Budgets share these counters by hash. A collision only invalidates a cached denial early.
const REFUND_COUNTERS: usize = 4096;

pub struct Table {
    spent: SpentBudgets,
    /// Counts this replica's refunds and resets, indexed by a hash of the budget.
    refunds: Box<[AtomicU32]>,
    heartbeats: Heartbeats,
}

/// Changes when this replica may have made room in one of a call's budgets.
#[derive(Clone, Copy, PartialEq)]
pub struct RefundStamp(u32);

impl Table {
    pub fn new(store_count: usize, clock: Clock) -> Self {
        let refunds = (0..REFUND_COUNTERS).map(|_| AtomicU32::new(0)).collect();
        Self { spent: SpentBudgets::new(clock), refunds, heartbeats: Heartbeats::new(store_count) }
    }

    fn refunds_of(&self, item: &Item) -> &AtomicU32 {
        &self.refunds[item.key.shard(REFUND_COUNTERS)]
    }

    fn count_refunds(&self, call: &Call) {
        let is_refund =
            |item: &&Item| item.params().action == Action::Refund && item.params().cost > 0;
        for refund in call.items.iter().filter(is_refund) {
            self.refunds_of(refund).fetch_add(1, Relaxed);
        }
    }
}

pub struct Stores {
    pub catalog: Arc<Catalog>,
    table: Arc<Table>,
    /// In the catalog's order.
    pub handles: Vec<Arc<dyn Store>>,
}

impl Stores {
    pub(super) async fn connect(catalog: Arc<Catalog>, table: Arc<Table>) -> Arc<Self> {
        let connecting = catalog.stores.iter().map(|store| store.backend.clone().connect());
        let handles = join_all(connecting).await;
        Arc::new(Self { catalog, table, handles })
    }

    pub fn get(&self, id: StoreId) -> &dyn Store {
        match self.handles.get(id.position()) {
            Some(store) => &**store,
            None => &*self.catalog.memory,
        }
    }

    /// Adds the store's name to a failure.
    pub fn naming(&self, id: StoreId) -> impl Fn(Failure) -> Failure + Copy + use<> {
        let name = self.catalog.get(id).metrics.name;
        move |failure| failure.of(name)
    }

    fn remotes(&self) -> impl Iterator<Item = &dyn Remote> {
        self.handles.iter().filter_map(|store| store.remote())
    }

    pub fn of(&self, item: &Item) -> &dyn Store {
        self.get(item.place.store)
    }

    /// The sooner of a caller's deadline and the end of the store's timeout.
    pub fn deadline(&self, id: StoreId, caller: Option<Instant>) -> Option<Instant> {
        let end = time::now() + self.get(id).timeout()?;
        Some(caller.map_or(end, |caller| caller.min(end)))
    }

    /// Sends a call whose items are all in one partition. It is queued before this returns.
    pub fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
    ) -> impl Future<Output = Result<Verdict, Failure>> + Unpin + use<> {
        // Count refunds both before and after, to invalidate a denial that races with one in either order.
        self.table.count_refunds(call);
        note_progress(call, Progress::InDoubt);
        let asked_at = self.table.spent.now();
        let answer = self.of(&call.items[0]).decide(call);
        // Clone this thread's `Arc`, because all threads would contend on the table's reference count.
        let (stores, call) = (self.clone(), call.clone());
        answer.map(move |answer| {
            stores.table.count_refunds(&call);
            note_progress(
                &call,
                match &answer {
                    Ok(verdict) if verdict.allowed => Progress::Written,
                    Err(failure) if failure.in_doubt => Progress::InDoubt,
                    Ok(_) | Err(_) => Progress::NotWritten,
                },
            );
            if let Ok(verdict) = &answer {
                stores.table.spent.learn(&call, verdict, asked_at);
            }
            answer.map_err(|failure| stores.naming(call.items[0].place.store)(failure))
        })
    }

    /// Pins an item to the current window, so that a delayed charge cannot go to a later one.
    pub fn in_current_window(&self, item: &Item) -> Item {
        let params = item.params();
        // A classic key already names one window.
        if !params.kind.has_windows() || item.place.classic_key.is_some() {
            return item.with_params(*params);
        }
        let end = params.cycle().window_end(self.of(item).now());
        item.with_params(params.at_position(Some(ChargePosition::Window(end))))
    }

    pub(super) fn spent(&self) -> &SpentBudgets {
        &self.table.spent
    }

    pub(super) fn refund_stamp(&self, call: &Call) -> RefundStamp {
        let counts = call.items.iter().map(|item| self.table.refunds_of(item).load(Relaxed));
        RefundStamp(counts.fold(0, u32::wrapping_add))
    }

    pub fn count_lost(&self, store: StoreId, charges: u64) {
        self.catalog.get(store).metrics.lost_charges.increment(charges);
    }

    pub(super) async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.of(item).reset(item).await.map_err(self.naming(item.place.store))?;
        self.get(StoreId::LOCAL).reset(item).await?;
        self.forget_denials(item);
        Ok(())
    }

    /// Call this after making room in an item's budget, so that this replica asks the store again.
    pub fn forget_denials(&self, item: &Item) {
        item.keys().for_each(|key| self.table.spent.reset(BudgetId { key, ..item.budget() }));
        self.table.refunds_of(item).fetch_add(1, Relaxed);
    }

    pub(super) async fn start_maintenance(self: &Arc<Self>, maintenance: &mut Maintenance) {
        self.start_heartbeats(maintenance).await;
        maintenance.every_second(self, |stores| {
            stores.catalog.memory.remove_expired();
            stores.count_lost(StoreId::DEFAULT, stores.catalog.memory.take_evicted_records());
            stores.table.spent.remove_expired();
        });
    }

    /// Waits until all that this thread has sent is answered.
    pub async fn flush(&self) {
        join_all(self.remotes().map(Remote::flush)).await;
    }
}

fn note_progress(call: &Call, progress: Progress) {
    let records = call.items.iter().filter_map(|item| item.record.as_ref());
    records.for_each(|record| record.progress.set(progress));
}
