//! A store for tests that acts as a remote one, and injects faults at the steps that the test names.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::{features::overrides::OverrideStore, store::*, time::Clock};

pub const TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The step is not run, and the store says so.
    Fail,
    /// The step is not run, and the failure is in doubt.
    LoseRequest,
    /// The step is run, but it returns a failure that is in doubt.
    LoseReply,
    /// The step is run, and its reply comes this much later.
    Delay(Duration),
}

/// The faults to inject, by step. Each decision by any store that shares the script is one step.
#[derive(Default)]
pub struct Script {
    pub steps: usize,
    pub faults: HashMap<usize, Fault>,
    /// The fault for the steps that are not in `faults`.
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
        self.memory.kind()
    }

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        self
    }
}

#[async_trait]
impl Store for ScriptedStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        self.step(|| Ok(self.memory.decide_now(call)))
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.memory.reset(item).await
    }

    fn now(&self) -> Micros {
        self.memory.now()
    }

    fn overrides(&self) -> &dyn OverrideStore {
        self.memory.overrides()
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }
}

#[async_trait]
impl Remote for ScriptedStore {
    fn timeout(&self) -> Duration {
        TIMEOUT
    }

    fn breaker(&self, _: &Item) -> Option<Arc<Breaker>> {
        let breaker = Breaker::default();
        if self.script.lock().usual_fault == Some(Fault::Fail) {
            breaker.open();
        }
        Some(breaker.into())
    }

    async fn flush(&self) {}

    async fn heartbeat(&self) -> Heartbeat {
        Heartbeat { replicas: Some(1), has_lost_data: false }
    }
}
