//! `/v1/overrides/import`: checks a batch of overrides, and then sets those that have not expired.

use std::{
    collections::HashSet,
    time::{SystemTime, UNIX_EPOCH},
};

use tonic::Status;

use super::overrides::{Checked, read_id, target_of};
use crate::{
    api::{
        direct::read_entries,
        reply::{self, Reply},
    },
    features::overrides::Address,
    limiter::{Limiter, Rules},
    policy::{Target, is_digest},
    proto::{self, v1},
    time,
};

pub async fn import(
    limiter: &Limiter,
    actor: &str,
    message: v1::ImportRequest,
) -> Result<Reply, Status> {
    proto::OVERRIDES.check(message.overrides.len())?;
    let (rules, mut live) = (limiter.shared.rules(), Vec::new());
    for (index, given) in message.overrides.iter().enumerate() {
        let all = read(limiter, &rules, given).map_err(|status| {
            Status::invalid_argument(format!("overrides[{index}]: {}", status.message()))
        })?;
        let is_live = |checked: &Checked| {
            limiter.overrides.of(checked.address.store).now() < checked.allowance.expires
        };
        live.extend(all.iter().all(is_live).then_some(all));
        // Checking an override can search all the rules, so let the calls that share this thread run.
        tokio::task::yield_now().await;
    }
    let why = v1::Override { reason: message.reason, ..v1::Override::default() };
    for checked in live.iter().flatten().filter(|_| !message.dry_run) {
        checked.store(limiter, actor, &why).await?;
    }
    let expired = (message.overrides.len() - live.len()) as u32;
    reply::message(&v1::ImportResponse { imported: live.len() as u32, expired })
}

/// Checks an imported override. Returns a copy for each store that it is to be set in.
fn read<'p>(
    limiter: &Limiter,
    rules: &'p Rules,
    given: &v1::Override,
) -> Result<Vec<Checked<'p>>, Status> {
    let mut all = Vec::new();
    for target in of_digests(rules, given) {
        let mut checked = Checked::new(limiter, rules, target, given)?;
        checked.address = Address { key: read_id(&given.id)?, dated: None, ..checked.address };
        all.push(checked);
    }
    if all.is_empty() {
        all.push(Checked::new(limiter, rules, target_of(&rules.policy, given)?, given)?);
    }
    if let Some(expires) = given.expires {
        let since_epoch =
            SystemTime::try_from(expires).ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        all.iter_mut()
            .for_each(|checked| checked.allowance.expires = since_epoch.map_or(0, time::micros));
    }
    Ok(all)
}

/// Returns the targets of an exported override that has digests in place of secrets. No rule matches a
/// digest, so it is stored under its exported id, in the store of every limit that it could be for.
fn of_digests<'p>(rules: &'p Rules, given: &v1::Override) -> Vec<Target<'p>> {
    let is_hidden = |entry: &v1::Entry| {
        let is_secret = rules.policy.is_secret(given.domain.as_bytes(), &entry.key);
        is_digest(&entry.value) && (is_secret || !given.id.is_empty())
    };
    if !given.entries.iter().any(is_hidden) {
        return Vec::new();
    }
    let entries = read_entries(given.entries.clone());
    let all =
        Target::all_with_keys(&rules.policy, &given.domain, &entries, &given.name, given.owner());
    let mut stores = HashSet::new();
    all.filter(|target| stores.insert(rules.store_of(target.limit))).collect()
}
