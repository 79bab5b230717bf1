//! One budget's lease, and the arithmetic of spending it and topping it up.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::overdraft::{FRESH, Overdraft};
use crate::{
    algorithm::{ChargePosition, Params, Reading},
    store::Item,
    time::{self, Instant, Micros, SECOND},
};

/// A lease that goes unused for this long is refunded.
const IDLE: Micros = SECOND;
/// A distant store's lease is kept longer, because calls that find none are answered without the store.
const IDLE_IF_DISTANT: Micros = 30 * SECOND;

pub struct Lease {
    /// The item that started the lease. A call with another rate or capacity does not use it.
    item: Item,
    pub units: u64,
    charge_position: Option<ChargePosition>,
    /// When the units expire. A fixed window's lease ends with the window.
    ends: Micros,
    /// What the shared budget had left when last seen. None if it must be read again.
    left_in_store: Option<u64>,
    /// Until when that figure is taken to be the most that is left.
    left_until: Micros,
    pub overdraft: Overdraft,
    full_at: Micros,
    used_at: Micros,
    /// Whether the store has ever answered later than a caller could wait.
    is_distant: bool,
    /// How long the latest top-up took.
    round_trip: Duration,
    /// Set while a top-up is in flight. The token is cancelled when the top-up ends.
    pub top_up: Option<CancellationToken>,
}

impl Lease {
    pub fn new(item: &Item) -> Self {
        Self {
            item: item.clone(),
            units: 0,
            charge_position: None,
            ends: 0,
            left_in_store: None,
            left_until: 0,
            overdraft: Overdraft::default(),
            full_at: 0,
            used_at: 0,
            is_distant: false,
            round_trip: Duration::ZERO,
            top_up: None,
        }
    }

    pub fn is_for(&self, item: &Item) -> bool {
        let numbers = |params: &Params| (params.rate, params.capacity);
        numbers(self.item.params()) == numbers(item.params())
    }

    pub fn is_idle(&self, now: Micros) -> bool {
        let idle_span = if self.is_distant { IDLE_IF_DISTANT } else { IDLE };
        self.top_up.is_none() && self.used_at + idle_span <= now
    }

    pub fn is_slower_than(&self, deadline: Instant) -> bool {
        self.is_distant && time::now() + self.round_trip > deadline
    }

    pub fn spend(&mut self, cost: u64, now: Micros) -> Option<Reading> {
        self.units = self.units.checked_sub(cost).filter(|_| now < self.ends)?;
        self.used_at = now;
        let remaining = self.left_in_store.unwrap_or(0) + self.units;
        Some(Reading {
            charged: true,
            used: self.item.params().capacity.saturating_sub(remaining),
            remaining,
            reset: self.full_at.saturating_sub(now),
            charge_position: self.charge_position,
            ..Reading::FITS
        })
    }

    /// Admits a cost ahead of the lease, if the overdraft has room. Returns what is then thought to be left.
    pub fn overdraw(&mut self, cost: u64, most: u64, now: Micros) -> Option<u64> {
        let known = self.left_in_store.filter(|_| now < self.left_until);
        let left = known.map_or(self.item.params().capacity, |left| left + self.units);
        let drawn = self.overdraft.draw(cost, most.min(left))?;
        (self.is_distant, self.used_at) = (true, now);
        Some(left - drawn)
    }

    /// Puts back what was spent, unless its window has ended.
    pub fn unspend(&mut self, cost: u64, spent: &Reading) -> Option<()> {
        (self.charge_position == spent.charge_position).then(|| self.units += cost)
    }

    /// Empties the lease, and returns the refund for its unspent units.
    pub fn take_unspent(&mut self) -> Option<Item> {
        let units = Some(std::mem::take(&mut self.units)).filter(|&units| units > 0)?;
        Some(
            self.item
                .with_params(self.item.params().at_position(self.charge_position).as_refund(units)),
        )
    }

    /// Notes that a call went to the store instead. `left_in_store` is None if the answer came too late.
    pub fn bypassed(&mut self, left_in_store: Option<u64>, now: Micros) {
        self.is_distant |= left_in_store.is_none();
        self.left_in_store = left_in_store;
        // Calls that are too large for the units must not keep them from other replicas.
        if self.units == 0 || left_in_store.is_some() {
            self.used_at = now;
        }
    }

    /// Returns the item to send if a top-up is due: a charge for more units, or a read if the budget's state
    /// is unknown. Top-ups shrink as the budget runs out, so that other replicas find some left.
    pub fn next_top_up(&mut self, latest: &Item, replicas: u64, now: Micros) -> Option<Item> {
        if now >= self.ends {
            self.units = 0;
        }
        // What the lease lacks for another such call.
        let lacking = latest.params().cost.saturating_sub(self.units);
        let asking = |cost: u64| {
            let need = if cost == 0 && self.is_distant { lacking } else { cost };
            latest.with_params(Params { need: need.max(1), cost, ..*latest.params() })
        };
        let left = match self.left_in_store {
            _ if self.top_up.is_some() => return None,
            Some(left) => left,
            None => return Some(asking(0)),
        };
        let room = latest.handling.lease?.saturating_sub(self.units);
        let share = left / (2 * replicas);
        // A distant store's units can be spent only through a lease, so lease the last few, or a large call's.
        let units = match self.is_distant {
            true if lacking > left => 0,
            true => room.min(share.max(latest.params().cost.min(left))).max(lacking),
            false => room.min(share),
        };
        let is_due = units > 0 && self.units <= units.max(latest.params().cost);
        is_due.then_some(units).or(self.overdraft.has_unsent().then_some(0)).map(asking)
    }

    /// Applies the result of a top-up. `reading` is None if the store failed.
    pub fn topped_up(
        &mut self,
        asked: &Params,
        asked_at: Micros,
        took: Duration,
        reading: Option<Reading>,
    ) {
        self.round_trip = took;
        self.top_up = None;
        self.left_in_store = Some(reading.map_or(0, |reading| reading.remaining));
        self.left_until = reading
            .filter(|_| asked.kind.has_windows())
            .map_or(0, |reading| asked_at + reading.reset.min(FRESH));
        if reading.is_some() {
            self.overdraft.confirm_sent();
        }
        let Some(Reading { charged: true, charge_position, reset, .. }) =
            reading.filter(|_| asked.cost > 0)
        else {
            return;
        };
        self.units =
            asked.cost + if charge_position == self.charge_position { self.units } else { 0 };
        self.charge_position = charge_position;
        self.used_at = self.used_at.max(asked_at);
        // Count from when the request was sent, so that the lease ends no later than the window.
        self.full_at = asked_at + reset;
        self.ends = if asked.kind.has_windows() { self.full_at } else { Micros::MAX };
    }
}
