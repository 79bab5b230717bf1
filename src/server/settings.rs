//! Everything that a server is started with.

use std::{ops::RangeInclusive, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{Compile, Lifetime, PolicyFiles, XdsSettings};
use crate::{
    api::{HealthRules, Pages, ResponseHook},
    features::notify,
    limiter::{self, Quirks},
    store::StoreSettings,
    telemetry::OtlpSettings,
    tls::ServerTls,
};

pub struct Settings {
    pub policy: PolicySource,
    /// Set if the policy is compiled in another way, and as a whole.
    pub compile: Option<Compile>,
    pub grpc_addr: String,
    /// Empty if that listener is off.
    pub http_addr: String,
    pub metrics_addr: Option<String>,
    pub admin_addr: Option<String>,
    pub admin_token_file: Option<PathBuf>,
    pub admin_users_file: Option<PathBuf>,
    pub callers_file: Option<PathBuf>,
    /// If set, the gRPC listener uses it.
    pub tls: Option<ServerTls>,
    pub tls_listeners: TlsListeners,
    /// The least and the most worker threads that are active.
    pub threads: RangeInclusive<usize>,
    pub max_connections: usize,
    pub lifetime: Lifetime,
    /// How long the server keeps serving after it turns unready, so that load balancers can notice.
    pub drain_delay: Duration,
    /// How long calls have to finish after that delay.
    pub drain_timeout: Duration,
    /// The default store comes first.
    pub stores: Vec<StoreSettings>,
    pub limiter: limiter::Settings,
    pub otlp: Option<OtlpSettings>,
    /// None under `--shadow`, which records no events.
    pub notify: Option<notify::server::Settings>,
    pub health: HealthRules,
    /// Whether to publish this replica's summary for the other replicas' status pages.
    pub publishes_summaries: bool,

    // The hooks through which drop-in mode differs from `serve`.
    pub quirks: Option<Arc<dyn Quirks>>,
    pub response_hook: Option<Arc<dyn ResponseHook>>,
    pub pages: Vec<PageListener>,
    pub background_tasks: Vec<BackgroundTask>,
}

impl Settings {
    /// Whether the listeners that use TLS ask for a client's certificate.
    pub fn checks_clients(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some())
    }
}

/// Which other listeners use TLS.
#[derive(Clone, Copy)]
pub struct TlsListeners {
    pub http: bool,
    pub metrics: bool,
    pub admin: bool,
}

pub enum PolicySource {
    Files(PolicyFiles),
    Xds(Box<XdsSettings>),
}

/// An extra listener that serves read-only pages.
pub struct PageListener {
    /// The setting to name in the error if the address cannot be bound.
    pub setting: &'static str,
    pub address: String,
    pub pages: Pages,
}

/// Runs beside the server, and is given time to finish once its token is cancelled.
pub type BackgroundTask = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, ()>>;
