//! The store in this process's memory.

mod blocks;
mod budgets;
mod levels;
mod overrides;
mod records;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use self::{budgets::MemoryBudgets, overrides::MemoryOverrides, records::MemoryRecords};
use super::{
    Answer, Backend, Call, Cause, Failure, Item, Ledger, LegacyReservation, OverrideStore,
    PolicyNeeds, Store, SummaryStore, Verdict,
};
use crate::{
    policy::{BudgetKey, Limit},
    time::{Clock, Instant, Micros},
};

#[derive(Clone, Copy)]
pub struct MemoryBounds {
    pub budgets: usize,
    pub reservations: usize,
}

impl MemoryBounds {
    pub const NONE: Self = Self { budgets: usize::MAX, reservations: usize::MAX };
}

pub struct MemoryStore {
    budgets: MemoryBudgets,
    records: MemoryRecords,
    overrides: MemoryOverrides,
    clock: Clock,
}

impl MemoryStore {
    pub fn new(bounds: MemoryBounds, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            budgets: MemoryBudgets::new(bounds.budgets, clock.clone()),
            records: MemoryRecords::new(bounds.reservations, clock.clone()),
            overrides: MemoryOverrides::default(),
            clock,
        })
    }

    pub fn decide_now(&self, call: &Call) -> Verdict {
        match call.has_records() {
            true => self.records.decide(call, || self.budgets.decide(call)),
            false => self.budgets.decide(call),
        }
    }

    /// Drops the budgets that are full again, and the records whose life is over.
    pub fn remove_expired(&self) {
        self.records.remove_expired();
        self.budgets.remove_expired();
    }

    /// Budgets, blocks and records.
    pub fn keys(&self) -> usize {
        self.budgets.len() + self.records.len()
    }

    /// How many budgets were forgotten early, for want of room.
    pub fn evicted(&self) -> u64 {
        self.budgets.evicted()
    }

    /// The same for records, since this was last asked.
    pub fn take_evicted_records(&self) -> u64 {
        self.records.take_evicted()
    }
}

#[async_trait]
impl Backend for MemoryStore {
    fn kind(&self) -> &'static str {
        "memory"
    }

    fn objection(&self, _: &Limit) -> Option<&'static str> {
        None
    }

    fn ledger(&self) -> Option<&dyn Ledger> {
        None
    }

    fn expect(&self, _: PolicyNeeds) {}

    fn is_misconfigured(&self) -> bool {
        false
    }

    async fn start(self: Arc<Self>) {}

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        self
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        Box::pin(std::future::ready(Ok(self.decide_now(call))))
    }

    fn partition_of(&self, _: &Item) -> u64 {
        0
    }

    fn record_partition(&self, _: BudgetKey) -> u8 {
        0
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.records.reset(item, || self.budgets.reset(item));
        Ok(())
    }

    fn name_of(&self, _: &Item) -> Option<String> {
        None
    }

    fn now(&self) -> Micros {
        self.clock.now()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn can_reach(&self, _: &Item) -> bool {
        true
    }

    fn timeout_cause(&self, _: &Item, _: Instant) -> Cause {
        Cause::Overloaded
    }

    async fn heartbeat(&self) -> Result<u64, Failure> {
        Ok(1)
    }

    async fn has_lost_data(&self) -> bool {
        false
    }

    async fn leave(&self) {}

    async fn flush(&self) {}

    async fn earlier_reservation(&self, _: [u8; 16]) -> Result<Option<LegacyReservation>, Failure> {
        Ok(None)
    }

    async fn remove_earlier_reservation(&self, _: [u8; 16]) -> Result<(), Failure> {
        Ok(())
    }

    fn overrides(&self) -> &dyn OverrideStore {
        &self.overrides
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        None
    }
}
