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
    algorithm::{Action, Kind, Mark, Terms},
    background::{Background, Upkeep},
    sharded::{SHARDS, Shard, Sharded},
    store::{BudgetId, Call, Cause, Failure, Item, Verdict},
    telemetry::LogCap,
    time::{Micros, SECOND},
};

const PAYMENT_INTERVAL: Duration = Duration::from_millis(500);
/// A full store would otherwise be offered every debt twice a second.
const REST_IF_FULL: Micros = 5 * SECOND;
const BUDGETS: usize = 131_072;
const DEBTS_PER_BUDGET: usize = 64;
/// Few enough not to hold up the calls that queue behind them.
const PAYMENTS_AT_ONCE: usize = 128;
/// So that even a debt to a very short window gets its turn.
const SHORTEST_LIFE: Micros = 2 * SECOND;

const LOSSES_LOGGED_A_SECOND: u64 = 1_000;

type Debts = SmallVec<[Debt; 1]>;

#[derive(Default)]
pub struct Table(Sharded<BudgetId, Debts>);

struct Debt {
    /// An unconditional charge, or a refund.
    item: Item,
    /// How many have been summed into it.
    count: u64,
    /// On the store's clock. After this it would land among charges that it has nothing to do with.
    expires: Micros,
    /// Until then only a call on its budget brings it up again.
    rests_until: Micros,
}

impl Debt {
    fn is_refund(&self) -> bool {
        self.item.terms().action == Action::Refund
    }

    fn is_like(&self, other: &Self) -> bool {
        let essence = |terms: &Terms| (terms.action, terms.mark, terms.rate, terms.ceiling);
        essence(self.item.terms()) == essence(other.item.terms())
    }
}

pub struct Arrears {
    table: Arc<Table>,
    pub(super) stores: Arc<Stores>,
    background: Background,
    log_cap: LogCap,
}

impl Arrears {
    pub(super) fn new(table: Arc<Table>, stores: Arc<Stores>, background: Background) -> Arc<Self> {
        Arc::new(Self { table, stores, background, log_cap: LogCap::default() })
    }

