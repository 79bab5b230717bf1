//! `/v1/overrides`

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use prost::Message;
use tonic::Status;

use super::{JSON_TYPE, rule_for};
use crate::{
    algorithm::MAX_LIMIT,
    api::{
        direct::read_entries,
        json,
        listing::{self, OVERRIDE_LISTINGS, Sender},
        reply::{self, Reply},
        request::unavailable,
    },
    limiter::Limiter,
    policy::{Entry, Limit, Owners, PolicySet, Rule},
    proto::v1,
    store::{Allowance, Edit, Edited, MAX_OVERRIDES, StoredOverride},
    telemetry::{shown, shown_entries},
    time::{self, Micros, YEAR},
};

const MAX_DESCRIPTION_BYTES: usize = 4096;
/// A listing is sorted and sent in batches of about this many, so a short one is sorted as a whole.
const BATCH: usize = 1_000;

/// The one limit of one descriptor that a message names.
struct Target<'p> {
    rule: &'p Rule,
    limit: &'p Limit,
    entries: Vec<Entry>,
    key: u128,
}

impl<'p> Target<'p> {
    fn find(policy: &'p PolicySet, message: &v1::Override) -> Result<Self, Status> {
        let mut entries = read_entries(message.entries.clone());
        if let Some(keys) = policy.keys_of(message.domain.as_bytes()) {
            keys.normalize(&mut entries);
        }
        let rule = rule_for(policy, message.domain.as_bytes(), &entries, "entries")?;
        let named = |limit: &&Limit| {
            ["", &limit.public_name, limit.name.as_deref().unwrap_or_default()]
                .contains(&&*message.name)
        };
        let limit = rule.limits.iter().find(named).ok_or_else(|| {
            let names: Vec<_> = rule.limits.iter().map(|limit| &*limit.public_name).collect();
            Status::invalid_argument(format!("`name` must be one of {}", names.join(", ")))
        })?;
        let key = Owners::new(&rule.domain, &entries, &[]).descriptor_digest() ^ limit.override_tag;
        Ok(Self { rule, limit, entries, key })
    }

    /// Kept in Redis, so it holds no value that the rule redacts.
    fn description(&self) -> v1::Override {
        let entry = |Entry { key, value, .. }: &Entry| v1::Entry {
            key: key.clone(),
            value: if self.rule.redact {
                shown(value, true).into_owned().into()
            } else {
                value.clone()
            },
        };
        v1::Override {
            domain: self.rule.domain.to_string(),
            entries: self.entries.iter().map(entry).collect(),
            name: self.limit.public_name.to_string(),
            ..v1::Override::default()
        }
    }
}

pub async fn set(limiter: &Limiter, message: v1::Override) -> Result<Reply, Status> {
    let rules = limiter.shared.rules();
    let target = Target::find(&rules.policy, &message)?;
    let limit = message.limit.filter(|&limit| limit <= MAX_LIMIT);
    let limit = limit.ok_or_else(|| {
        Status::invalid_argument(format!("`limit` must be from 0 to {MAX_LIMIT}"))
    })?;
    let ttl = message.ttl.as_deref().filter(|ttl| !ttl.is_empty());
    let expires = match ttl.map(time::parse_span) {
        None => Micros::MAX,
        Some(Ok(span)) if (1..=100 * YEAR).contains(&span) => limiter.overrides.now() + span,
        Some(Ok(_)) => {
            return Err(Status::invalid_argument("`ttl` must be above zero and under a century"));
        }
        Some(Err(cause)) => return Err(Status::invalid_argument(format!("`ttl`: {cause}"))),
    };
    let allowance = Allowance { limit, expires };
    let description = target.description();
    if description.encoded_len() > MAX_DESCRIPTION_BYTES {
        return Err(Status::invalid_argument(format!(
            "`entries` may take {MAX_DESCRIPTION_BYTES} bytes"
        )));
    }
    let edited = limiter
        .overrides
        .edit(target.key, Edit::Set(allowance, &description.encode_to_vec()))
        .await;
    if edited.map_err(unavailable)? == Edited::NoRoom {
        return Err(Status::failed_precondition(format!(
            "there are {MAX_OVERRIDES} overrides already"
        )));
    }
    let answer = with_allowance(description, target.key, allowance);
    let descriptor = shown_entries(&target.entries, target.rule.redact);
    tracing::info!(
        id = answer.id,
        domain = answer.domain,
        descriptor,
        name = answer.name,
        limit,
        ttl,
        "override set"
    );
    reply::message(&answer)
}

pub async fn remove(limiter: &Limiter, message: v1::Override) -> Result<Reply, Status> {
    let (key, descriptor) = if message.id.is_empty() {
        let rules = limiter.shared.rules();
        let target = Target::find(&rules.policy, &message)?;
        (target.key, Some(shown_entries(&target.entries, target.rule.redact)))
    } else {
        let key = u128::from_str_radix(&message.id, 16);
        (key.map_err(|_| Status::invalid_argument("`id` must be as it was listed"))?, None)
    };
    let removed =
        limiter.overrides.edit(key, Edit::Remove).await.map_err(unavailable)? == Edited::WasThere;
    if removed {
        tracing::info!(id = format!("{key:032x}"), descriptor, "override removed");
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
        let live = page.overrides.into_iter().filter(|one| now < one.allowance.expires);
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
        expires: expires.map(|at| (UNIX_EPOCH + Duration::from_micros(at)).into()),
        ..description
    }
}
