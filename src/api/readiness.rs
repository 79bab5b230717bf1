//! Whether this replica wants calls, as `/readyz` and gRPC health tell it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    limiter::Shared,
    proto::{rls::rate_limit_service_server as envoy, v1::limiter_server as direct},
};

/// The names that health checks may ask about; the empty one stands for the whole server.
const SERVICES: [&str; 3] = ["", envoy::SERVICE_NAME, direct::SERVICE_NAME];

/// What being ready takes, beside not draining.
#[derive(Clone, Copy)]
pub struct HealthRules {
    pub needs_policy: bool,
    pub needs_domain: bool,
    pub needs_store: bool,
    /// `/healthcheck` tells readiness too, and gRPC health also under this name.
    pub also_as: Option<&'static str>,
}

impl Default for HealthRules {
    fn default() -> Self {
        Self { needs_policy: true, needs_domain: false, needs_store: false, also_as: None }
    }
}

#[derive(Clone)]
pub struct Readiness {
    pub(super) rules: HealthRules,
    pub(super) reporter: HealthReporter,
    ready: Arc<AtomicBool>,
    draining: Arc<AtomicBool>,
}

impl Readiness {
    pub async fn new(rules: HealthRules) -> Self {
        let own = Self {
            rules,
            reporter: HealthReporter::new(),
            ready: Arc::default(),
            draining: Arc::default(),
        };
        own.announce(ServingStatus::NotServing).await;
        own
    }

    pub async fn review(&self, shared: &Shared) {
        let (rules, loaded) = (self.rules, shared.rules());
        let lacking = (rules.needs_policy && loaded.loaded_at.is_none())
            || (rules.needs_domain && loaded.policy.domains().is_empty())
            || (rules.needs_store && !shared.metrics.store.is_up());
        let ready = !lacking && !self.draining.load(Relaxed);
        if self.ready.swap(ready, Relaxed) != ready {
            self.announce(if ready { ServingStatus::Serving } else { ServingStatus::NotServing })
                .await;
        }
    }

    pub async fn begin_draining(&self, shared: &Shared) {
        self.draining.store(true, Relaxed);
        self.review(shared).await;
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }

    async fn announce(&self, status: ServingStatus) {
        for service in SERVICES.into_iter().chain(self.rules.also_as) {
            self.reporter.set_service_status(service, status).await;
        }
    }
}
