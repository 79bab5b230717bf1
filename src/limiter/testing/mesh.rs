//! Replicas on one store and one manual clock, which take turns to serve a test's calls.

use std::{cell::Cell, sync::Arc};

use fastrand::Rng;

use super::{SETTINGS, on_redis, replica, request};
use crate::{
    features::reservations::{Actual, SettleState},
    limiter::{Limiter, Request, Settings},
    policy::DEFAULT_STORE,
    store::{MemoryBounds, testing::Redis},
    time::{Clock, Micros},
};

pub struct Mesh {
    pub store: &'static str,
    pub replicas: Vec<Arc<Limiter>>,
    clock: Clock,
    calls: Cell<usize>,
    _server: Option<Redis>,
}

impl Mesh {
    /// One replica on memory, and three on Redis.
    pub async fn both(rules: &str) -> [Self; 2] {
        let memory = MemoryBounds { reservations: 100_000, ..SETTINGS.memory };
        let settings = || Settings { memory, ..SETTINGS };
        let mesh = |store, replicas, clock, server| Self {
            store,
            replicas,
            clock,
            calls: Cell::new(0),
            _server: server,
        };
        let clock = Clock::manual();
        let alone = replica(rules, settings(), &clock, &[DEFAULT_STORE], |_, own, _| own.clone());
        let on_memory = mesh("memory", vec![alone.await], clock, None);

        let (clock, server, mut three) = (Clock::manual(), Redis::start(), Vec::new());
        for _ in 0..3 {
            three.push(on_redis(rules, settings(), &clock, &server).await);
        }
        [on_memory, mesh("Redis", three, clock, Some(server))]
    }

    pub fn now(&self) -> Micros {
        self.clock.now()
    }

    pub fn set_time(&self, now: Micros) {
        self.clock.set(now);
    }

    pub fn pass(&self, span: Micros) {
        self.set_time(self.now() + span);
    }

    fn next(&self) -> &Arc<Limiter> {
        &self.replicas[self.calls.replace(self.calls.get() + 1) % self.replicas.len()]
    }

    /// If the call is admitted, returns its reservation, which is empty if it has none.
    pub async fn ask(&self, call: &Request) -> Option<String> {
        let limiter = self.next();
        let rules = limiter.shared.rules();
        let decision = limiter.decide(&rules, call).await.unwrap();
        assert!(!decision.is_degraded());
        decision.allowed.then(|| decision.reservation.unwrap_or_default())
    }

    /// Makes the call until it is denied, and returns the reservations.
    pub async fn take_all(&self, call: &str) -> Vec<String> {
        let (call, mut all) = (request(call), Vec::new());
        while let Some(id) = self.ask(&call).await {
            all.push(id);
        }
        all
    }

    pub async fn settle(&self, id: &str, actual: Actual) {
        let state = self.next().settle_state(id.as_bytes(), actual).await;
        assert_eq!(state, Ok(SettleState::Settled));
    }

    pub async fn settle_all(&self, ids: impl IntoIterator<Item = String>) {
        for id in ids {
            self.settle(&id, Actual::default()).await;
        }
    }

    /// Where the call's first limit stands.
    pub async fn limit_of(&self, call: &str) -> u64 {
        let limiter = self.next();
        let explanation = limiter.explain(&limiter.shared.rules(), &request(call), &[], true).await;
        explanation.descriptors[0].limits[0].state.as_ref().unwrap().limit
    }
}

/// The time until the next of random arrivals that are `mean` apart.
pub fn gap(rng: &mut Rng, mean: f64) -> Micros {
    (-(1.0 - rng.f64()).ln() * mean) as Micros
}
