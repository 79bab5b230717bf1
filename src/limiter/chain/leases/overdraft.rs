//! What a replica does for a call that its lease cannot cover, when the store is healthy but far away.
//!
//! With `overdraft: N` it admits up to N units, and charges them with the next top-up. They count against N until
//! that top-up's answer, which shows whether the budget has room for more. So a budget passes its limit by at most
//! N for each replica. A call that cannot be admitted and cannot wait is denied, and that is not a store failure.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Demand, Lease, Leases};
use crate::{
    algorithm::{ChargePosition, Reading, Wait},
    policy::FailureAnswer,
    store::{Basis, BudgetId, Cause, Handling, Item, Outcome},
    time::{self, Instant, Micros, SECOND},
};

/// A nearer store is simply asked, if the caller has the time.
const DISTANT: Duration = Duration::from_millis(5);
/// A call may have to wait for a read, a top-up and its own answer.
const ROUND_TRIPS_TO_WAIT: u32 = 3;
/// What the store said longer ago than this may have been undone by a refund, a reset or a returned lease.
pub const FRESH: Micros = 2 * SECOND;
const MOST_OVERDRAWN: usize = 65_536;

#[derive(Clone, Copy, PartialEq)]
pub enum Distant {
    Overdrew,
    /// With the retry time, if it is known.
    Denied(Option<Wait>),
}

/// One budget's overdraft on this replica.
#[derive(Default)]
pub struct Overdraft {
    /// The units that are admitted, or about to be, and that no answer from the store has counted yet.
    drawn: u64,
    /// The part of that which has been sent.
    sent: u64,
    /// The charges to send, one for each window.
    unsent: Vec<Item>,
}

impl Overdraft {
    /// Returns all that is then drawn, unless that would be over `most`.
    pub fn draw(&mut self, cost: u64, most: u64) -> Option<u64> {
        self.drawn = self.drawn.checked_add(cost).filter(|&drawn| drawn <= most)?;
        Some(self.drawn)
    }

