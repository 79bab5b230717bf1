//! The ranked lists of top callers, for one replica or merged from several.

use std::ops::AddAssign;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::heavy_hitters::{Counted, heaviest};
use crate::time::Micros;

pub type TopCaller = Counted<CallerCounts>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallerCounts {
    pub calls: u64,
    /// In [`List::Waived`], the calls that were over a limit.
    pub denied: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<Standing>,
}

/// A caller's block and fair share, as of its latest call.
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
    Blocked,
    /// Callers of a fair pool.
    Tenants,
}

pub const LISTS: usize = 6;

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
}

impl TopReport {
    /// Returns the lists in the order of [`List`].
    pub fn lists(&mut self) -> [&mut Vec<TopCaller>; LISTS] {
        let Self { denied, waived, busiest, unmatched, blocked, tenants, .. } = self;
        [denied, waived, busiest, unmatched, blocked, tenants]
    }

    pub fn keep_domains(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.lists().into_iter().for_each(|list| list.retain(|caller| is_kept(&caller.domain)));
    }

    pub fn truncated(mut self, most: usize) -> Self {
        self.lists().into_iter().for_each(|list| list.truncate(most));
        self
    }

    /// One report from those of several replicas.
    pub fn merge(reports: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for mut report in reports {
            all.replicas += report.replicas;
            all.window_seconds = all.window_seconds.max(report.window_seconds);
            all.lists().into_iter().zip(report.lists()).for_each(|(sum, list)| sum.append(list));
        }
        all.ranked()
    }

    /// Merges each list's rows for the same caller, and sorts the heaviest first.
    pub(super) fn ranked(self) -> Self {
        let by_calls = |list| heaviest(list, usize::MAX, |counts: CallerCounts| counts.calls);
        let busiest = by_calls(self.busiest);
        let calls: HashMap<_, _> = busiest
            .iter()
            .map(|caller| ((&caller.domain, &caller.descriptor), caller.counts.calls))
            .collect();
        // These two lists count only denials, so a caller's total calls come from `busiest`, if it is there.
        let by_denials = |list| {
            let mut ranked = heaviest(list, usize::MAX, |counts: CallerCounts| counts.denied);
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
            ..self
        }
    }
}
