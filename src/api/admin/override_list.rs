//! `GET /v1/overrides`: streams the overrides of every store.

use std::{collections::BTreeSet, sync::Arc};

use prost::Message;
use tonic::Status;

use super::{JSON_TYPE, bounds::has_described, overrides::listed, target::read_description};
use crate::{
    access::Domains,
    api::{
        direct::read_entries,
        json,
        listing::{self, OVERRIDE_LISTINGS, Sender},
        reply::{self, Reply},
        request::unavailable,
    },
    features::overrides::{Details, Grant, StoredOverride},
    limiter::Limiter,
    policy::PolicySet,
    proto::v1,
    telemetry::shown_entries,
};

/// A listing is sorted and sent in batches of about this many rows, so only a short one is fully sorted.
const BATCH: usize = 1_000;

/// Replies with a `v1::OverrideList` as JSON.
pub async fn list(limiter: &Arc<Limiter>, domains: Domains) -> Result<Reply, Status> {
    let task_limiter = limiter.clone();
    let start = |sender: Sender| {
        tokio::spawn(async move {
            let last = send_batches(&task_limiter, &domains, &sender).await;
            sender.finish(last).await;
        });
    };
    listing::stream(&limiter.shared, &OVERRIDE_LISTINGS, JSON_TYPE, start).await
}

/// Sends all but the last chunk of the list, and returns that chunk.
async fn send_batches(
    limiter: &Limiter,
    domains: &Domains,
    sender: &Sender,
) -> Result<Vec<u8>, Status> {
    // A scan may repeat a key, and an override that was migrated may still be in the default store too. The
    // set is a tree because a hash table would double in size as it grows.
    let mut seen = BTreeSet::new();
    let (mut batch, mut is_first) = (Vec::new(), true);
    let mut text = br#"{"overrides":["#.to_vec();
    for id in limiter.overrides.store_ids() {
        let (store, mut cursor) = (limiter.overrides.of(id), Some(0));
        let now = store.now();
        let is_listed = |one: &StoredOverride| {
            now < one.allowance.expires
                && !is_grant(one)
                && !limiter.overrides.is_replaced(one)
                && has_described(domains, &one.description)
        };
        while let Some(at) = cursor {
            let page = store.page(at).await.map_err(unavailable)?;
            cursor = page.next;
            let unseen = page.overrides.into_iter().filter(|one| seen.insert(one.key));
            batch.extend(unseen.filter(is_listed));
            if batch.len() > BATCH {
                let (batch, rules) = (std::mem::take(&mut batch), limiter.shared.rules());
                let encode = move || encode_batch(&rules.policy, batch, is_first);
                text.extend(reply::run_blocking(encode).await??);
                sender.send(std::mem::take(&mut text)).await?;
                is_first = false;
            }
        }
    }
    let rules = limiter.shared.rules();
    text.extend(reply::run_blocking(move || encode_batch(&rules.policy, batch, is_first)).await??);
    Ok([&text[..], b"]}\n"].concat())
}

fn encode_batch(
    policy: &PolicySet,
    batch: Vec<StoredOverride>,
    is_first: bool,
) -> Result<Vec<u8>, Status> {
    let read = |StoredOverride { key, allowance, description }| {
        let message = read_description(policy, &description);
        listed(message, key, allowance, &Details::of(&description))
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

/// Sorts by domain, then descriptor, then id.
pub fn sort_overrides(overrides: &mut [v1::Override]) {
    overrides.sort_by_cached_key(|listed| {
        let descriptor = shown_entries(&read_entries(listed.entries.clone()), |_| false);
        (listed.domain.clone(), descriptor, listed.id.clone())
    });
}

fn is_grant(stored: &StoredOverride) -> bool {
    Grant::may_have(stored.key)
        && v1::Override::decode(&stored.description[..])
            .is_ok_and(|message| message.grant.is_some())
}
