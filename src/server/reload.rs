//! Reloads the policy and the certificates when they change. If one is invalid, the last good one stays.

use std::{io, sync::Arc, time::Duration};

use anyhow::Result;
use arc_swap::ArcSwap;
use metrics::{counter, gauge};
use parking_lot::Mutex;
use rustls::{
    Error::{InvalidCertificate, NoCertificatesPresented},
    ServerConfig,
};

use super::{Compile, policy_files::PolicyFiles, watch::FileWatcher};
use crate::{
    limiter::Shared,
    policy::{PolicySet, Problem, fresh_budgets},
    time::{self, Instant},
    tls::{self, ServerTls},
};

fn log_warnings(warnings: &[Problem]) {
    const SHOWN: usize = 100;
    for warning in warnings.iter().take(SHOWN) {
        tracing::warn!(at = %warning.origin, "{}", warning.cause);
    }
    if warnings.len() > SHOWN {
        tracing::warn!("`penstock validate` lists {} more warnings", warnings.len() - SHOWN);
    }
}

/// Loads the policy, and reloads it whenever its files change. Fails if the first load fails.
pub fn follow_policy(files: PolicyFiles, compile: Compile, shared: Arc<Shared>) -> Result<()> {
    let list = files.list.clone();
    let mut watch = FileWatcher::new(move || list().unwrap_or_default())?;
    let load = move || compile(files.read()?);
    let policy = load()?;
    log_warnings(&policy.warnings);
    shared.replace_policy(policy)?;
    tokio::spawn(async move {
        loop {
            apply_policy(&shared, watch.next(load.clone()).await).await;
        }
    });
    Ok(())
}

/// Puts a policy in force and records the result. Returns the error's text if the policy is refused.
pub async fn apply_policy(shared: &Arc<Shared>, policy: Result<PolicySet>) -> Option<String> {
    let task_shared = shared.clone();
    let swap = tokio::task::spawn_blocking(move || {
        let policy = policy?;
        log_warnings(&policy.warnings);
        let earlier = task_shared.replace_policy(policy)?;
        log_warnings(&fresh_budgets(&earlier.policy, &task_shared.rules().policy));
        anyhow::Ok(earlier)
    });
    let error = match swap.await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(earlier) => {
            tracing::info!(rules = shared.rules().policy.rules.len(), "the policy is reloaded");
            // Hold the old policy briefly, so that the last call to use it does not have to free it.
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                tokio::task::spawn_blocking(move || drop(earlier));
            });
            None
        }
        Err(error) => {
            tracing::error!(error = format!("{error:#}"), "the policy is not reloaded");
            shared.quirks.as_ref().inspect(|quirks| quirks.policy_refused());
            Some(format!("{error:#}"))
        }
    };
    let succeeded = error.is_none();
    shared.reload_error.lock().clone_from(&error);
    shared.metrics.with(|| {
        counter!("penstock_config_reloads_total", "result" => result(succeeded)).increment(1);
        gauge!("penstock_config_last_reload_successful").set(u8::from(succeeded));
    });
    error
}

/// The gRPC listener's TLS configuration, as last loaded from its files.
pub struct Certificates {
    pub settings: ServerTls,
    pub config: ArcSwap<ServerConfig>,
    last_warning: Mutex<Option<Instant>>,
}

impl Certificates {
    /// Logs a refused client certificate, since Envoy lets requests through when it cannot connect. Anyone
    /// can cause a refusal, so it does not make the replica unready.
    pub fn warn_of_refusal(&self, error: &io::Error) {
        const PAUSE: Duration = Duration::from_secs(10);
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let Some(cause @ (InvalidCertificate(_) | NoCertificatesPresented)) = cause else { return };
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|at| at + PAUSE <= time::now()) {
            *last_warning = Some(time::now());
            let (sign, remedy) = tls::VERSION_1;
            let remedy = cause.to_string().contains(sign).then_some(remedy);
            tracing::warn!(%error, remedy, "a caller's certificate is refused");
        }
    }

    pub fn follow(settings: ServerTls, shared: Arc<Shared>) -> Result<Arc<Self>> {
        let files = settings.files();
        let mut watch = FileWatcher::new(move || files.clone())?;
        let config = settings.load()?.into();
        let certificates = Arc::new(Self { config, settings, last_warning: Mutex::default() });
        let current = certificates.clone();
        tokio::spawn(async move {
            loop {
                let settings = current.settings.clone();
                let loaded =
                    watch.next(move || settings.load()).await.map(|new| current.config.store(new));
                match &loaded {
                    Ok(()) => tracing::info!("the certificates are reloaded"),
                    Err(error) => {
                        tracing::error!(
                            error = format!("{error:#}"),
                            "the certificates are not reloaded"
                        );
                    }
                }
                let count =
                    || counter!("penstock_tls_reloads_total", "result" => result(loaded.is_ok()));
                shared.metrics.with(count).increment(1);
            }
        });
        Ok(certificates)
    }
}

fn result(succeeded: bool) -> &'static str {
    if succeeded { "success" } else { "failure" }
}
