//! Reloads the callers file when it or a token file changes. If it is invalid, the last good one stays.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use metrics::gauge;

use super::watch::FileWatcher;
use crate::{
    access::{Access, Callers},
    limiter::Shared,
};

pub fn follow(file: PathBuf, sees_certificates: bool, shared: Arc<Shared>) -> Result<Access> {
    let watched = file.clone();
    let mut watch = FileWatcher::new(move || Callers::files(&watched))?;
    let load = move || Callers::read(&file, sees_certificates).map(Arc::new);
    let callers = Arc::new(ArcSwap::new(load().context("--callers-file")?));
    let succeeded = shared.metrics.with(|| gauge!("penstock_callers_last_reload_successful"));
    succeeded.set(1);
    let current = callers.clone();
    tokio::spawn(async move {
        loop {
            let loaded = watch.next(load.clone()).await.map(|new| current.store(new));
            let error = loaded.err().map(|error| format!("{error:#}"));
            match &error {
                None => tracing::info!("the callers file is reloaded"),
                Some(error) => tracing::error!(error, "the callers file is not reloaded"),
            }
            succeeded.set(u8::from(error.is_none()));
            *shared.callers_error.lock() = error;
        }
    });
    Ok(Access::Callers(callers))
}
