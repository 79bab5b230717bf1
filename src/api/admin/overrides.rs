//! `/v1/overrides`

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use prost::Message;
use tonic::Status;

use super::{
    JSON_TYPE,
    audit::{Author, Change},
    target::Target,
};
use crate::{
    algorithm::MAX_LIMIT,
    api::{
        direct::read_entries,
        json,
        listing::{self, OVERRIDE_LISTINGS, Sender},
        reply::{self, Reply},
        request::unavailable,
    },
    limiter::{Grant, Limiter},
    proto::v1,
    store::{Allowance, Edit, Edited, MAX_OVERRIDES, StoredOverride},
    telemetry::shown_entries,
    time::{self, Micros, YEAR},
};

/// A listing is sorted and sent in batches of about this many, so a short one is sorted as a whole.
const BATCH: usize = 1_000;

pub async fn set(limiter: &Limiter, actor: &str, message: v1::Override) -> Result<Reply, Status> {
    let rules = limiter.shared.rules();
    let target = Target::of_override(&rules.policy, &message)?;
    let allowance = read_allowance(&message, limiter.overrides.now())?;
    reply::message(&store(limiter, actor, &target, allowance, &message).await?)
}

pub fn read_allowance(message: &v1::Override, now: Micros) -> Result<Allowance, Status> {
    let limit = message.limit.filter(|&limit| limit <= MAX_LIMIT);
    let limit = limit.ok_or_else(|| {
        Status::invalid_argument(format!("`limit` must be given, from 0 to {MAX_LIMIT}"))
    })?;
    let expires = match message.ttl.as_deref().filter(|ttl| !ttl.is_empty()).map(time::parse_span) {
        None => Micros::MAX,
        Some(Ok(span)) if (1..=100 * YEAR).contains(&span) => now + span,
        Some(Ok(_)) => {
            return Err(Status::invalid_argument("`ttl` must be above zero and under a century"));
        }
        Some(Err(cause)) => return Err(Status::invalid_argument(format!("`ttl`: {cause}"))),
    };
    Ok(Allowance { limit, expires })
}

/// Sets an override and logs it, with the `ttl` and `reason` of `message`.
pub async fn store(
    limiter: &Limiter,
    actor: &str,
    target: &Target<'_>,
    allowance: Allowance,
    message: &v1::Override,
) -> Result<v1::Override, Status> {
    let (key, description) = (target.override_key, target.description()?);
    let old = limiter.overrides.get(key).unwrap_or(target.limit.rate.limit);
    let edited =
        limiter.overrides.edit(key, Edit::Set(allowance, &description.encode_to_vec())).await;
    check_room(edited.map_err(unavailable)?)?;
    let answer = with_allowance(description, key, allowance);
    let change = Change {
        id: Some(&answer.id),
        old: Some(old),
        new: answer.limit,
        limit: answer.limit,
        ttl: message.ttl.as_deref(),
        expires: answer.expires.map(|at| at.to_string()),
        ..target.change()
    };
    Author { actor, reason: message.reason.as_deref() }.log("override set", change);
    Ok(answer)
}

pub fn check_room(edited: Edited) -> Result<(), Status> {
    match edited {
        Edited::NoRoom => {
            Err(Status::failed_precondition(format!("there are {MAX_OVERRIDES} overrides already")))
        }
        Edited::WasThere | Edited::WasAbsent => Ok(()),
    }
}

pub fn read_id(id: &str) -> Result<u128, Status> {
    u128::from_str_radix(id, 16)
        .map_err(|_| Status::invalid_argument("`id` must be as it was listed"))
}

