//! Opens, renews and settles reservations.
//!
//! A reservation is a record of the charges that a verdict lists. Whoever takes the record amends
//! those charges, which is what makes settling happen once. Records are kept in the default store.

mod draft;
mod ids;
mod pool;
mod record;

use std::sync::Arc;

use foldhash::HashSet;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::timeout_at;

pub use self::{draft::came_true, ids::key_of, record::Actual};
use self::{
    ids::{Id, Ids},
    record::held_charges,
};
use super::{
    Decision,
    chain::{Arrears, Chain, Stores},
};
use crate::{
    algorithm::Meter,
    background::{Background, Upkeep},
    policy::BudgetKey,
    proto::v1::{StoredCharge, StoredReservation},
    store::{
        Call, Cause, Claim, Claimed, Failure, Item, MemoryReservations, Opened, ReservationKey,
        ReservationStore, StoreId, Verdict,
    },
    time::{Clock, Instant, Micros},
};

/// Tries at an id whose partition can be reached.
const ID_ATTEMPTS: usize = 16;
const RENEWED_AT_ONCE: usize = 128;

/// The records that only this replica can settle.
pub struct Table {
    /// Those that the store surely never got.
    unstored: MemoryReservations,
    /// Of the charges made on this replica's share of a limit.
    local: MemoryReservations,
}

impl Table {
    pub fn new(capacity: usize, clock: &Clock) -> Self {
        let records = || MemoryReservations::new(capacity, clock.clone());
        Self { unstored: records(), local: records() }
    }

    pub fn len(&self) -> usize {
        self.unstored.len() + self.local.len()
    }
}

/// Whether whoever settles will hear of a failure, and can try again.
#[derive(Clone, Copy, PartialEq)]
pub enum Settler {
    CanRetry,
    CannotRetry,
}

pub struct Reservations {
    table: Arc<Table>,
    stores: Arc<Stores>,
    arrears: Arc<Arrears>,
    background: Background,
    ids: Mutex<Ids>,
}

impl Reservations {
    pub(super) fn new(table: Arc<Table>, chain: &Chain, background: Background) -> Self {
        let (stores, arrears) = (chain.stores.clone(), chain.arrears.clone());
        Self { table, stores, arrears, background, ids: Mutex::default() }
    }

    fn store(&self) -> &dyn ReservationStore {
        self.stores.get(StoreId::DEFAULT).reservations()
    }

    /// Opens the reservation of an admitted call, if it has a limit with `hold`, and gives its id.
    pub async fn open(
        self: &Arc<Self>,
        decision: &Decision<'_>,
        call: &Call,
        verdict: &Verdict,
        deadline: Option<Instant>,
    ) -> Option<String> {
        let longest_hold = decision.limits.iter().filter_map(|applied| applied.hold()).max()?;
        let (mut stored, mut local) = (StoredReservation::default(), StoredReservation::default());
        for index in amendable(decision, call) {
            let item = &call.items[index];
            let free = (item.terms().cost == 0).then(|| item.clone());
            for charge in verdict.outcomes[index].charges(item).chain(free) {
                let (record, store) = match charge.place.store {
                    StoreId::LOCAL => (&mut local, ""),
                    StoreId::DEFAULT => (&mut stored, ""),
                    other => (&mut stored, &*self.stores.catalog.get(other).name),
                };
                record.add(decision, index, &charge, store, || self.stores.of(&charge).now());
            }
        }

        let id @ Id { key, .. } = self.new_id()?;
        if local != StoredReservation::default() {
            self.count(self.table.local.open_now(key, longest_hold, local.encode_to_vec()));
        }
        let writing = self.clone().write(key, longest_hold, stored.encode_to_vec());
        let writing = self.background.uncancellable(writing);
        match self.stores.deadline(StoreId::DEFAULT, deadline) {
            Some(deadline) => timeout_at(deadline, writing).await.unwrap_or(()),
            None => writing.await,
        }
        Some(id.text())
    }

    fn new_id(&self) -> Option<Id> {
        let mut tries = (0..ID_ATTEMPTS).filter_map(|_| Id::new());
        tries.find(|id| self.store().can_open(id.key)).or_else(Id::new)
    }

    async fn write(self: Arc<Self>, key: ReservationKey, hold: Micros, contents: Vec<u8>) {
        let failure = match self.store().open(key, hold, &contents).await {
            Ok(opened) => return self.count(opened),
            Err(failure) => failure,
        };
        self.stores.catalog.get(StoreId::DEFAULT).metrics.failed(failure.cause.label());
        if failure.in_doubt {
            // A copy here could be settled as well as the store's.
            self.stores.count_lost(StoreId::DEFAULT, 1);
        } else {
            self.count(self.table.unstored.open_now(key, hold, contents));
        }
    }

    fn count(&self, opened: Opened) {
        self.stores.count_lost(StoreId::DEFAULT, opened.evicted.into());
    }

