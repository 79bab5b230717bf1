//! Writes that the stores have not received yet: costs that this replica charged without them, and
//! corrections that failed. Each is sent ahead of the next call on its budget, or within a second.
//!
//! Every charge or refund that is not part of a call goes through here, and ends in one of three
//! ways: the store confirms it, it is kept for another try, or it is counted as lost.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::stores::Stores;
use crate::{
    algorithm::{Action, ChargePosition, Params},
    background::{Background, Maintenance},
    features::ItemFeatures,
    sharded::{SHARDS, Shard, Sharded},
    store::{BudgetId, Call, Cause, Failure, Item, Verdict},
    telemetry::LogCap,
    time::{Micros, SECOND},
};

const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// Without this pause, a full store would be sent every pending write twice a second.
const PAUSE_IF_FULL: Micros = 5 * SECOND;
const BUDGETS: usize = 131_072;
const WRITES_PER_BUDGET: usize = 64;
/// Small enough not to delay the calls that queue behind these writes.
const WRITES_AT_ONCE: usize = 128;
/// Ensures that even a write to a very short window lives until the next flush.
const SHORTEST_LIFE: Micros = 2 * SECOND;

const LOSSES_LOGGED_A_SECOND: u64 = 1_000;

type BudgetWrites = SmallVec<[PendingWrite; 1]>;

#[derive(Default)]
pub struct Table(Sharded<BudgetId, BudgetWrites>);

struct PendingWrite {
    /// An unconditional charge, or a refund.
    item: Item,
    /// How many writes have been merged into this one.
    count: u64,
    /// When the write is dropped, on the store's clock. Any later, it would count against unrelated calls.
    expires: Micros,
    /// Flushes skip the write until this time, though a call on its budget still sends it.
    not_before: Micros,
}

impl PendingWrite {
    fn is_refund(&self) -> bool {
        self.item.params().action == Action::Refund
    }

    fn can_merge_with(&self, other: &Self) -> bool {
        let identity =
            |params: &Params| (params.action, params.charge_position, params.rate, params.ceiling);
        identity(self.item.params()) == identity(other.item.params())
    }
}

pub struct PendingWrites {
    table: Arc<Table>,
    pub(super) stores: Arc<Stores>,
    background: Background,
    log_cap: LogCap,
}

impl PendingWrites {
    pub(super) fn new(table: Arc<Table>, stores: Arc<Stores>, background: Background) -> Arc<Self> {
        Arc::new(Self { table, stores, background, log_cap: LogCap::default() })
    }

