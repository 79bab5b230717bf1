//! The one limit of one descriptor that an operator's message names.

use prost::Message;
use tonic::Status;

use super::audit::Change;
use crate::{
    api::direct::read_entries,
    policy::{Entry, Limit, Owners, PolicySet, Rule},
    proto::v1,
    telemetry::{shown, shown_entries},
};

const MAX_DESCRIPTION_BYTES: usize = 4096;

pub struct Target<'p> {
    pub rule: &'p Rule,
    pub limit: &'p Limit,
    pub entries: Vec<Entry>,
    pub override_key: u128,
    /// Whether the values are secrets, rather than already their digests.
    pub redact: bool,
}

impl<'p> Target<'p> {
    pub fn of_override(policy: &'p PolicySet, message: &v1::Override) -> Result<Self, Status> {
        Self::find(policy, &message.domain, &message.entries, &message.name)
    }

    /// An empty `name` stands for the rule's first limit.
    pub fn find(
        policy: &'p PolicySet,
        domain: &str,
        entries: &[v1::Entry],
        name: &str,
    ) -> Result<Self, Status> {
        let mut entries = read_entries(entries.to_vec());
        if let Some(keys) = policy.keys_of(domain.as_bytes()) {
            keys.normalize(&mut entries);
        }
        Self::in_rule(rule_for(policy, domain.as_bytes(), &entries, "entries")?, entries, name)
    }

    pub fn in_rule(rule: &'p Rule, entries: Vec<Entry>, name: &str) -> Result<Self, Status> {
        let named = |limit: &&Limit| {
            ["", &limit.public_name, limit.name.as_deref().unwrap_or_default()].contains(&name)
        };
        let limit = rule.limits.iter().find(named).ok_or_else(|| {
            let names: Vec<_> = rule.limits.iter().map(|limit| &*limit.public_name).collect();
            Status::invalid_argument(format!("`name` must be one of {}", names.join(", ")))
        })?;
        let override_key =
            Owners::new(&rule.domain, &entries, &[]).descriptor_digest() ^ limit.override_tag;
        Ok(Self { rule, limit, entries, override_key, redact: rule.redact })
    }

    /// Kept in the store, so it holds no value that the rule redacts.
    pub fn description(&self) -> Result<v1::Override, Status> {
        let entry = |Entry { key, value, .. }: &Entry| v1::Entry {
            key: key.clone(),
            value: if self.redact { shown(value, true).into_owned().into() } else { value.clone() },
        };
        let description = v1::Override {
            domain: self.rule.domain.to_string(),
            entries: self.entries.iter().map(entry).collect(),
            name: self.limit.public_name.to_string(),
            ..v1::Override::default()
        };
        let too_long = || {
            Status::invalid_argument(format!("`entries` may take {MAX_DESCRIPTION_BYTES} bytes"))
        };
        Some(description)
            .filter(|own| own.encoded_len() <= MAX_DESCRIPTION_BYTES)
            .ok_or_else(too_long)
    }

    /// With no figures yet.
    pub fn change(&self) -> Change<'_> {
        Change {
            domain: Some(&self.rule.domain),
            descriptor: Some(shown_entries(&self.entries, self.redact)),
            name: Some(&self.limit.public_name),
            ..Change::default()
        }
    }
}

/// The rule that limits a descriptor, or an error that names the `field` that holds it.
pub fn rule_for<'p>(
    policy: &'p PolicySet,
    domain: &[u8],
    entries: &[Entry],
    field: &str,
) -> Result<&'p Rule, Status> {
    let domain = policy.domain(domain);
    let domain = domain.ok_or_else(|| Status::invalid_argument("`domain` is not in the policy"))?;
    let rule = policy.find(domain, entries).filter(|rule| !rule.limits.is_empty());
    rule.ok_or_else(|| Status::invalid_argument(format!("`{field}`: no rule with a limit matches")))
}
