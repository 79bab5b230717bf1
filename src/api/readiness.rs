//! Whether this replica wants calls, as `/readyz` and gRPC health tell it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tonic_health::{ServingStatus, server::HealthReporter};

use crate::proto::{rls::rate_limit_service_server as envoy, v1::limiter_server as direct};

/// The names that health checks may ask about; the empty one stands for the whole server.
const SERVICES: [&str; 3] = ["", envoy::SERVICE_NAME, direct::SERVICE_NAME];

#[derive(Clone, Default)]
pub struct Readiness {
    ready: Arc<AtomicBool>,
    pub(super) reporter: HealthReporter,
}

impl Readiness {
    pub async fn set(&self, ready: bool) {
        self.ready.store(ready, Relaxed);
        let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in SERVICES {
            self.reporter.set_service_status(service, status).await;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }
}
