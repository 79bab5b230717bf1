//! `/v1/overrides/import`

use std::time::{SystemTime, UNIX_EPOCH};

use tonic::Status;

use super::{
    overrides::{read_allowance, read_id, store},
    target::Target,
};
use crate::{
    api::{
        direct::read_entries,
        reply::{self, Reply},
    },
    limiter::Limiter,
    policy::{PolicySet, Rule},
    proto::v1,
    store::Allowance,
    time::{self, Micros},
};

const MOST: usize = 1_000;

pub async fn import(
    limiter: &Limiter,
    actor: &str,
    message: v1::ImportRequest,
) -> Result<Reply, Status> {
    if message.overrides.len() > MOST {
        return Err(Status::invalid_argument(format!("`overrides` has at most {MOST} at a time")));
    }
    let (rules, now) = (limiter.shared.rules(), limiter.overrides.now());
    let secret_rules: Vec<_> = rules.policy.rules.iter().filter(|rule| rule.redact).collect();
    let mut live = Vec::new();
    for (index, given) in message.overrides.iter().enumerate() {
        let (target, allowance) =
            read(&rules.policy, &secret_rules, given, now).map_err(|status| {
                Status::invalid_argument(format!("overrides[{index}]: {}", status.message()))
            })?;
        live.extend((now < allowance.expires).then_some((target, allowance)));
    }
    let why = v1::Override { reason: message.reason, ..v1::Override::default() };
    for (target, allowance) in if message.dry_run { &[] } else { &live[..] } {
        store(limiter, actor, target, *allowance, &why).await?;
    }
    let expired = (message.overrides.len() - live.len()) as u32;
    reply::message(&v1::ImportResponse { imported: live.len() as u32, expired })
}

fn read<'p>(
    policy: &'p PolicySet,
    secret_rules: &[&'p Rule],
    given: &v1::Override,
    now: Micros,
) -> Result<(Target<'p>, Allowance), Status> {
    let mut allowance = read_allowance(given, now)?;
    if let Some(expires) = given.expires {
        let since_epoch =
            SystemTime::try_from(expires).ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        allowance.expires = since_epoch.map_or(0, time::micros);
    }
    let target = match of_digests(secret_rules, given) {
        Some(target) => Target { override_key: read_id(&given.id)?, redact: false, ..target },
        None => Target::of_override(policy, given)?,
    };
    target.description().map(|_| (target, allowance))
}

/// A listing has only digests of what a rule redacts. No rule matches those, so the id must serve.
fn of_digests<'p>(secret_rules: &[&'p Rule], given: &v1::Override) -> Option<Target<'p>> {
    let is_digest = |entry: &v1::Entry| entry.value.len() == 17 && entry.value.starts_with(b"#");
    if !given.entries.iter().all(is_digest) {
        return None;
    }
    let has_its_keys = |rule: &&&Rule| {
        let keys = rule.path.iter().map(|step| step.key.as_bytes());
        *rule.domain == given.domain && keys.eq(given.entries.iter().map(|entry| &entry.key[..]))
    };
    let mut rules = secret_rules.iter().filter(has_its_keys);
    rules.find_map(|rule| {
        Target::in_rule(rule, read_entries(given.entries.clone()), &given.name).ok()
    })
}
