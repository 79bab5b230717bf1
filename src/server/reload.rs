//! Reloads the policy when it changes. What is invalid stays as it was.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use metrics::{counter, gauge};
use parking_lot::Mutex;

use super::{
    Compile,
    policy_files::{self, PolicyFiles},
    watch::FileWatcher,
};
use crate::{
    limiter::{ReloadError, Shared},
    policy::{
        PolicySet, Problem,
        reloading::{BrokenFile, LastGood, Loaded},
        restarts,
    },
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

/// A file that is deleted or cut short is no error, but may not be meant.
fn log_unlimited_domains(old: &PolicySet, new: &PolicySet) {
    let limited = |policy: &PolicySet| -> BTreeSet<_> {
        let rules = policy.rules.iter().filter(|rule| !rule.limits.is_empty());
        rules.map(|rule| rule.domain.clone()).collect()
    };
    let lost: Vec<_> = limited(old).difference(&limited(new)).take(100).cloned().collect();
    if !lost.is_empty() {
        tracing::warn!(domains = lost.join(","), "these domains no longer have any limit");
    }
}

/// Loads the policy, and reloads it whenever its files change. Fails if any file is broken at first. With
/// `compile_whole`, a broken file holds back every domain, and not only its own.
pub fn follow_policy(
    files: PolicyFiles,
    compile_whole: Option<Compile>,
    shared: Arc<Shared>,
) -> Result<()> {
    let list = files.list.clone();
    let mut watch = FileWatcher::new(move || list().unwrap_or_default())?;
    let last_good = Arc::new(Mutex::new(LastGood::default()));
    let load = {
        let (shared, last_good) = (shared.clone(), last_good.clone());
        move || match compile_whole {
            Some(compile) => Ok(Loaded {
                policy: Some((compile(files.read()?)?, LastGood::default())),
                broken: Vec::new(),
            }),
            None => {
                let check = |policy: &PolicySet| shared.stores_of(policy).map(drop);
                Ok(files.compile(
                    &policy_files::shared(files.read_each()?),
                    &last_good.lock(),
                    &check,
                ))
            }
        }
    };
    let (policy, first) = policy_files::whole(load()?)?;
    log_warnings(&policy.warnings);
    shared.replace_policy(policy)?;
    *last_good.lock() = first;
    tokio::spawn(async move {
        loop {
            let errors = match watch.next(load.clone()).await {
                Err(error) => vec![refusal(&error)],
                Ok(Loaded { policy: None, broken }) => {
                    broken.iter().map(|file| refusal(&file.problem.clone().into())).collect()
                }
                Ok(Loaded { policy: Some((policy, files)), broken }) => {
                    match install(&shared, policy).await {
                        Err(error) => vec![refusal(&error)],
                        Ok(()) => {
                            *last_good.lock() = files;
                            broken.into_iter().map(held_back).collect()
                        }
                    }
                }
            };
            record(&shared, errors);
        }
    });
    Ok(())
}

/// Puts a policy in force and records the result. Returns the error's text if the policy is refused.
pub async fn apply_policy(shared: &Arc<Shared>, policy: Result<PolicySet>) -> Option<String> {
    let error = async { install(shared, policy?).await }.await.err().map(|error| refusal(&error));
    record(shared, Vec::from_iter(error.clone()));
    error.map(|error| error.text)
}

async fn install(shared: &Arc<Shared>, policy: PolicySet) -> Result<()> {
    let task_shared = shared.clone();
    let swap = tokio::task::spawn_blocking(move || {
        log_warnings(&policy.warnings);
        let earlier = task_shared.replace_policy(policy)?;
        let restarts = restarts::find(&earlier.policy, &task_shared.rules().policy);
        log_warnings(&Vec::from_iter(restarts.into_iter().map(|change| change.warning)));
        log_unlimited_domains(&earlier.policy, &task_shared.rules().policy);
        anyhow::Ok(earlier)
    });
    let earlier = swap.await??;
    // Hold the old policy briefly, so that the last call to use it does not have to free it.
    tokio::spawn(async move {
        tokio::time::sleep(Duration::from_secs(1)).await;
        tokio::task::spawn_blocking(move || drop(earlier));
    });
    Ok(())
}

/// An error that has kept the whole policy from changing.
fn refusal(error: &anyhow::Error) -> ReloadError {
    let file = error.downcast_ref::<Problem>().map(|problem| problem.origin.file.clone());
    ReloadError { text: format!("{error:#}"), file, domains: None, team_domains: Vec::new() }
}

fn held_back(BrokenFile { problem, domains, team_domains }: BrokenFile) -> ReloadError {
    ReloadError {
        text: problem.to_string(),
        file: Some(problem.origin.file),
        domains: Some(domains.into_iter().collect()),
        team_domains,
    }
}

fn record(shared: &Shared, errors: Vec<ReloadError>) {
    for ReloadError { text, domains, .. } in &errors {
        match domains.as_ref().map(|domains| domains.join(",")) {
            None => tracing::error!(error = text, "the policy is not reloaded"),
            Some(held_back) => tracing::error!(
                error = text,
                held_back,
                "the policy is not reloaded from this file, but is from any that are not broken"
            ),
        }
    }
    let succeeded = errors.is_empty();
    if succeeded {
        tracing::info!(rules = shared.rules().policy.rules.len(), "the policy is reloaded");
    } else if let Some(quirks) = &shared.quirks {
        quirks.policy_refused();
    }
    *shared.reload_errors.lock() = errors;
    shared.metrics.with(|| {
        counter!("penstock_config_reloads_total", "result" => result(succeeded)).increment(1);
        gauge!("penstock_config_last_reload_successful").set(u8::from(succeeded));
    });
}

pub(super) fn result(succeeded: bool) -> &'static str {
    if succeeded { "success" } else { "failure" }
}