    /// True once every store has confirmed its part, and false if the reservation is not open. On a
    /// failure, what surely did not reach a store is owed to it. It must be run to its end.
    /// `count` is shown the charges that it replaces.
    pub async fn settle(
        &self,
        key: ReservationKey,
        actual: &Actual,
        settler: Settler,
        count: impl FnOnce(&[StoredCharge]),
    ) -> Result<bool, Failure> {
        let claim = Claim::Settle { cost: actual.cost };
        let local = self.amend_local(key, claim, actual).await;
        let claimed = self.claim(key, claim).await.inspect_err(|failure| {
            if failure.in_doubt || settler == Settler::CannotRetry {
                self.stores.count_lost(StoreId::DEFAULT, 1);
            }
        });
        self.amend_stored(claimed?, &local, claim, actual, count).await
    }

    pub async fn renew(&self, key: ReservationKey) -> Result<bool, Failure> {
        let unchanged = &Actual::default();
        let local = self.amend_local(key, Claim::Renew, unchanged).await;
        let claimed = self.claim(key, Claim::Renew).await?;
        self.amend_stored(claimed, &local, Claim::Renew, unchanged, |_| ()).await
    }

    async fn claim(&self, key: ReservationKey, claim: Claim) -> Result<Option<Claimed>, Failure> {
        match self.table.unstored.claim_now(key, claim) {
            Some(claimed) => Ok(Some(claimed)),
            None => self.store().claim(key, claim).await,
        }
    }

    /// Gives the budgets that it has amended.
    async fn amend_local(
        &self,
        key: ReservationKey,
        claim: Claim,
        actual: &Actual,
    ) -> HashSet<BudgetKey> {
        let claimed = self.table.local.claim_now(key, claim);
        let charges = claimed.and_then(|claimed| held_charges(&claimed)).unwrap_or_default();
        let now = self.stores.get(StoreId::LOCAL).now();
        let amendment = |charge| record::amendment(charge, StoreId::LOCAL, claim, actual, now);
        let items: Vec<_> = charges.iter().filter_map(amendment).collect();
        let budgets = items.iter().map(|item| item.key).collect();
        self.send(items, claim).await;
        budgets
    }

    async fn amend_stored(
        &self,
        claimed: Option<Claimed>,
        local: &HashSet<BudgetKey>,
        claim: Claim,
        actual: &Actual,
        count: impl FnOnce(&[StoredCharge]),
    ) -> Result<bool, Failure> {
        let Some(claimed) = claimed else { return Ok(false) };
        let charges = held_charges(&claimed).ok_or_else(|| self.unreadable())?;
        count(&charges);
        let amendment = |charge: &StoredCharge| {
            let store = match &*charge.store {
                "" => StoreId::DEFAULT,
                name => self.stores.catalog.id_of(name)?,
            };
            record::amendment(charge, store, claim, actual, self.stores.get(store).now())
        };
        let items: Vec<_> = charges.iter().filter_map(amendment).collect();
        if let Some(amended) = claimed.amended {
            for (item, state) in items.into_iter().zip(amended.states) {
                let meter = state.map(|state| Meter::open(state, item.terms().cycle(), amended.at));
                self.stores.note_amendment(item, meter);
            }
            return Ok(true);
        }
        let budgets: Vec<_> = items.iter().map(|item| item.key).collect();
        let mut outcome =
            if items.len() == charges.len() { Ok(()) } else { Err(self.unreadable()) };
        for (amended, budget) in self.send(items, claim).await.into_iter().zip(budgets) {
            // A limit that was decided locally has been charged there, and its store can wait.
            if !local.contains(&budget) {
                outcome = outcome.and(amended);
            }
        }
        outcome.map(|()| true)
    }

    async fn send(&self, amendments: Vec<Item>, claim: Claim) -> Vec<Result<(), Failure>> {
        if claim != Claim::Renew {
            return self.arrears.amend_all(amendments).await;
        }
        // Not owed if it fails: a late renewal would hold a permit for longer than was asked.
        let renew = async |item: Item| match item.terms().cost {
            0 => Ok(()),
            _ => self.stores.decide(&Call::single(item)).await.map(drop),
        };
        stream::iter(amendments).map(renew).buffered(RENEWED_AT_ONCE).collect().await
    }

    /// A record that this replica cannot follow is a lost settle.
    fn unreadable(&self) -> Failure {
        self.stores.count_lost(StoreId::DEFAULT, 1);
        Cause::Unreadable.not_run()
    }

    pub fn start_upkeep(&self, upkeep: &mut Upkeep) {
        upkeep.sweep(&self.table, |table| {
            table.unstored.sweep();
            table.local.sweep();
        });
    }
}

/// The positions of the items that a settle amends.
fn amendable(decision: &Decision<'_>, call: &Call) -> impl Iterator<Item = usize> {
    decision.limits.iter().enumerate().filter_map(|(index, applied)| {
        // A limit with a fixed `cost` keeps it.
        let is_amendable =
            applied.limit.cost.is_none() || call.items[index].terms().kind.has_permits();
        (is_amendable && applied.hold().is_some()).then_some(index)
    })
}
