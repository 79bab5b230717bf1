//! Leases: units that this replica takes from a shared budget in advance, to spend with no round trip.
//!
//! A unit is charged in the store before it is spent here, so the replicas never spend more than they took,
//! unless the limit has an [`overdraft`]. An item that its lease cannot cover goes down the chain like any other.

mod lease;
mod overdraft;

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;

use self::{
    lease::Lease,
    overdraft::{Distant, Overdrawn},
};
use super::{denials::KnownDenials, pending_writes::PendingWrites, stores::Stores};
use crate::{
    algorithm::{Action, Params, Reading, Readings},
    background::{Background, Maintenance},
    sharded::{Map, SHARDS, Shard, Sharded},
    store::{Basis, BudgetId, Call, Handling, Item, Outcome, Verdict},
    time::{self, Clock, Instant},
};

const LEASES: usize = 16_384;
const RETURN_INTERVAL: Duration = Duration::from_millis(500);

pub struct Table {
    leases: Sharded<BudgetId, Lease>,
    overdrawn: Overdrawn,
    clock: Clock,
}

impl Table {
    pub fn new(clock: Clock) -> Self {
        Self { leases: Sharded::default(), overdrawn: Overdrawn::default(), clock }
    }

    pub fn units(&self) -> u64 {
        let of_shard =
            |leases: &mut Map<_, Lease>| leases.values().map(|one| one.units).sum::<u64>();
        self.leases.shards().map(|shard| shard.edit(of_shard)).sum()
    }

    fn shard(&self, item: &Item) -> &Shard<BudgetId, Lease> {
        self.leases.shard(item.key.shard(SHARDS))
    }

    fn with<T>(&self, item: &Item, edit: impl FnOnce(&mut Lease) -> Option<T>) -> Option<T> {
        self.shard(item).edit_if_any(|leases| edit(leases.get_mut(&item.budget())?))
    }

    /// Like [`Self::with`], but starts a lease if there is none and the table has room.
    fn with_started<T>(
        &self,
        item: &Item,
        edit: impl FnOnce(&mut Lease) -> Option<T>,
    ) -> Option<T> {
        self.shard(item).edit(|leases| {
            if leases.len() >= LEASES / SHARDS && !leases.contains_key(&item.budget()) {
                return None;
            }
            edit(leases.entry(item.budget()).or_insert_with(|| Lease::new(item)))
        })
    }
}

/// All that a call asks of one leased budget. A lease covers the whole of it or none, since the
/// store judges each of a budget's items by the sum of those before it.
struct Demand<'a> {
    first: &'a Item,
    cost: u64,
    /// Every item is an ordinary enforced check, with the same rate and capacity.
    is_leasable: bool,
    exceeds_deadline: bool,
    /// What was done about a store that is distant but healthy.
    distant: Option<Distant>,
    /// Set once the lease has covered the cost.
    reading: Option<Reading>,
}

pub struct Leases {
    table: Arc<Table>,
    pub(super) next: KnownDenials,
    pub(super) pending_writes: Arc<PendingWrites>,
    background: Background,
}

impl Leases {
    pub(super) fn new(
        table: Arc<Table>,
        next: KnownDenials,
        pending_writes: Arc<PendingWrites>,
        background: Background,
    ) -> Arc<Self> {
        Arc::new(Self { table, next, pending_writes, background })
    }

    fn stores(&self) -> &Stores {
        &self.pending_writes.stores
    }

    pub(super) async fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Verdict {
        if !call.items.iter().any(|item| self.is_leased(item)) {
            return self.next.decide(call, deadline).await;
        }
        let mut demands = self.demands_of(call);
        demands.values_mut().for_each(|demand| self.spend(demand));
        let covered = call.items.iter().map(|item| demands.get(&item.budget())?.reading);
        match covered.collect::<Option<Readings>>() {
            Some(readings) => Verdict::of(true, readings, Basis::Cached),
            None => Box::pin(self.decide_rest(call, demands, deadline)).await,
        }
    }

    fn is_leased(&self, item: &Item) -> bool {
        item.handling.lease.is_some() && self.stores().of(item).timeout().is_some()
    }

