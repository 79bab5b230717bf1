//! Where budgets live. One atomic operation: decide these checks.

mod memory;
mod overrides;
mod redis;
mod reservations;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use smallvec::SmallVec;

pub use self::{
    memory::MemoryStore,
    overrides::{Allowance, Edit, Edited, MAX_OVERRIDES},
    redis::{Census, Deployment, News, OverrideFeed, RedisSettings, RedisStore, RedisUrl},
    reservations::{Claim, ReservationKey},
};
use crate::{
    algorithm::{Check, Meter, Readings, Terms},
    policy::BudgetKey,
    time::{Instant, Micros},
};

/// Checks that are decided together, all or nothing.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub checks: SmallVec<[Check; 1]>,
    /// Each check's budget.
    pub keys: SmallVec<[BudgetKey; 1]>,
    /// Something outside these checks denies the call.
    pub vetoed: bool,
    /// The checks whose budgets hold estimates, which any replica may lower at any moment.
    pub estimated: SmallVec<[usize; 1]>,
    /// Empty, or one for each check.
    pub aliases: Vec<Option<Alias>>,
}

/// One window of a fixed-window budget, kept in Redis as a decimal count under a name that other
/// programs know.
#[derive(Clone, Debug)]
pub struct Alias {
    pub name: Bytes,
    pub end: Micros,
}

impl Call {
    pub fn single(key: BudgetKey, terms: Terms) -> Arc<Self> {
        let mut call = Self::default();
        call.push(key, terms.into());
        Arc::new(call)
    }

    /// A call on some of this one's budgets, given by position, with other terms.
    pub fn part(&self, parts: impl IntoIterator<Item = (usize, Terms)>) -> Self {
        let mut call = Self::default();
        for (index, terms) in parts {
            call.push(self.keys[index], terms.into());
            call.aliases.extend(self.aliases.get(index).cloned());
        }
        call
    }

    /// Budgets with the same alias are one budget.
    pub fn rename(&mut self, index: usize, alias: Alias) {
        let hash = blake3::hash(&alias.name);
        let key = BudgetKey::new(std::array::from_fn(|index| hash.as_bytes()[index]), 0);
        self.keys[index] = BudgetKey { slot: Some(redis::slot_of(&alias.name)), ..key };
        self.aliases.resize(self.keys.len(), None);
        self.aliases[index] = Some(alias);
    }

    pub fn push(&mut self, key: BudgetKey, check: Check) {
        self.keys.push(key);
        self.checks.push(check);
    }

    /// Whether it changes a budget even if it is denied or abandoned.
    pub fn is_unconditional(&self) -> bool {
        self.checks.iter().any(|check| check.terms.is_unconditional())
    }
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub allowed: bool,
    /// One for each check.
    pub readings: Readings,
    /// After a denial by Redis, each check's budget as the call left it.
    pub meters: Vec<Meter>,
}

/// Why a call got no verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("Redis is not reachable")]
    Unavailable,
    #[error("Redis did not answer in time")]
    TimedOut,
    #[error("too many calls are waiting for Redis")]
    Overloaded,
    #[error("a budget's key in Redis holds something else")]
    Unreadable,
    /// Nothing was charged, and each key can be asked about alone.
    #[error("the call's keys are moving between Redis nodes")]
    Scattered,
}

impl Failure {
    /// Its place in `StoreMetrics::CAUSES`.
    pub fn cause(self) -> usize {
        match self {
            Self::Unavailable | Self::Scattered => 0,
            Self::TimedOut => 1,
            Self::Overloaded => 2,
            Self::Unreadable => 3,
        }
    }
}

/// One thread's handle on the store.
#[derive(Clone)]
pub enum Store {
    Memory(Arc<MemoryStore>),
    Redis(RedisStore),
}

impl Store {
    /// A call's budgets must all be of one group.
    pub fn group_of(&self, key: &BudgetKey) -> (u8, u16) {
        match self {
            Self::Memory(_) => (0, 0),
            Self::Redis(store) => (key.store, store.slot_of(key)),
        }
    }

    /// Answers by `deadline`, or by the store's own timeout if that is sooner. The call is on its way
    /// when this returns, so its unconditional part happens even if the future is dropped.
    pub fn decide(
        &self,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Result<Verdict, Failure>> + use<> {
        match self {
            Self::Memory(store) => Either::Left(std::future::ready(Ok(store.decide(call)))),
            Self::Redis(store) => Either::Right(store.decide(call, deadline)),
        }
    }

    /// The store's time, to within a round trip.
    pub fn now(&self) -> Micros {
        match self {
            Self::Memory(store) => store.now(),
            Self::Redis(store) => store.now(),
        }
    }

    /// Makes the budget of one of a call's checks full again.
    pub async fn forget(&self, call: &Call, index: usize) -> Result<(), Failure> {
        match self {
            Self::Memory(store) => store.forget(&call.keys[index]),
            Self::Redis(store) => store.forget(call, index).await?,
        }
        Ok(())
    }

    /// The key in Redis of one of a call's checks.
    pub fn name_of(&self, call: &Call, index: usize) -> Option<String> {
        let Self::Redis(store) = self else { return None };
        Some(String::from_utf8_lossy(&store.name_of(call, index)).into_owned())
    }

    /// Waits until what has been sent is answered.
    pub async fn flush(&self) {
        if let Self::Redis(store) = self {
            store.flush().await;
        }
    }
}