    /// Sends the pending writes of the call's budgets, and then the call, whose items must all be in one
    /// partition. Everything is queued before this returns.
    pub fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
    ) -> impl Future<Output = Result<Verdict, Failure>> + Unpin + use<> {
        for item in &call.items {
            for write in self.take_sendable(item).unwrap_or_default() {
                self.background.spawn(self.send_write(write));
            }
        }
        self.stores.decide(call)
    }

    /// Keeps an unconditional charge or a refund to send later. If there is no room, sends it at once.
    pub(super) fn defer(self: &Arc<Self>, item: Item) {
        if let Err(write) = self.keep(self.pending_write_for(item)) {
            self.background.spawn(self.send_write(*write));
        }
    }

    /// Sends the pending writes of an item's budget and then, unless its cost is 0, the item itself, which is
    /// an unconditional charge or a refund. Succeeds if the store confirms all of them.
    fn send(self: &Arc<Self>, item: Item) -> impl Future<Output = Result<(), Failure>> + use<> {
        let (mut writes, mut outcome) = match self.take_sendable(&item) {
            Ok(writes) => (writes, Ok(())),
            Err(failure) => (BudgetWrites::new(), Err(failure)),
        };
        writes.extend((item.params().cost > 0).then(|| self.pending_write_for(item)));
        let sending = join_all(writes.into_iter().map(|write| self.send_write(write)));
        self.background.uncancellable(async move {
            for sent in sending.await {
                outcome = outcome.and(sent);
            }
            outcome
        })
    }

    /// Sends corrections a batch at a time. The first batch is queued before this returns.
    pub fn send_all(
        self: &Arc<Self>,
        items: Vec<Item>,
    ) -> impl Future<Output = Vec<Result<(), Failure>>> + use<> {
        let (pending_writes, mut items) = (self.clone(), items.into_iter());
        let mut send_some = move || -> Vec<_> {
            items.by_ref().take(WRITES_AT_ONCE).map(|item| pending_writes.send(item)).collect()
        };
        let mut sent = send_some();
        self.background.uncancellable(async move {
            let mut outcomes = Vec::new();
            while !sent.is_empty() {
                outcomes.extend(join_all(sent).await);
                sent = send_some();
            }
            outcomes
        })
    }

    pub fn send_in_background(self: &Arc<Self>, items: impl IntoIterator<Item = Item>) {
        self.background.spawn(self.send_all(items.into_iter().collect()));
    }

    pub(super) fn reset(&self, item: &Item) {
        self.shard(item).edit_if_any(|map| map.swap_remove(&item.budget()));
    }

    pub(super) fn start_maintenance(self: &Arc<Self>, maintenance: &mut Maintenance) {
        maintenance.every(FLUSH_INTERVAL, self, |pending_writes| async move {
            pending_writes.flush().await
        });
    }

    /// Sends the pending writes to the stores that can be reached, and drops those that have expired.
    pub async fn flush(self: &Arc<Self>) {
        let mut due = Vec::new();
        self.table.0.retain(|writes| {
            self.drop_expired(writes);
            let is_due = |write: &PendingWrite| {
                let store = self.stores.of(&write.item);
                write.not_before <= store.now() && store.can_reach(&write.item)
            };
            if writes.first().is_some_and(is_due) {
                due.append(&mut std::mem::take(writes).into_vec());
            }
            !writes.is_empty()
        });
        let (pending_writes, mut due) = (self.clone(), due.into_iter());
        let sending = self.background.uncancellable(async move {
            while due.len() > 0 {
                let some = due.by_ref().take(WRITES_AT_ONCE);
                join_all(some.map(|write| pending_writes.send_write(write))).await;
            }
        });
        sending.await;
    }

    /// Sends what it can at shutdown, and counts the rest as lost.
    pub(super) async fn close(self: &Arc<Self>) {
        self.flush().await;
        let mut lost = BTreeMap::<_, u64>::new();
        self.table.0.retain(|writes| {
            for write in writes {
                self.give_up(write);
                *lost
                    .entry(self.stores.catalog.get(write.item.place.store).metrics.name)
                    .or_default() += write.count;
            }
            false
        });
        for (store, charges) in lost {
            tracing::warn!(store, charges, "stopping with charges that the store has not taken");
        }
    }

    /// The write is queued before this returns. The future must be run to completion, to handle a failure.
    fn send_write(
        self: &Arc<Self>,
        mut write: PendingWrite,
    ) -> impl Future<Output = Result<(), Failure>> + use<> {
        let (answer, pending_writes) =
            (self.stores.decide(&Call::single(write.item.clone())), self.clone());
        async move {
            let Err(failure) = answer.await else { return Ok(()) };
            if failure.cause == Cause::Full {
                write.not_before = pending_writes.stores.of(&write.item).now() + PAUSE_IF_FULL;
            }
            let unkept =
                if failure.can_retry() { pending_writes.keep(write) } else { Err(write.into()) };
            if let Err(write) = unkept {
                pending_writes.give_up(&write);
            }
            Err(failure)
        }
    }

    /// Counts a write as lost. If it was billable, logs its owner so that the bill can be fixed.
    fn give_up(&self, write: &PendingWrite) {
        self.stores.count_lost(write.item.place.store, write.count);
        log_lost_charge(&write.item, &self.log_cap, self.stores.of(&write.item).now());
    }

    fn pending_write_for(&self, item: Item) -> PendingWrite {
        let (params, now) = (item.params(), self.stores.of(&item).now());
        let expires = match params.charge_position {
            Some(ChargePosition::Window(end)) => end + params.period,
            _ => params.boundaries.second.max(now + params.period),
        };
        PendingWrite { expires: expires.max(now + SHORTEST_LIFE), not_before: 0, count: 1, item }
    }

    /// Adds a write to the table, or returns it if there is no room.
    fn keep(&self, mut write: PendingWrite) -> Result<(), Box<PendingWrite>> {
        // Merge a bucket's writes across its tenants, since there could be any number of them.
        if write.item.params().kind.drains() {
            (write.item.features, write.item.check.params.charge_position) =
                (ItemFeatures::NONE, None);
        }
        let budget = write.item.budget();
        self.shard(&write.item).edit(|map| {
            if map.len() >= BUDGETS / SHARDS && !map.contains_key(&budget) {
                return Err(write.into());
            }
            let writes = map.entry(budget).or_default();
            if let Some(existing) = writes.iter_mut().find(|other| other.can_merge_with(&write)) {
                existing.item.check.params.add_cost(write.item.params().cost);
                existing.count += write.count;
            } else if writes.len() < WRITES_PER_BUDGET {
                // A refund cannot take usage below zero, so the charges must go first.
                writes.insert(if write.is_refund() { writes.len() } else { 0 }, write);
            } else {
                return Err(write.into());
            }
            Ok(())
        })
    }

    /// Takes the pending writes of the item's budget. Fails if there are some and the store is unreachable.
    fn take_sendable(&self, item: &Item) -> Result<BudgetWrites, Failure> {
        let taken = self.shard(item).edit_if_any(|map| {
            let index = map.get_index_of(&item.budget())?;
            if !self.stores.of(item).can_reach(item) {
                return Some(Err(Cause::Unavailable.not_run()));
            }
            let (_, mut writes) = map.swap_remove_index(index)?;
            self.drop_expired(&mut writes);
            Some(Ok(writes))
        });
        taken.unwrap_or_else(|| Ok(BudgetWrites::new()))
    }

    fn drop_expired(&self, writes: &mut BudgetWrites) {
        writes.retain(|write| {
            let has_expired = write.expires <= self.stores.of(&write.item).now();
            if has_expired {
                self.give_up(write);
            }
            !has_expired
        });
    }

    fn shard(&self, item: &Item) -> &Shard<BudgetId, BudgetWrites> {
        self.table.0.shard(item.key.shard(SHARDS))
    }
}

/// Logs a charge that has been given up, if it belongs in a usage report.
pub fn log_lost_charge(item: &Item, log_cap: &LogCap, now: Micros) {
    if let Some(label) = &item.place.label
        && let Some(suppressed) = log_cap.admit(LOSSES_LOGGED_A_SECOND, now)
    {
        let (domain, name, owner) = (&*label.domain, &*label.name, &*label.owner);
        let (cost, refund) = (item.params().cost, item.params().action == Action::Refund);
        tracing::warn!(
            domain,
            name,
            owner,
            cost,
            refund,
            suppressed,
            "a usage report may lack this"
        );
    }
}