    fn demands_of<'a>(&self, call: &'a Call) -> Map<BudgetId, Demand<'a>> {
        let mut demands = Map::default();
        for first in call.items.iter().filter(|item| self.is_leased(item)) {
            let none = Demand {
                first,
                cost: 0,
                is_leasable: true,
                exceeds_deadline: false,
                distant: None,
                reading: None,
            };
            demands.entry(first.budget()).or_insert(none);
        }
        for item in &call.items {
            let Some(demand) = demands.get_mut(&item.budget()) else { continue };
            let (Params { action, shadow, cost, rate, capacity, .. }, first) =
                (*item.params(), demand.first.params());
            demand.cost = demand.cost.saturating_add(cost);
            demand.is_leasable &= action == Action::ChargeAdmitted
                && cost > 0
                && !shadow
                && item.check.quota.is_none()
                && item.record.is_none()
                && item.handling.lease.is_some()
                && (rate, capacity) == (first.rate, first.capacity);
        }
        demands
    }

    fn spend(self: &Arc<Self>, demand: &mut Demand) {
        demand.reading = self.table.with(demand.first, |lease| {
            // A bucket's lease can hold more than its burst, but such a cost never fits.
            let can_fit = demand.cost <= demand.first.params().capacity;
            if !demand.is_leasable || !can_fit || !lease.is_for(demand.first) {
                return None;
            }
            let reading = lease.spend(demand.cost, self.table.clock.now())?;
            self.top_up(lease, demand.first);
            Some(reading)
        });
    }

    async fn decide_rest(
        self: &Arc<Self>,
        call: &Call,
        mut demands: Map<BudgetId, Demand<'_>>,
        mut deadline: Option<Instant>,
    ) -> Verdict {
        let has_others = call.items.iter().any(|item| !demands.contains_key(&item.budget()));
        for demand in demands.values_mut().filter(|demand| demand.reading.is_none()) {
            self.decide_if_distant(demand, deadline);
            if demand.distant.is_some() {
                continue;
            }
            // Wait for a top-up that is in flight, since the store would count its units as spent.
            if let Some(top_up) = self.table.with(demand.first, |lease| lease.top_up.clone())
                && let Some(end) = self.stores().deadline(demand.first.place.store, deadline)
            {
                let halfway = end - (end - time::now()) / 2;
                timeout_at(if has_others { halfway } else { end }, top_up.cancelled()).await.ok();
                deadline = Some(end);
                self.spend(demand);
            }
            let exceeds_deadline = |lease: &mut Lease| Some(lease.is_slower_than(deadline?));
            demand.exceeds_deadline =
                demand.is_leasable && self.table.with(demand.first, exceeds_deadline) == Some(true);
            if demand.reading.is_none() && !demand.exceeds_deadline {
                self.refund_unspent(demand.first);
            }
        }
        let rest =
            Call::of(call.items.iter().filter_map(|item| match demands.get(&item.budget()) {
                Some(Demand { reading: Some(_), .. }) => None,
                Some(Demand { distant: Some(Distant::Denied(_)), .. }) => {
                    Some(overdraft::to_deny(item))
                }
                Some(&Demand { exceeds_deadline, .. }) => Some(Item {
                    handling: Handling { exceeds_deadline, ..item.handling },
                    ..item.clone()
                }),
                None => Some(item.clone()),
            }));
        let mut verdict = match rest.items.is_empty() {
            true => Verdict::of(true, [], Basis::Cached),
            false => self.next.decide(&Arc::new(rest), deadline).await,
        };

        self.merge(call, &demands, &mut verdict);
        verdict
    }

    /// Merges the outcomes of the leased items into the verdict for the other items.
    fn merge(
        self: &Arc<Self>,
        call: &Call,
        demands: &Map<BudgetId, Demand>,
        verdict: &mut Verdict,
    ) {
        let mut of_rest = std::mem::take(&mut verdict.outcomes).into_iter();
        for item in &call.items {
            let demand = demands.get(&item.budget());
            let mut outcome = match demand.and_then(|demand| Some((demand, demand.reading?))) {
                Some((demand, mut reading)) => {
                    if demand.distant == Some(Distant::Overdrew) {
                        self.confirm_overdraft(item, &reading, verdict.allowed);
                    } else if !verdict.allowed {
                        self.table.with(item, |lease| lease.unspend(item.params().cost, &reading));
                    }
                    if !verdict.allowed {
                        (reading.charged, reading.remaining) =
                            (false, reading.remaining + demand.cost);
                    }
                    Outcome { reading, basis: Basis::Cached }
                }
                None => of_rest.next().unwrap_or(Outcome::PENDING),
            };
            if demand.is_some_and(|demand| demand.is_leasable && demand.reading.is_none()) {
                self.begin(item, &outcome);
            }
            if let Some(Distant::Denied(wait)) = demand.and_then(|demand| demand.distant) {
                overdraft::make_ordinary(item, wait, &mut outcome);
            }
            verdict.outcomes.push(outcome);
        }
    }

    /// Refunds a lease that cannot cover a call. The refund is queued ahead of the call, so that the store
    /// counts those units as available.
    fn refund_unspent(&self, item: &Item) {
        let unspent = self.table.shard(item).edit_if_any(|leases| {
            let lease = leases.get_mut(&item.budget())?;
            let unspent = lease.take_unspent();
            if !lease.is_for(item) && lease.top_up.is_none() {
                leases.swap_remove(&item.budget());
            }
            unspent
        });
        if unspent.is_some() {
            self.pending_writes.send_in_background(unspent);
        }
    }

    /// Starts a lease after the store has admitted an item, or has answered too slowly for the caller.
    fn begin(self: &Arc<Self>, item: &Item, outcome: &Outcome) {
        let left_in_store = match outcome.degraded() {
            Some(degraded) if degraded.failure.in_doubt => None,
            None if outcome.reading.charged => Some(outcome.reading.remaining),
            _ => return,
        };
        self.table.with_started(item, |lease| {
            lease.is_for(item).then(|| {
                lease.bypassed(left_in_store, self.table.clock.now());
                self.top_up(lease, item);
            })
        });
    }

    fn top_up(self: &Arc<Self>, lease: &mut Lease, latest: &Item) {
        let replicas = self.stores().catalog.get(latest.place.store).replicas();
        let asked_at = self.table.clock.now();
        let Some(asked) = lease.next_top_up(latest, replicas, asked_at) else { return };
        let landed = lease.top_up.insert(CancellationToken::new()).clone().drop_guard();
        let (asked, latest, leases) = (Call::single(asked), latest.clone(), self.clone());
        // The overdraft goes first, so that the answer counts it.
        if let Some(charges) = lease.overdraft.take_unsent() {
            self.pending_writes.send_in_background(charges);
        }
        let (answer, sent) = (self.pending_writes.decide(&asked), time::now());
        self.background.spawn(async move {
            let (answer, params) = (answer.await, asked.items[0].params());
            if params.cost > 0 && answer.as_ref().is_err_and(|failure| failure.in_doubt) {
                leases.stores().count_lost(latest.place.store, 1);
            }
            let reading = answer.ok().map(|verdict| verdict.outcomes[0].reading);
            reading.inspect(|reading| leases.table.overdrawn.learn(&latest, reading, asked_at));
            leases.table.with(&latest, |lease| {
                lease.topped_up(params, asked_at, time::now() - sent, reading);
                (params.cost == 0 || lease.overdraft.has_unsent())
                    .then(|| leases.top_up(lease, &latest))
            });
            drop(landed);
        });
    }

    pub(super) fn reset(&self, item: &Item) {
        self.table.overdrawn.forget(item);
        self.table.shard(item).edit_if_any(|leases| leases.swap_remove(&item.budget()));
    }

    pub(super) fn start_maintenance(self: &Arc<Self>, maintenance: &mut Maintenance) {
        maintenance.every(
            RETURN_INTERVAL,
            self,
            |leases| async move { leases.refund_idle().await },
        );
    }

    pub async fn refund_idle(&self) {
        let now = self.table.clock.now();
        self.table.overdrawn.remove_expired(now);
        self.refund_where(|lease| lease.is_idle(now)).await;
    }

    pub async fn refund_all(&self) {
        self.refund_where(|_| true).await;
    }

    async fn refund_where(&self, is_due: impl Fn(&Lease) -> bool) {
        let mut refunds = Vec::new();
        self.table.leases.retain(|lease| {
            let is_due = is_due(lease);
            if is_due {
                refunds.extend(lease.take_unspent());
                refunds.extend(lease.overdraft.take_unsent().into_iter().flatten());
            }
            !is_due
        });
        self.pending_writes.send_all(refunds).await;
    }
}
