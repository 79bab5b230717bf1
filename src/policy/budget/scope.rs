//! Reads which of a rule's keys identify a budget's owner, and hashes the meter half of its identity.

use std::sync::Arc;

use super::Identity;
use crate::{
    algorithm::Rate,
    features::{
        calendars::{self, Calendar},
        fair,
    },
    policy::{
        Problem, Step,
        problem::suggest,
        yaml::node::{Field, Record},
    },
};

/// The part of a budget's identity that the policy fixes.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetScope {
    pub name: Option<Arc<str>>,
    /// The values that identify an owner, as positions in the rule's entries followed by its [`groups`].
    /// `None` means all the entries, in order.
    pub by: Option<Arc<[u8]>>,
    /// The digest of the meter half of the identity.
    pub meter: u128,
    /// A digest of the `fair` keys that is mixed into `meter` if the budget has no name. A pool's owner may
    /// have no entries, and then only this distinguishes it from an unrelated pool.
    pub pool_tag: u128,
}

impl BudgetScope {
    pub fn bare(rate: &Rate) -> Self {
        Self { name: None, by: None, meter: meter_digest(None, rate, None, false), pool_tag: 0 }
    }

    pub fn read(
        record: &Record,
        path: &[Arc<Step>],
        rate: &Rate,
        calendar: Option<&Calendar>,
        shadow: bool,
    ) -> Result<Self, Problem> {
        let name = record.text("budget");
        let anchor = calendars::anchor_entry(record, path)?;
        let mut by: Vec<u8> = (0..path.len() as u8).filter(|&at| Some(at) != anchor).collect();
        let keys = keys_of(path);
        let key_at = |position: &u8| keys[usize::from(*position)];
        if let Some(field) = record.get("by") {
            by = positions_of(field, &keys)?;
        } else {
            by.retain(|position| !fair::is_tenant_key(record, key_at(position)));
        }
        if name.is_some() {
            // Rules that share a budget may nest its keys in different orders.
            by.sort_by_key(key_at);
        }
        let is_all = by.iter().copied().eq(0..path.len() as u8);
        let pool_tag = if name.is_none() { fair::pool_tag(record) } else { 0 };
        Ok(Self {
            name: name.map(Arc::from),
            by: (!is_all).then(|| by.into()),
            meter: meter_digest(name, rate, calendar, shadow) ^ pool_tag,
            pool_tag,
        })
    }

    /// Returns the scope for the same owners at a rate with a different period and no calendar.
    pub fn at_rate(&self, rate: &Rate, shadow: bool) -> Self {
        let meter = meter_digest(self.name.as_deref(), rate, None, shadow) ^ self.pool_tag;
        Self { meter, ..self.clone() }
    }
}

/// Returns a rule's keys, followed by the names of its [`groups`].
pub fn keys_of(path: &[Arc<Step>]) -> Vec<&str> {
    let keys = path.iter().map(|step| &*step.key).chain(groups(path).map(|(_, name)| name));
    keys.take(u8::MAX.into()).collect()
}

/// Returns the positions in `keys` (from [`keys_of`]) of the names that a field lists.
pub fn positions_of(field: &Field, keys: &[&str]) -> Result<Vec<u8>, Problem> {
    if let Some(stray) = field.texts().find(|wanted| !keys.contains(wanted)) {
        let (name, hint) = (&field.key, suggest(stray, keys.iter().copied()));
        return Err(field.origin.problem(format!(
            "`{name}` names {stray:?}, which is not a key of this rule, or a group of its regex: {hint}"
        )));
    }
    let is_wanted =
        |&position: &u8| field.texts().any(|wanted| wanted == keys[usize::from(position)]);
    Ok((0..keys.len() as u8).filter(is_wanted).collect())
}

/// Returns the named groups of a rule's regular expressions, each with its entry's position. A group is left
/// out if the rule has a key of the same name.
pub fn groups(path: &[Arc<Step>]) -> impl Iterator<Item = (usize, &str)> {
    let all = path.iter().enumerate().flat_map(|(position, step)| {
        let names = step.regex().into_iter().flat_map(|regex| regex.capture_names().flatten());
        names.map(move |name| (position, name))
    });
    all.filter(|(_, name)| path.iter().all(|step| *step.key != **name))
}

fn meter_digest(
    name: Option<&str>,
    rate: &Rate,
    calendar: Option<&Calendar>,
    shadow: bool,
) -> u128 {
    let mut identity = Identity::new(b'm');
    identity.text(name.unwrap_or_default().as_bytes());
    identity.bytes([rate.algorithm.kind() as u8, shadow.into()]);
    match calendar {
        _ if rate.algorithm.has_permits() => {}
        Some(calendar) => identity.text(calendar.to_string().as_bytes()),
        None => identity.bytes(rate.period.to_le_bytes()),
    }
    u128::from_le_bytes(identity.digest().0)
}
