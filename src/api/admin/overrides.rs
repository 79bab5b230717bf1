//! `POST` and `DELETE /v1/overrides`: sets or removes one override.

use std::time::{Duration, UNIX_EPOCH};

use prost::Message;
use tonic::Status;

use super::{
    audit::{Author, Change},
    target,
};
use crate::{
    algorithm::MAX_LIMIT,
    api::{
        direct::read_entries,
        reply::{self, Reply},
        request::unavailable,
    },
    features::overrides::{Address, Allowance, Details, Edited, MAX_OVERRIDES},
    limiter::{Limiter, Rules},
    policy::{Naming, PolicySet, Target},
    proto::v1,
    time::{self, Micros, YEAR},
};

/// An override that has been checked, and can be stored.
pub struct Checked<'p> {
    pub target: Target<'p>,
    pub address: Address,
    pub allowance: Allowance,
    details: Details,
    description: v1::Override,
}

pub async fn set(limiter: &Limiter, actor: &str, message: v1::Override) -> Result<Reply, Status> {
    let rules = limiter.shared.rules();
    let checked = Checked::new(limiter, &rules, target_of(&rules.policy, &message)?, &message)?;
    let answer = checked.store(limiter, actor, &message).await?;
    let Checked { target, address, .. } = &checked;
    // This brings the usage report up to date. If it fails, the budget's next call does that.
    if limiter.shared.catalog.get(address.store).has_ledger
        && target.limit.rate.algorithm.kind().has_window_totals()
        && (target.is_owner || !target.may_share_budget())
    {
        limiter.open_window(&rules, target).await.ok();
    }
    reply::message(&v1::Override { covers: Some(target::covers(&checked.target)), ..answer })
}

pub fn target_of<'p>(policy: &'p PolicySet, message: &v1::Override) -> Result<Target<'p>, Status> {
    target::find(policy, &message.domain, &message.entries, &message.name, naming(message))
}

fn naming(message: &v1::Override) -> Naming {
    if message.owner() { Naming::Owner } else { Naming::Either }
}

fn address_of(rules: &Rules, target: &Target) -> Address {
    let dated = target.override_keys().dated.filter(|_| !target.is_owner);
    Address { store: rules.store_of(target.limit), key: target.override_key(), dated }
}

impl<'p> Checked<'p> {
    pub fn new(
        limiter: &Limiter,
        rules: &Rules,
        target: Target<'p>,
        message: &v1::Override,
    ) -> Result<Self, Status> {
        check_numbers(&target, message).map_err(Status::invalid_argument)?;
        let address = address_of(rules, &target);
        let allowance = Allowance {
            limit: message.limit.unwrap_or(target.limit.rate.limit),
            expires: read_end(message, limiter.overrides.of(address.store).now())?,
        };
        let (burst, keeps_limit) = (message.burst, message.limit.is_none());
        let details = Details { burst, keeps_limit, ..Details::default() };
        Ok(Self { description: target::description(&target)?, target, address, allowance, details })
    }

    /// Stores the override, and logs the change with the `ttl` and `reason` of `message`.
    pub async fn store(
        &self,
        limiter: &Limiter,
        actor: &str,
        message: &v1::Override,
    ) -> Result<v1::Override, Status> {
        let (Self { target, address, allowance, details, description }, overrides) =
            (self, &limiter.overrides);
        let old = overrides.get(address.store, address.key).and_then(|numbers| numbers.limit);
        let encoded = description.encode_to_vec();
        let edited = overrides.set(*address, *allowance, *details, &encoded).await;
        check_room(edited.map_err(unavailable)?)?;
        // This override replaces any older one whose key includes the billing date. The migration cannot work
        // that out when the entries are stored as digests, so the older one is removed here.
        if let Some(key) = address.dated.filter(|_| target.has_secrets()) {
            overrides
                .remove(Address { key, dated: None, ..*address })
                .await
                .map_err(unavailable)?;
        }
        let answer = listed(description.clone(), address.key, *allowance, details);
        let change = Change {
            id: Some(&answer.id),
            old: Some(old.unwrap_or(target.limit.rate.limit)),
            new: Some(allowance.limit),
            limit: answer.limit,
            burst: answer.burst,
            ttl: message.ttl.as_deref(),
            expires: answer.expires.map(|at| at.to_string()),
            ..target::change(target)
        };
        Author { actor, reason: message.reason.as_deref() }.log("override set", change);
        Ok(answer)
    }
}

