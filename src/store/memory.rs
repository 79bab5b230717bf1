//! The store in this process's memory.

mod budgets;
mod records;

use std::sync::Arc;

use async_trait::async_trait;

use self::{budgets::MemoryBudgets, records::MemoryRecords};
use super::{Answer, Backend, Call, Failure, Item, Remote, Store, Verdict};
use crate::{
    features::overrides::{OverrideStore, memory::MemoryOverrides},
    time::{Clock, Micros},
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

    /// Drops the budgets that are full again, and the records that have expired.
    pub fn remove_expired(&self) {
        self.records.remove_expired();
        self.budgets.remove_expired();
    }

    /// Counts budgets, records and the features' state.
    pub fn keys(&self) -> usize {
        self.budgets.len() + self.records.len()
    }

    /// How many budgets have been evicted to make room for others.
    pub fn evicted(&self) -> u64 {
        self.budgets.evicted()
    }

    /// How many records have been evicted since this was last called.
    pub fn take_evicted_records(&self) -> u64 {
        self.records.take_evicted()
    }
}

#[async_trait]
impl Backend for MemoryStore {
    fn kind(&self) -> &'static str {
        "memory"
    }

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        self
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        Box::pin(std::future::ready(Ok(self.decide_now(call))))
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.records.reset(item, || self.budgets.reset(item));
        Ok(())
    }

    fn now(&self) -> Micros {
        self.clock.now()
    }

    fn overrides(&self) -> &dyn OverrideStore {
        &self.overrides
    }

    fn remote(&self) -> Option<&dyn Remote> {
        None
    }
}