pub async fn remove(
    limiter: &Limiter,
    actor: &str,
    message: v1::Override,
) -> Result<Reply, Status> {
    let rules = limiter.shared.rules();
    let target =
        message.id.is_empty().then(|| Target::of_override(&rules.policy, &message)).transpose()?;
    let key =
        target.as_ref().map_or_else(|| read_id(&message.id), |target| Ok(target.override_key))?;
    let old = limiter.overrides.get(key);
    let removed =
        limiter.overrides.edit(key, Edit::Remove).await.map_err(unavailable)? == Edited::WasThere;
    if removed {
        let (id, new) = (format!("{key:032x}"), target.as_ref().map(|own| own.limit.rate.limit));
        let change = Change {
            id: Some(&id),
            old,
            new,
            ..target.as_ref().map(Target::change).unwrap_or_default()
        };
        Author { actor, reason: message.reason.as_deref() }.log("override removed", change);
    }
    reply::message(&v1::RemoveOverrideResponse { removed })
}

/// A `v1::OverrideList`.
pub async fn list(limiter: &Arc<Limiter>) -> Result<Reply, Status> {
    let own = limiter.clone();
    let start = |sender: Sender| {
        tokio::spawn(async move {
            let last = send_batches(&own, &sender).await;
            sender.finish(last).await;
        });
    };
    listing::stream(&limiter.shared, &OVERRIDE_LISTINGS, JSON_TYPE, start).await
}

/// Gives the end of the list, which it has not sent.
async fn send_batches(limiter: &Limiter, sender: &Sender) -> Result<Vec<u8>, Status> {
    let now = limiter.overrides.now();
    // A scan may repeat a key. Unlike a hash table, a tree does not double as it grows.
    let mut seen = BTreeSet::new();
    let mut batch = Vec::new();
    let mut text = br#"{"overrides":["#.to_vec();
    let mut cursor = 0;
    loop {
        let page = limiter.overrides.page(cursor).await.map_err(unavailable)?;
        let live =
            page.overrides.into_iter().filter(|one| now < one.allowance.expires && !is_grant(one));
        batch.extend(live.filter(|one| seen.insert(one.key)));
        if batch.len() > BATCH || page.next.is_none() {
            let is_first = batch.len() == seen.len();
            let batch = std::mem::take(&mut batch);
            text.extend(reply::run_blocking(move || encode_batch(batch, is_first)).await??);
            if page.next.is_some() {
                sender.send(std::mem::take(&mut text)).await?;
            }
        }
        match page.next {
            Some(next) => cursor = next,
            None => return Ok([&text[..], b"]}\n"].concat()),
        }
    }
}

fn encode_batch(batch: Vec<StoredOverride>, is_first: bool) -> Result<Vec<u8>, Status> {
    let read = |StoredOverride { key, allowance, description }| {
        with_allowance(v1::Override::decode(&description[..]).unwrap_or_default(), key, allowance)
    };
    let mut overrides: Vec<_> = batch.into_iter().map(read).collect();
    sort_overrides(&mut overrides);
    let mut text = Vec::new();
    for listed in &overrides {
        if !(is_first && text.is_empty()) {
            text.push(b',');
        }
        text.extend(json::encode(listed)?.trim_ascii_end());
    }
    Ok(text)
}

/// By domain and descriptor.
pub fn sort_overrides(overrides: &mut [v1::Override]) {
    overrides.sort_by_cached_key(|listed| {
        let descriptor = shown_entries(&read_entries(listed.entries.clone()), false);
        (listed.domain.clone(), descriptor, listed.id.clone())
    });
}

fn with_allowance(description: v1::Override, key: u128, allowance: Allowance) -> v1::Override {
    let expires = Some(allowance.expires).filter(|&at| at != Micros::MAX);
    v1::Override {
        id: format!("{key:032x}"),
        limit: Some(allowance.limit),
        expires: expires.map(timestamp),
        ..description
    }
}

pub fn timestamp(moment: Micros) -> prost_types::Timestamp {
    (UNIX_EPOCH + Duration::from_micros(moment)).into()
}

fn is_grant(stored: &StoredOverride) -> bool {
    Grant::may_have(stored.key)
        && v1::Override::decode(&stored.description[..]).is_ok_and(|own| own.grant.is_some())
}