fn check_numbers(Target { limit, .. }: &Target, message: &v1::Override) -> Result<(), String> {
    match (message.limit, message.burst) {
        (None, None) => Err("`limit` or `burst` must be given".to_owned()),
        (Some(number), _) if number > MAX_LIMIT => {
            Err(format!("`limit` must be from 0 to {MAX_LIMIT}"))
        }
        (_, Some(_)) if !limit.has_burst() => Err(format!(
            "`burst` is for token_bucket and gcra, and {} is a {}",
            limit.public_name,
            limit.rate.algorithm.name()
        )),
        (_, Some(burst)) if !(1..=MAX_LIMIT).contains(&burst) => {
            Err(format!("`burst` must be from 1 to {MAX_LIMIT}"))
        }
        _ => Ok(()),
    }
}

fn read_end(message: &v1::Override, now: Micros) -> Result<Micros, Status> {
    match message.ttl.as_deref().filter(|ttl| !ttl.is_empty()).map(time::parse_span) {
        None => Ok(Micros::MAX),
        Some(Ok(span)) if (1..=100 * YEAR).contains(&span) => Ok(now + span),
        Some(Ok(_)) => {
            Err(Status::invalid_argument("`ttl` must be above zero and under a century"))
        }
        Some(Err(cause)) => Err(Status::invalid_argument(format!("`ttl`: {cause}"))),
    }
}

pub fn check_room(edited: Edited) -> Result<(), Status> {
    match edited {
        Edited::NoRoom => Err(Status::failed_precondition(format!(
            "there are {MAX_OVERRIDES} overrides already in this limit's store"
        ))),
        _ => Ok(()),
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
    let (rules, overrides) = (limiter.shared.rules(), &limiter.overrides);
    // Unlike `set`, this accepts entries that no caller can send, since such an override may be stored.
    let find = || {
        let entries = read_entries(message.entries.clone());
        rules.policy.target(&message.domain, entries, &message.name, naming(&message))
    };
    let target = message.id.is_empty().then(find).transpose().map_err(Status::invalid_argument)?;
    let address = match &target {
        Some(target) => address_of(&rules, target),
        None => overrides.address_of(read_id(&message.id)?).await.map_err(unavailable)?,
    };
    let old = overrides.get(address.store, address.key).and_then(|numbers| numbers.limit);
    let removed = overrides.remove(address).await.map_err(unavailable)?;
    if removed {
        let id = format!("{:032x}", address.key);
        let change = Change {
            id: Some(&id),
            old,
            new: target.as_ref().map(|target| target.limit.rate.limit),
            ..target.as_ref().map(target::change).unwrap_or_default()
        };
        Author { actor, reason: message.reason.as_deref() }.log("override removed", change);
    }
    reply::message(&v1::RemoveOverrideResponse { removed })
}

/// Returns an override in the form that API responses show.
pub fn listed(
    description: v1::Override,
    key: u128,
    allowance: Allowance,
    details: &Details,
) -> v1::Override {
    let expires = Some(allowance.expires).filter(|&at| at != Micros::MAX);
    v1::Override {
        id: format!("{key:032x}"),
        limit: (!details.keeps_limit).then_some(allowance.limit),
        burst: details.burst,
        expires: expires.map(timestamp),
        ..description
    }
}

pub fn timestamp(at: Micros) -> prost_types::Timestamp {
    (UNIX_EPOCH + Duration::from_micros(at)).into()
}
