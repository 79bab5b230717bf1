//! The ranked lists of callers and limits, for one replica or merged from several.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap, ops::AddAssign};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::heavy_hitters::{Counted, heaviest};
use crate::time::Micros;

pub type TopCaller = Counted<CallerCounts>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallerCounts {
    pub calls: u64,
    /// In [`List::Waived`], the calls that were over a limit.
    pub denied: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<Standing>,
    /// Only [`List::Denied`] has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_denial: Option<LastDenial>,
}

/// A caller's latest denied call, and the answer that it got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LastDenial {
    pub at: Micros,
    /// The limit that denied it.
    pub name: String,
    /// As in the denial log.
    pub reason: Cow<'static, str>,
    pub cost: u64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub amounts: BTreeMap<String, u64>,
    /// What the call would have cost that limit.
    pub charge: u64,
    /// None if the budget was not read.
    pub remaining: Option<u64>,
    /// None if no wait would admit the call.
    pub retry_after: Option<Micros>,
    /// The call came with a limit of its own, which an explanation cannot include.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_own_limit: bool,
}

/// How many calls have been over one limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TopLimit {
    pub domain: String,
    pub name: String,
    pub denied: u64,
    /// The part of `denied` that was decided without the store.
    pub degraded_denied: u64,
    pub waived: u64,
}

/// A budget that is nearly spent, with the descriptor of its latest call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NearQuota {
    pub domain: String,
    pub name: String,
    /// Tells the limit's budgets apart.
    pub budget: String,
    pub descriptor: String,
    pub used: u64,
    pub limit: u64,
    pub full_at: Micros,
    pub read_at: Micros,
    /// Rules with different limits share the budget, and it has been charged since the call that found `limit`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_have_other_limit: bool,
}

/// A caller's block and fair share, as of `at`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Standing {
    pub at: Micros,
    pub blocked_until: Micros,
    /// The cost per period that a fair bucket limited the caller to, if it did.
    pub share: Option<u64>,
}

impl AddAssign for CallerCounts {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.denied = self.denied.saturating_add(other.denied);
        if other.standing > self.standing {
            self.standing = other.standing;
        }
        let time = |denial: &Option<LastDenial>| denial.as_ref().map(|denial| denial.at);
        if time(&other.last_denial) >= time(&self.last_denial) {
            self.last_denial = other.last_denial;
        }
    }
}

#[derive(Clone, Copy)]
pub enum List {
    /// Over a limit, and refused.
    Denied,
    /// Over a limit but allowed anyway: the limit is a shadow, or one quota of several.
    Waived,
    Busiest,
    Unmatched,
    /// Callers of a fair pool.
    Tenants,
}

pub const LISTS: usize = 5;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TopReport {
    pub replicas: usize,
    /// The longest time that the counts cover. The oldest minute is dropped each minute.
    pub window_seconds: u64,
    pub denied: Vec<TopCaller>,
    pub waived: Vec<TopCaller>,
    pub busiest: Vec<TopCaller>,
    pub unmatched: Vec<TopCaller>,
    pub blocked: Vec<TopCaller>,
    pub tenants: Vec<TopCaller>,
    pub limits: Vec<TopLimit>,
    /// This list and `blocked` are not bound to the window.
    pub near_quota: Vec<NearQuota>,
    /// Whether `blocked` had no room for some callers.
    pub omits_blocked: bool,
    pub omits_near_quota: bool,
}

impl TopReport {
    /// Returns the lists of callers in the order of [`List`], and then `blocked`.
    pub fn lists(&mut self) -> [&mut Vec<TopCaller>; LISTS + 1] {
        let Self { denied, waived, busiest, unmatched, blocked, tenants, .. } = self;
        [denied, waived, busiest, unmatched, tenants, blocked]
    }

    pub fn keep_domains(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.lists().into_iter().for_each(|list| list.retain(|caller| is_kept(&caller.domain)));
        self.limits.retain(|limit| is_kept(&limit.domain));
        self.near_quota.retain(|budget| is_kept(&budget.domain));
    }

    pub fn truncated(mut self, most: usize) -> Self {
        self.omits_blocked |= self.blocked.len() > most;
        self.omits_near_quota |= self.near_quota.len() > most;
        self.lists().into_iter().for_each(|list| list.truncate(most));
        self.limits.truncate(most);
        self.near_quota.truncate(most);
        self
    }

    /// One report from those of several replicas.
    pub fn merge(reports: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for mut report in reports {
            all.replicas += report.replicas;
            all.window_seconds = all.window_seconds.max(report.window_seconds);
            all.lists().into_iter().zip(report.lists()).for_each(|(sum, list)| sum.append(list));
            all.limits.append(&mut report.limits);
            all.near_quota.append(&mut report.near_quota);
            all.omits_blocked |= report.omits_blocked;
            all.omits_near_quota |= report.omits_near_quota;
        }
        all.ranked()
    }

    /// Merges each list's rows for the same caller, and sorts the heaviest first.
    pub fn ranked(self) -> Self {
        let by_calls = |list| heaviest(list, usize::MAX, |counts: &CallerCounts| counts.calls);
        let busiest = by_calls(self.busiest);
        let calls: HashMap<_, _> = busiest
            .iter()
            .map(|caller| ((&caller.domain, &caller.descriptor), caller.counts.calls))
            .collect();
        // These two lists count only denials, so a caller's total calls come from `busiest`, if it is there.
        let by_denials = |list| {
            let mut ranked = heaviest(list, usize::MAX, |counts: &CallerCounts| counts.denied);
            for Counted { domain, descriptor, counts } in &mut ranked {
                let all_calls = calls.get(&(&*domain, &*descriptor)).copied();
                counts.calls = counts.calls.max(all_calls.unwrap_or(0));
            }
            ranked
        };
        let (denied, waived) = (by_denials(self.denied), by_denials(self.waived));
        Self {
            denied,
            waived,
            busiest,
            unmatched: by_calls(self.unmatched),
            blocked: by_calls(self.blocked),
            tenants: by_calls(self.tenants),
            limits: most_exceeded_first(self.limits),
            near_quota: fullest_first(self.near_quota),
            ..self
        }
    }
}

fn most_exceeded_first(mut limits: Vec<TopLimit>) -> Vec<TopLimit> {
    limits.sort_by(|a, b| (&a.domain, &a.name).cmp(&(&b.domain, &b.name)));
    limits.dedup_by(|other, sum| {
        let is_same = (&other.domain, &other.name) == (&sum.domain, &sum.name);
        if is_same {
            sum.denied = sum.denied.saturating_add(other.denied);
            sum.degraded_denied = sum.degraded_denied.saturating_add(other.degraded_denied);
            sum.waived = sum.waived.saturating_add(other.waived);
        }
        is_same
    });
    limits.sort_by_key(|limit| Reverse((limit.denied, limit.waived)));
    limits
}

/// Keeps the latest reading of each budget, but prefers one that is sure of the limit. The unsure ones come last.
fn fullest_first(mut budgets: Vec<NearQuota>) -> Vec<NearQuota> {
    budgets.sort_by_cached_key(|own| {
        (own.budget.clone(), own.may_have_other_limit, Reverse(own.read_at))
    });
    budgets.dedup_by(|a, b| a.budget == b.budget);
    let share = |budget: &NearQuota| budget.used as f64 / budget.limit as f64;
    budgets.sort_by(|a, b| {
        a.may_have_other_limit.cmp(&b.may_have_other_limit).then(share(b).total_cmp(&share(a)))
    });
    budgets
}