    fn owe(&mut self, charge: Item) {
        let position = charge.params().charge_position;
        match self.unsent.last_mut().filter(|last| last.params().charge_position == position) {
            Some(last) => last.check.params.add_cost(charge.params().cost),
            None => self.unsent.push(charge),
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_unsent(&mut self) -> Option<Vec<Item>> {
        self.sent += self.unsent.iter().map(|charge| charge.params().cost).sum::<u64>();
        self.has_unsent().then(|| std::mem::take(&mut self.unsent))
    }

    pub fn confirm_sent(&mut self) {
        self.drawn = self.drawn.saturating_sub(std::mem::take(&mut self.sent));
    }
}

/// The budgets that are past their limit, and until when. Unlike a lease or a remembered denial, an entry is
/// never dropped early, since its budget could then be overdrawn again.
#[derive(Default)]
pub struct Overdrawn(Mutex<HashMap<BudgetId, (u64, Micros)>>);

impl Overdrawn {
    pub fn learn(&self, item: &Item, reading: &Reading, asked_at: Micros) {
        let capacity = item.params().capacity;
        if item.handling.overdraft == 0 {
            return;
        }
        if reading.used > capacity {
            // A window is past its limit until it ends, and a bucket until it has refilled by the excess.
            let excess = if item.params().kind.has_windows() {
                reading.used
            } else {
                reading.used - capacity
            };
            let span = u128::from(reading.reset) * u128::from(excess) / u128::from(reading.used);
            self.0.lock().insert(item.budget(), (reading.used, asked_at + span as Micros));
        } else if reading.used < capacity {
            self.forget(item);
        }
    }

    pub fn forget(&self, item: &Item) {
        self.0.lock().remove(&item.budget());
    }

    /// A limit that has been raised since may be overdrawn again.
    fn allows(&self, item: &Item, now: Micros) -> bool {
        let all = self.0.lock();
        let is_past =
            |&(used, until): &(u64, Micros)| now < until && used >= item.params().capacity;
        all.len() < MOST_OVERDRAWN && !all.get(&item.budget()).is_some_and(is_past)
    }

    pub fn remove_expired(&self, now: Micros) {
        self.0.lock().retain(|_, (_, until)| now < *until);
    }
}

impl Leases {
    /// Sets [`Demand::distant`], unless the call should go to the store, or get its failure answer.
    pub(super) fn decide_if_distant(&self, demand: &mut Demand, deadline: Option<Instant>) {
        let (item, stores) = (demand.first, self.stores());
        let is_usable =
            demand.is_leasable && !item.handling.lacks_overrides && stores.of(item).can_reach(item);
        let Some(round_trip) =
            stores.catalog.get(item.place.store).round_trip().filter(|_| is_usable)
        else {
            return;
        };
        let can_wait =
            deadline.is_none_or(|at| time::now() + ROUND_TRIPS_TO_WAIT * round_trip <= at);
        if can_wait && round_trip < DISTANT {
            return;
        }
        let (spent, has_overdraft) = (stores.spent(), item.handling.overdraft > 0);
        let last_known = spent.denies(item);
        let wait = match demand.cost > item.params().capacity {
            true => Some(Wait::Never),
            false => last_known.filter(|_| spent.has_heard_within(item, FRESH)),
        };
        demand.reading = (has_overdraft && wait.is_none()).then(|| self.overdraw(demand)).flatten();
        let is_ordinary = has_overdraft || wait.or(last_known).is_some();
        demand.distant = match demand.reading {
            Some(_) => Some(Distant::Overdrew),
            None => (!can_wait && is_ordinary).then_some(Distant::Denied(wait)),
        };
    }

    fn overdraw(&self, demand: &Demand) -> Option<Reading> {
        let (item, now) = (demand.first, self.table.clock.now());
        self.table.overdrawn.allows(item, now).then_some(())?;
        let remaining = self.table.with_started(item, |lease| {
            // The limit has changed. What the old lease holds goes back once it has nothing in flight.
            if !lease.is_for(item) {
                lease.top_up.is_none().then_some(())?;
                self.pending_writes.send_in_background(lease.take_unspent());
                *lease = Lease::new(item);
            }
            lease.overdraw(demand.cost, item.handling.overdraft.into(), now)
        })?;
        let charge_position = self.stores().in_current_window(item).params().charge_position;
        let window_end = charge_position.map(|position| ChargePosition::number(Some(position)));
        Some(Reading {
            charged: true,
            used: item.params().capacity.saturating_sub(remaining),
            remaining,
            reset: window_end.map_or(0, |end| end.saturating_sub(self.stores().of(item).now())),
            charge_position,
            ..Reading::FITS
        })
    }

    /// Charges what an item has drawn if its call is admitted, and otherwise gives it back.
    pub(super) fn confirm_overdraft(
        self: &Arc<Self>,
        item: &Item,
        reading: &Reading,
        is_admitted: bool,
    ) {
        let cost = item.params().cost;
        if !is_admitted {
            self.table.with(item, |lease| {
                lease.overdraft.drawn = lease.overdraft.drawn.checked_sub(cost)?;
                Some(())
            });
            return;
        }
        let mut charge =
            Some(item.with_params(
                item.params().at_position(reading.charge_position).as_extra_charge(cost),
            ));
        self.table.with(item, |lease| {
            lease.overdraft.owe(charge.take()?);
            self.top_up(lease, item);
            Some(())
        });
        // The lease may have gone while the call's other limits were decided.
        if charge.is_some() {
            self.pending_writes.send_in_background(charge);
        }
    }
}

/// Makes the chain deny an item without waiting for its store.
pub fn to_deny(item: &Item) -> Item {
    let handling =
        Handling { exceeds_deadline: true, on_failure: FailureAnswer::Closed, ..item.handling };
    Item { handling, ..item.clone() }
}

/// Turns the answer to [`to_deny`] from a failure answer into an ordinary denial.
pub fn make_ordinary(item: &Item, wait: Option<Wait>, outcome: &mut Outcome) {
    if outcome.degraded().is_some_and(|degraded| degraded.failure.cause == Cause::TimedOut) {
        // By the time that this names, the replica has asked the store again.
        let retry = wait.unwrap_or(Wait::UNKNOWN);
        let reset = if let Wait::For(wait) = retry { wait } else { 0 };
        let reading = Reading { used: item.params().capacity, reset, retry, ..outcome.reading };
        *outcome = Outcome { reading, basis: Basis::Cached };
    }
}
