//! A store for tests that is as remote as Redis, and goes wrong at the step that the test names.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::*;
use crate::time::Clock;

pub const TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The step is not run, and the store says so.
    Fail,
    /// The step is not run, and nobody can tell.
    LoseRequest,
    /// The step is run, and nobody can tell.
    LoseReply,
    /// The step is run, and its reply comes this much later.
    Delay(Duration),
}

/// Numbers the decisions of all the stores that share it.
#[derive(Default)]
pub struct Script {
    pub steps: usize,
    pub faults: HashMap<usize, Fault>,
    /// For the steps that have none of their own.
    pub usual_fault: Option<Fault>,
}

pub struct ScriptedStore {
    /// What the store really holds.
    pub memory: Arc<MemoryStore>,
    script: Arc<Mutex<Script>>,
}

impl ScriptedStore {
    pub fn new(script: &Arc<Mutex<Script>>, clock: &Clock) -> Arc<Self> {
        let memory = MemoryStore::new(MemoryBounds::NONE, clock.clone());
        Arc::new(Self { memory, script: script.clone() })
    }

    fn step<T: Send + 'static>(&self, run: impl FnOnce() -> Result<T, Failure>) -> Answer<T> {
        let mut script = self.script.lock();
        let fault = script.faults.get(&script.steps).copied().or(script.usual_fault);
        script.steps += 1;
        let answer = match fault {
            Some(Fault::Fail) => Err(Cause::Unavailable.not_run()),
            Some(Fault::LoseRequest) => Err(Cause::Unavailable.in_doubt()),
            Some(Fault::LoseReply) => run().and(Err(Cause::Unavailable.in_doubt())),
            Some(Fault::Delay(_)) | None => run(),
        };
        Box::pin(async move {
            match fault {
                Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
                _ => tokio::task::yield_now().await,
            }
            answer
        })
    }
}

#[async_trait]
impl Backend for ScriptedStore {
    fn kind(&self) -> &'static str {
        "scripted"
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
impl Store for ScriptedStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        self.step(|| Ok(self.memory.decide_now(call)))
    }

    fn partition_of(&self, _: &Item) -> u64 {
        0
    }

    fn record_partition(&self, _: BudgetKey) -> u8 {
        0
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.memory.reset(item).await
    }

    fn name_of(&self, _: &Item) -> Option<String> {
        None
    }

    fn now(&self) -> Micros {
        self.memory.now()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(TIMEOUT)
    }

    fn can_reach(&self, _: &Item) -> bool {
        self.script.lock().usual_fault != Some(Fault::Fail)
    }

    fn timeout_cause(&self, _: &Item, _: Instant) -> Cause {
        Cause::TimedOut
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
        self.memory.overrides()
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        None
    }
}
