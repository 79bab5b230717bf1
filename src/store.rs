//! Where budgets live. One atomic operation: decide these checks.

mod memory;
mod redis;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::{
    memory::MemoryStore,
    redis::{RedisSettings, RedisStore},
};
use crate::{
    algorithm::{Check, Readings},
    policy::BudgetKey,
    time::Instant,
};

/// Checks that are decided together, all or nothing.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub checks: SmallVec<[Check; 1]>,
    /// Each check's budget.
    pub keys: SmallVec<[BudgetKey; 1]>,
    /// Something outside these checks denies the call.
    pub vetoed: bool,
}

impl Call {
    pub fn push(&mut self, key: BudgetKey, check: Check) {
        self.keys.push(key);
        self.checks.push(check);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub allowed: bool,
    /// One for each check.
    pub readings: Readings,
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
}

impl Failure {
    pub fn label(self) -> &'static str {
        match self {
            Self::Unavailable => "unavailable",
            Self::TimedOut => "timed_out",
            Self::Overloaded => "overloaded",
            Self::Unreadable => "unreadable",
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
    /// Answers by `deadline`, or by the store's own timeout if that is sooner.
    pub async fn decide(
        &self,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<Verdict, Failure> {
        match self {
            Self::Memory(store) => Ok(store.decide(call)),
            Self::Redis(store) => store.decide(call, deadline).await,
        }
    }
}