    /// For a call of one partition, which is on its way when this returns.
    pub fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
    ) -> impl Future<Output = Result<Verdict, Failure>> + Unpin + use<> {
        for item in &call.items {
            for debt in self.take_payable(item).unwrap_or_default() {
                self.background.spawn(self.pay(debt));
            }
        }
        self.stores.decide(call)
    }

    /// Notes an unconditional charge or a refund, to be paid later.
    pub(super) fn owe(self: &Arc<Self>, item: Item) {
        if let Err(debt) = self.keep(self.debt_for(item)) {
            self.background.spawn(self.pay(*debt));
        }
    }

    /// Sends what an item's budget is owed and then, unless its cost is 0, the item: an
    /// unconditional charge or a refund. Succeeds if the store confirms all of it.
    fn amend(self: &Arc<Self>, item: Item) -> impl Future<Output = Result<(), Failure>> + use<> {
        let (mut debts, mut outcome) = match self.take_payable(&item) {
            Ok(debts) => (debts, Ok(())),
            Err(failure) => (Debts::new(), Err(failure)),
        };
        debts.extend((item.terms().cost > 0).then(|| self.debt_for(item)));
        let payments = join_all(debts.into_iter().map(|debt| self.pay(debt)));
        self.background.uncancellable(async move {
            for paid in payments.await {
                outcome = outcome.and(paid);
            }
            outcome
        })
    }

    /// Amends a few at a time, of which the first are on their way when this returns.
    pub fn amend_all(
        self: &Arc<Self>,
        items: Vec<Item>,
    ) -> impl Future<Output = Vec<Result<(), Failure>>> + use<> {
        let (arrears, mut items) = (self.clone(), items.into_iter());
        let mut send_some = move || -> Vec<_> {
            items.by_ref().take(PAYMENTS_AT_ONCE).map(|item| arrears.amend(item)).collect()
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

    pub fn amend_in_background(self: &Arc<Self>, items: impl IntoIterator<Item = Item>) {
        self.background.spawn(self.amend_all(items.into_iter().collect()));
    }

    pub(super) fn forget(&self, item: &Item) {
        self.shard(item).edit_if_any(|map| map.swap_remove(&item.budget()));
    }

    pub(super) fn start_upkeep(self: &Arc<Self>, upkeep: &mut Upkeep) {
        upkeep.every(PAYMENT_INTERVAL, self, |arrears| async move { arrears.pay_all().await });
    }

    /// Pays the stores that can be reached, and gives up the debts that have expired.
    pub async fn pay_all(self: &Arc<Self>) {
        let mut due = Vec::new();
        self.table.0.retain(|debts| {
            self.drop_expired(debts);
            let is_due = |debt: &Debt| {
                let store = self.stores.of(&debt.item);
                debt.rests_until <= store.now() && store.can_reach(&debt.item)
            };
            if debts.first().is_some_and(is_due) {
                due.append(&mut std::mem::take(debts).into_vec());
            }
            !debts.is_empty()
        });
        let (arrears, mut due) = (self.clone(), due.into_iter());
        let paying = self.background.uncancellable(async move {
            while due.len() > 0 {
                let some = due.by_ref().take(PAYMENTS_AT_ONCE);
                join_all(some.map(|debt| arrears.pay(debt))).await;
            }
        });
        paying.await;
    }

    /// Pays what it can, and counts the rest as lost.
    pub(super) async fn close(self: &Arc<Self>) {
        self.pay_all().await;
        let mut lost = 0;
        self.table.0.retain(|debts| {
            for debt in debts {
                self.give_up(debt);
                lost += debt.count;
            }
            false
        });
        if lost > 0 {
            tracing::warn!(charges = lost, "stopping with charges that the store has not taken");
        }
    }

    /// The debt is on its way when this returns. The future must be run to its end.
    fn pay(self: &Arc<Self>, mut debt: Debt) -> impl Future<Output = Result<(), Failure>> + use<> {
        let (answer, arrears) =
            (self.stores.decide(&Call::single(debt.item.clone())), self.clone());
        async move {
            let Err(failure) = answer.await else { return Ok(()) };
            if failure.cause == Cause::Full {
                debt.rests_until = arrears.stores.of(&debt.item).now() + REST_IF_FULL;
            }
            let unkept = if failure.can_retry() { arrears.keep(debt) } else { Err(debt.into()) };
            if let Err(debt) = unkept {
                arrears.give_up(&debt);
            }
            Err(failure)
        }
    }

    /// Says whose it was if it was to be billed, so that the bill can be mended.
    fn give_up(&self, debt: &Debt) {
        self.stores.count_lost(debt.item.place.store, debt.count);
        if let Some(label) = &debt.item.place.label
            && let Some(suppressed) =
                self.log_cap.admit(LOSSES_LOGGED_A_SECOND, self.stores.of(&debt.item).now())
        {
            let (domain, name, owner) = (&*label.domain, &*label.name, &*label.owner);
            let (cost, refund) = (debt.item.terms().cost, debt.is_refund());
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

    fn debt_for(&self, item: Item) -> Debt {
        let (terms, now) = (item.terms(), self.stores.of(&item).now());
        let expires = match terms.mark {
            Some(Mark::Window(end)) => end + terms.period,
            _ => terms.edges.second.max(now + terms.period),
        };
        Debt { expires: expires.max(now + SHORTEST_LIFE), rests_until: 0, count: 1, item }
    }

    /// Gives the debt back if there is no room for it.
    fn keep(&self, mut debt: Debt) -> Result<(), Box<Debt>> {
        // A bucket is owed one sum for all its tenants, who could be any number.
        if debt.item.terms().kind == Kind::Bucket {
            (debt.item.pool, debt.item.check.terms.mark) = (None, None);
        }
        let budget = debt.item.budget();
        self.shard(&debt.item).edit(|map| {
            if map.len() >= BUDGETS / SHARDS && !map.contains_key(&budget) {
                return Err(debt.into());
            }
            let debts = map.entry(budget).or_default();
            if let Some(like) = debts.iter_mut().find(|other| other.is_like(&debt)) {
                like.item.check.terms.add_cost(debt.item.terms().cost);
                like.count += debt.count;
            } else if debts.len() < DEBTS_PER_BUDGET {
                // A refund takes back only what is there, so the charges go first.
                debts.insert(if debt.is_refund() { debts.len() } else { 0 }, debt);
            } else {
                return Err(debt.into());
            }
            Ok(())
        })
    }

    /// Fails if the item's budget is owed something and cannot be reached.
    fn take_payable(&self, item: &Item) -> Result<Debts, Failure> {
        let taken = self.shard(item).edit_if_any(|map| {
            let index = map.get_index_of(&item.budget())?;
            if !self.stores.of(item).can_reach(item) {
                return Some(Err(Cause::Unavailable.not_run()));
            }
            let (_, mut debts) = map.swap_remove_index(index)?;
            self.drop_expired(&mut debts);
            Some(Ok(debts))
        });
        taken.unwrap_or_else(|| Ok(Debts::new()))
    }

    fn drop_expired(&self, debts: &mut Debts) {
        debts.retain(|debt| {
            let has_expired = debt.expires <= self.stores.of(&debt.item).now();
            if has_expired {
                self.give_up(debt);
            }
            !has_expired
        });
    }

    fn shard(&self, item: &Item) -> &Shard<BudgetId, Debts> {
        self.table.0.shard(item.key.shard(SHARDS))
    }
}
