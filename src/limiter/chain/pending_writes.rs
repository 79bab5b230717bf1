//! What this replica owes the stores: costs that it has let pass without them, and amendments that
//! they could not take. A debt is paid ahead of the next call on its budget, or within a second.
//!
//! Every charge or refund that is not part of a call goes through here, and ends in one of three
//! ways: the store confirms it, it is kept for another try, or it is counted as lost.

use std::{sync::Arc, time::Duration};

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
/// A full store would otherwise be offered every debt twice a second.
const PAUSE_IF_FULL: Micros = 5 * SECOND;
const BUDGETS: usize = 131_072;
const WRITES_PER_BUDGET: usize = 64;
/// Few enough not to hold up the calls that queue behind them.
const WRITES_AT_ONCE: usize = 128;
/// So that even a debt to a very short window gets its turn.
const SHORTEST_LIFE: Micros = 2 * SECOND;

const LOSSES_LOGGED_A_SECOND: u64 = 1_000;

type BudgetWrites = SmallVec<[PendingWrite; 1]>;

#[derive(Default)]
pub struct Table(Sharded<BudgetId, BudgetWrites>);

struct PendingWrite {
    /// An unconditional charge, or a refund.
    item: Item,
    /// How many have been summed into it.
    count: u64,
    /// On the store's clock. After this it would land among charges that it has nothing to do with.
    expires: Micros,
    /// Until then only a call on its budget brings it up again.
    not_before: Micros,
}

impl PendingWrite {
    fn is_refund(&self) -> bool {
        self.item.params().action == Action::Refund
    }

    fn is_like(&self, other: &Self) -> bool {
        let essence =
            |params: &Params| (params.action, params.charge_position, params.rate, params.ceiling);
        essence(self.item.params()) == essence(other.item.params())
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

    /// For a call of one partition, which is on its way when this returns.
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

    /// Notes an unconditional charge or a refund, to be paid later.
    pub(super) fn defer(self: &Arc<Self>, item: Item) {
        if let Err(write) = self.keep(self.pending_write_for(item)) {
            self.background.spawn(self.send_write(*write));
        }
    }

    /// Sends what an item's budget is owed and then, unless its cost is 0, the item: an
    /// unconditional charge or a refund. Succeeds if the store confirms all of it.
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

    /// Amends a few at a time, of which the first are on their way when this returns.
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

    /// Pays the stores that can be reached, and gives up the debts that have expired.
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

    /// Pays what it can, and counts the rest as lost.
    pub(super) async fn close(self: &Arc<Self>) {
        self.flush().await;
        let mut lost = 0;
        self.table.0.retain(|writes| {
            for write in writes {
                self.give_up(write);
                lost += write.count;
            }
            false
        });
        if lost > 0 {
            tracing::warn!(charges = lost, "stopping with charges that the store has not taken");
        }
    }

    /// The debt is on its way when this returns. The future must be run to its end.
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

    /// Says whose it was if it was to be billed, so that the bill can be mended.
    fn give_up(&self, write: &PendingWrite) {
        self.stores.count_lost(write.item.place.store, write.count);
        if let Some(label) = &write.item.place.label
            && let Some(suppressed) =
                self.log_cap.admit(LOSSES_LOGGED_A_SECOND, self.stores.of(&write.item).now())
        {
            let (domain, name, owner) = (&*label.domain, &*label.name, &*label.owner);
            let (cost, refund) = (write.item.params().cost, write.is_refund());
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

    fn pending_write_for(&self, item: Item) -> PendingWrite {
        let (params, now) = (item.params(), self.stores.of(&item).now());
        let expires = match params.charge_position {
            Some(ChargePosition::Window(end)) => end + params.period,
            _ => params.boundaries.second.max(now + params.period),
        };
        PendingWrite { expires: expires.max(now + SHORTEST_LIFE), not_before: 0, count: 1, item }
    }

    /// Gives the debt back if there is no room for it.
    fn keep(&self, mut write: PendingWrite) -> Result<(), Box<PendingWrite>> {
        // A bucket is owed one sum for all its tenants, who could be any number.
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
            if let Some(like) = writes.iter_mut().find(|other| other.is_like(&write)) {
                like.item.check.params.add_cost(write.item.params().cost);
                like.count += write.count;
            } else if writes.len() < WRITES_PER_BUDGET {
                // A refund takes back only what is there, so the charges go first.
                writes.insert(if write.is_refund() { writes.len() } else { 0 }, write);
            } else {
                return Err(write.into());
            }
            Ok(())
        })
    }

    /// Fails if the item's budget is owed something and cannot be reached.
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
