//! Whether this replica is ready for calls, as `/readyz` and gRPC health report it.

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

/// The conditions for being ready. A replica that is draining is never ready.
#[derive(Clone, Copy)]
pub struct HealthRules {
    pub needs_policy: bool,
    pub needs_domain: bool,
    pub needs_store: bool,
    /// One more name that gRPC health answers for. With it, `/healthcheck` reports readiness as
    /// `/readyz` does.
    pub extra_service_name: Option<&'static str>,
}

impl Default for HealthRules {
    fn default() -> Self {
        Self {
            needs_policy: true,
            needs_domain: false,
            needs_store: false,
            extra_service_name: None,
        }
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
        let readiness = Self {
            rules,
            reporter: HealthReporter::new(),
            ready: Arc::default(),
            draining: Arc::default(),
        };
        readiness.set_grpc_status(ServingStatus::NotServing).await;
        readiness
    }

    /// Works out whether the replica is ready now, and tells gRPC health if that has changed.
    pub async fn update(&self, shared: &Shared) {
        let rules = self.rules;
        let loaded = shared.rules();
        let lacking = (rules.needs_policy && loaded.loaded_at.is_none())
            || (rules.needs_domain && loaded.policy.domains().is_empty())
            || shared.catalog.any_is_misconfigured()
            || shared.overrides.iter().any(|table| table.is_refused())
            || (rules.needs_store && !shared.catalog.all_are_up());
        let ready = !lacking && !self.draining.load(Relaxed);
        if self.ready.swap(ready, Relaxed) != ready {
            self.set_grpc_status(if ready {
                ServingStatus::Serving
            } else {
                ServingStatus::NotServing
            })
            .await;
        }
    }

    pub async fn begin_draining(&self, shared: &Shared) {
        self.draining.store(true, Relaxed);
        self.update(shared).await;
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }

    async fn set_grpc_status(&self, status: ServingStatus) {
        for service in SERVICES.into_iter().chain(self.rules.extra_service_name) {
            self.reporter.set_service_status(service, status).await;
        }
    }
}
