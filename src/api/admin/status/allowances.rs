//! Lists the overrides and grants in force, from this replica's copy and without asking a store.

use serde::Serialize;

use super::search::{Listed, ROWS};
use crate::{
    api::{admin::target::read_description, direct::read_entries},
    features::overrides::{Details, Grant, StoredOverride},
    limiter::Limiter,
    policy::{Entry, Naming, PolicySet, Target},
    proto::v1,
    telemetry::{shown_entries, why_inexact},
    time::{Micros, SECOND},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    id: String,
    pub domain: String,
    pub descriptor: String,
    pub name: String,
    /// Whether `descriptor` is a budget's owner.
    pub owner: bool,
    /// An override's limit, or what a grant adds.
    figure: u64,
    burst: Option<u64>,
    /// The policy's own limit. None if no rule has it any more, or if the rules that could match disagree.
    policy_limit: Option<u64>,
    /// None if it never ends.
    seconds_left: Option<u64>,
    #[serde(skip)]
    pub entries: Vec<Entry>,
}

/// Returns the list of overrides and the list of grants.
pub fn list(
    limiter: &Limiter,
    policy: &PolicySet,
    is_wanted: impl Fn(&Row) -> bool,
) -> [Listed<Row>; 2] {
    let mut lists = [Shortlist::default(), Shortlist::default()];
    for (StoredOverride { key, allowance, description }, now) in limiter.overrides.copies() {
        let v1::Override { domain, entries, name, grant, owner, .. } =
            read_description(policy, &description);
        let details = Details::of(&description);
        let ends = match grant {
            Some(_) => Grant::stored_as(allowance, &details).ends,
            None => allowance.expires,
        };
        let is_taken_back = grant.is_some() && allowance.limit == 0;
        let entries = read_entries(entries);
        let descriptor = shown_entries(&entries, |_| false);
        if now < ends && !is_taken_back {
            let seconds_left = (ends != Micros::MAX).then(|| (ends - now).div_ceil(SECOND));
            let (id, figure) = (format!("{key:032x}"), allowance.limit);
            let row = Row {
                id,
                domain,
                descriptor,
                name,
                owner: owner == Some(true),
                figure,
                burst: details.burst,
                policy_limit: None,
                seconds_left,
                entries,
            };
            if is_wanted(&row) {
                lists[usize::from(grant.is_some())].push(row);
            }
        }
    }
    lists.map(|mut list| {
        list.trim();
        let Shortlist { total, rows } = list;
        Listed { total, rows }.map(|row| Row { policy_limit: row.limit_in(policy), ..row })
    })
}

/// Keeps the first rows in sort order and counts the rest, so that a long list takes little memory.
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
        let Self { domain, entries, name, owner, .. } = self;
        if entries.iter().all(|entry| why_inexact(entry, true).is_none()) {
            let naming = if *owner { Naming::Owner } else { Naming::Either };
            let target = policy.target(domain, entries.clone(), name, naming).ok()?;
            return (!target.has_other_limits).then_some(target.limit.rate.limit);
        }
        // A value is a digest or is cut short. The real one could match any rule with these keys, so all of
        // those rules must agree.
        let targets = Target::all_with_keys(policy, domain, entries, name, *owner);
        let mut numbers = targets.map(|target| target.limit.rate.limit);
        numbers.next().filter(|&first| numbers.all(|other| other == first))
    }
}
