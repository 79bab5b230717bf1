//! The budget that an operator's message names, and how it is shown in stores, answers and the log.

use bytes::Bytes;
use prost::Message;
use tonic::Status;

use super::audit::Change;
use crate::{
    api::direct::read_entries,
    policy::{Entry, Naming, PolicySet, Target, digest, is_digest},
    proto::v1,
    telemetry::{shown, shown_entries, why_inexact},
};

const MAX_DESCRIPTION_BYTES: usize = 4096;

/// Finds the budget of a whole descriptor or of an owner. It refuses entries that no caller can send, since a
/// change to their budget would do nothing. An empty `name` means the rule's first limit.
pub fn find<'p>(
    policy: &'p PolicySet,
    domain: &str,
    entries: &[v1::Entry],
    name: &str,
    naming: Naming,
) -> Result<Target<'p>, Status> {
    let entries = read_entries(entries.to_vec());
    check_exact(policy, domain, &entries)?;
    let target = policy.target(domain, entries, name, naming).map_err(Status::invalid_argument)?;
    match target.entries.iter().find_map(|entry| policy.why_no_caller(&target, entry)) {
        Some(cause) => Err(Status::invalid_argument(cause)),
        None => Ok(target),
    }
}

/// Like [`find`], but also refuses an unreadable billing date, which would select the wrong window.
pub fn find_window<'p>(
    policy: &'p PolicySet,
    domain: &str,
    entries: &[v1::Entry],
    name: &str,
) -> Result<Target<'p>, Status> {
    let target = find(policy, domain, entries, name, Naming::Either)?;
    let date =
        target.limit.features.anchor_entry.map(|at| target.descriptor().swap_remove(at.into()));
    match date.zip(target.limit.features.calendar.as_ref()) {
        Some((date, calendar))
            if !date.value.is_empty() && calendar.anchored_at(&date.value).is_none() =>
        {
            Err(Status::invalid_argument(format!(
                "the value of `{}` is not a date or a time: correct it, or leave it empty for the plain calendar",
                shown(&date.key, false)
            )))
        }
        _ => Ok(target),
    }
}

/// Rewords an error about `entries` for a message whose field is called `descriptors`.
pub fn of_descriptors(cause: &str) -> Status {
    match cause.strip_prefix("`entries`") {
        Some(rest) => Status::invalid_argument(format!("`descriptors`{rest}")),
        None => Status::invalid_argument(cause),
    }
}

/// Refuses entries that were copied from a list which shows a digest, or only the start of a value.
pub fn check_exact(policy: &PolicySet, domain: &str, entries: &[Entry]) -> Result<(), Status> {
    let cause = entries
        .iter()
        .find_map(|entry| why_inexact(entry, policy.is_secret(domain.as_bytes(), &entry.key)));
    cause.map_or(Ok(()), |cause| {
        Err(Status::invalid_argument(format!("{cause}. Give the value that the caller sends")))
    })
}

/// Returns the description that is stored with an override or grant. Secrets are replaced by digests.
pub fn description(target: &Target) -> Result<v1::Override, Status> {
    let entry = |Entry { key, value, .. }: &Entry| v1::Entry {
        key: key.clone(),
        value: without_secret(value, target.rule.secrets.covers(key)),
    };
    let description = v1::Override {
        domain: target.rule.domain.to_string(),
        entries: target.entries.iter().map(entry).collect(),
        name: target.limit.public_name.to_string(),
        owner: target.is_owner.then_some(true),
        ..v1::Override::default()
    };
    let too_long =
        || Status::invalid_argument(format!("`entries` may take {MAX_DESCRIPTION_BYTES} bytes"));
    Some(description)
        .filter(|description| description.encoded_len() <= MAX_DESCRIPTION_BYTES)
        .ok_or_else(too_long)
}

/// Decodes a stored description. It hides keys that became secret after it was stored.
pub fn read_description(policy: &PolicySet, stored: &[u8]) -> v1::Override {
    let mut description = v1::Override::decode(stored).unwrap_or_default();
    for v1::Entry { key, value } in &mut description.entries {
        *value = without_secret(value, policy.secrets_of(&description.domain).covers(key));
    }
    description
}

pub fn without_secret(value: &Bytes, is_secret: bool) -> Bytes {
    if is_secret && !is_digest(value) { digest(value).into() } else { value.clone() }
}

/// Formats entries with their secrets hidden. An imported target's digests are left as they are.
fn shown_of(target: &Target, entries: &[Entry]) -> String {
    let hide = |Entry { key, value, .. }: &Entry| {
        Entry::new(key.clone(), without_secret(value, target.rule.secrets.covers(key)))
    };
    shown_entries(&entries.iter().map(hide).collect::<Vec<_>>(), |_| false)
}

/// Starts an audit log entry for the target. The caller fills in the figures.
pub fn change<'t>(target: &'t Target) -> Change<'t> {
    Change {
        domain: Some(&target.rule.domain),
        descriptor: Some(shown_of(target, &target.entries)),
        name: Some(&target.limit.public_name),
        owner: target.is_owner.then_some(true),
        ..Change::default()
    }
}

/// Which calls an override of the target covers, in words.
pub fn covers(target: &Target) -> String {
    let (name, Target { rule, entries, .. }) = (&target.limit.public_name, target);
    if target.is_owner {
        let whose = match shown_of(target, entries) {
            owner if owner.is_empty() => owner,
            owner => format!(" of {owner}"),
        };
        return format!(
            "every call that draws on the {name} budget{whose}, \
             unless its whole descriptor has an override"
        );
    }
    let is_anchor = |position: usize| {
        rule.limits.iter().any(|limit| limit.features.anchor_entry == Some(position as u8))
    };
    let (dates, others): (Vec<_>, Vec<_>) =
        entries.iter().enumerate().partition(|(position, _)| is_anchor(*position));
    let others: Vec<_> = others.into_iter().map(|(_, entry)| entry.clone()).collect();
    let mut words = format!("only calls with exactly {}", shown_of(target, &others));
    for (_, date) in dates {
        words.push_str(&format!(", and any {}", shown(&date.key, false)));
    }
    if target.may_share_budget() {
        words.push_str("; other descriptors that draw on the same budget keep their limit");
    }
    words
}
