//! The overrides and grants in force here. They come from this replica's copy, so no store is asked.

use prost::Message;
use serde::Serialize;

use super::search::{Listed, ROWS, Search};
use crate::{
    api::direct::read_entries,
    limiter::{Grant, Limiter},
    policy::{Entry, PolicySet, Rule},
    proto::v1,
    store::StoredOverride,
    telemetry::{shown_entries, why_inexact},
    time::{Micros, SECOND},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    id: String,
    domain: String,
    descriptor: String,
    name: String,
    /// An override's limit, or what a grant adds.
    figure: u64,
    /// None if no rule has this limit any more, or a redacted value hides which.
    policy_limit: Option<u64>,
    /// None if it never ends.
    seconds_left: Option<u64>,
    #[serde(skip)]
    entries: Vec<Entry>,
}

/// Overrides, and then grants.
pub fn list(limiter: &Limiter, policy: &PolicySet, search: &Search) -> [Listed<Row>; 2] {
    let (now, mut lists) = (limiter.overrides.now(), [Shortlist::default(), Shortlist::default()]);
    for StoredOverride { key, allowance, description } in limiter.overrides.copies() {
        let v1::Override { domain, entries, name, grant, .. } =
            v1::Override::decode(&description[..]).unwrap_or_default();
        let ends =
            if grant.is_some() { Grant::stored_as(allowance).ends } else { allowance.expires };
        let is_taken_back = grant.is_some() && allowance.limit == 0;
        let entries = read_entries(entries);
        let descriptor = shown_entries(&entries, false);
        if now < ends && !is_taken_back && search.matches([&*domain, &*descriptor, &*name]) {
            let seconds_left = (ends != Micros::MAX).then(|| (ends - now).div_ceil(SECOND));
            let (id, figure) = (format!("{key:032x}"), allowance.limit);
            let row = Row {
                id,
                domain,
                descriptor,
                name,
                figure,
                policy_limit: None,
                seconds_left,
                entries,
            };
            lists[usize::from(grant.is_some())].push(row);
        }
    }
    lists.map(|mut list| {
        list.trim();
        let Shortlist { total, rows } = list;
        Listed { total, rows }.map(|row| Row { policy_limit: row.limit_in(policy), ..row })
    })
}

/// The first rows in order, of more than are worth holding at once.
#[derive(Default)]
struct Shortlist {
    total: usize,
    rows: Vec<Row>,
}

impl Shortlist {
    fn push(&mut self, row: Row) {
        self.total += 1;
        self.rows.push(row);
        if self.rows.len() > 8 * ROWS {
            self.trim();
        }
    }

    fn trim(&mut self) {
        self.rows.sort_unstable_by(|a, b| a.order().cmp(&b.order()));
        self.rows.truncate(ROWS);
    }
}

impl Row {
    fn order(&self) -> [&str; 4] {
        [&self.domain, &self.descriptor, &self.name, &self.id]
    }

    fn limit_in(&self, policy: &PolicySet) -> Option<u64> {
        let number = |rule: &Rule| {
            Some(rule.limits.iter().find(|own| *own.public_name == self.name)?.rate.limit)
        };
        let found = policy.find(policy.domain(self.domain.as_bytes())?, &self.entries);
        if !self.entries.iter().any(|entry| why_inexact(entry, policy.is_secret(entry)).is_some()) {
            return number(found?);
        }
        // The real value could match any redacting rule with these keys, so they must all agree.
        let keys = || self.entries.iter().map(|entry| &entry.key[..]);
        let may_match = |rule: &&Rule| {
            rule.redact
                && *rule.domain == self.domain
                && rule.path.iter().map(|step| step.key.as_bytes()).eq(keys())
        };
        let mut numbers = policy.rules.iter().filter(may_match).filter_map(number);
        numbers.next().filter(|&first| numbers.all(|other| other == first))
    }
}
