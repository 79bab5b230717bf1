//! Counts each limit's decisions. Limits of one domain that have the same name are counted together.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use indexmap::IndexMap;
use parking_lot::Mutex;

use super::{
    page::{Page, label},
    top::GENERATIONS,
    top_report::TopLimit,
};
use crate::policy::{Domain, Limit, PolicySet, Rule};

/// In a policy with more names than this, a limit's series appear once it has decided a call.
const MAX_IDLE_LIMITS: usize = 1_000;

#[derive(Clone, Copy)]
pub enum LimitResult {
    /// The call fits this limit, even if another one denies it.
    Allowed,
    Denied,
    /// The call does not fit, but this limit does not stop it.
    Waived,
}

const RESULTS: [&str; 3] = ["allowed", "denied", "waived"];

/// Indexed by [`LimitResult`], and then by whether the decision was degraded.
type Table<T> = [[T; 2]; 3];

#[derive(Default)]
struct Counts {
    now: Table<AtomicU64>,
    /// The counts at each of the latest rotations, newest first. Empty while no call has been over the limit.
    earlier: Mutex<Vec<TopLimit>>,
}

impl Counts {
    fn read(&self) -> Table<u64> {
        self.now.each_ref().map(|pair| pair.each_ref().map(|count| count.load(Relaxed)))
    }

    fn over_limit(&self) -> TopLimit {
        let [_, [denied, degraded_denied], [waived, degraded_waived]] = self.read();
        let (denied, waived) = (denied + degraded_denied, waived + degraded_waived);
        TopLimit { denied, degraded_denied, waived, ..TopLimit::default() }
    }
}

pub struct LimitStats {
    by_name: IndexMap<(Arc<str>, Arc<str>), Arc<Counts>>,
    /// The index in `by_name` of each limit of each rule. A rule's start at its place in `rule_starts`.
    of_limits: Vec<u32>,
    rule_starts: Vec<u32>,
    /// By domain id, the index for the limits that callers send. These come after all the others.
    of_callers: Vec<u32>,
    named_in_policy: usize,
}

impl LimitStats {
    /// Limits that were in the `earlier` policy keep their counts.
    pub fn new(policy: &PolicySet, earlier: Option<&Self>) -> Self {
        let mut by_name = IndexMap::new();
        let mut index_of = |domain: &Arc<str>, name: &Arc<str>| {
            let entry = by_name.entry((domain.clone(), name.clone()));
            let index = entry.index() as u32;
            entry.or_insert_with_key(|key| {
                earlier.and_then(|stats| stats.by_name.get(key).cloned()).unwrap_or_default()
            });
            index
        };
        let (mut of_limits, mut rule_starts) = (Vec::new(), Vec::new());
        for rule in &policy.rules {
            rule_starts.push(of_limits.len() as u32);
            of_limits
                .extend(rule.limits.iter().map(|limit| index_of(&rule.domain, &limit.public_name)));
        }
        let named_in_policy = of_limits.iter().max().map_or(0, |&last| last as usize + 1);
        let name = Limit::CALLERS_NAME.into();
        let of_callers = policy.domains().iter().map(|own| index_of(&own.name, &name)).collect();
        Self { by_name, of_limits, rule_starts, of_callers, named_in_policy }
    }

    pub fn count(
        &self,
        (domain, rule): (&Domain, Option<&Rule>),
        limit: &Limit,
        result: LimitResult,
        is_degraded: bool,
    ) {
        let in_rule = rule.and_then(|rule| {
            let place = rule.limits.iter().position(|own| own.public_name == limit.public_name)?;
            Some(self.of_limits[self.rule_starts[rule.id] as usize + place])
        });
        let counts = &self.by_name[in_rule.unwrap_or(self.of_callers[domain.id]) as usize];
        counts.now[result as usize][usize::from(is_degraded)].fetch_add(1, Relaxed);
    }

    /// Starts a new minute for [`Self::recent`].
    pub fn rotate(&self) {
        for counts in self.by_name.values() {
            let now = counts.over_limit();
            if now.denied + now.waived > 0 {
                let mut earlier = counts.earlier.lock();
                earlier.insert(0, now);
                earlier.truncate(GENERATIONS);
            }
        }
    }

    /// Lists the limits that calls have been over, in the same minutes that the top callers cover.
    pub fn recent(&self) -> Vec<TopLimit> {
        let of_limit = |((domain, name), counts): (&(Arc<str>, Arc<str>), &Arc<Counts>)| {
            let before = counts.earlier.lock().get(GENERATIONS - 1).cloned().unwrap_or_default();
            let now = counts.over_limit();
            let (denied, waived) = (now.denied - before.denied, now.waived - before.waived);
            (denied + waived > 0).then(|| TopLimit {
                domain: domain.to_string(),
                name: name.to_string(),
                denied,
                degraded_denied: now.degraded_denied - before.degraded_denied,
                waived,
            })
        };
        self.by_name.iter().filter_map(of_limit).collect()
    }

    pub fn write(&self, page: &mut Page) -> io::Result<()> {
        let shows_idle = self.named_in_policy <= MAX_IDLE_LIMITS;
        let all =
            self.by_name.iter().enumerate().filter_map(|(index, ((domain, name), counts))| {
                let table = counts.read();
                let is_shown = shows_idle && index < self.named_in_policy || table != [[0; 2]; 3];
                is_shown.then(|| {
                    (format!("{},{}", label("domain", domain), label("name", name)), table)
                })
            });
        let series = all.flat_map(|(labels, table)| {
            let results = RESULTS.into_iter().zip(table);
            let cells = results.flat_map(|(result, [exact, degraded])| {
                [(result, false, exact), (result, true, degraded)]
            });
            cells.map(move |(result, degraded, count)| {
                (format!("{labels},result=\"{result}\",degraded=\"{degraded}\""), count)
            })
        });
        page.add("penstock_limit_decisions_total", "Decisions of each limit.", series)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::rules;

    const RULES: &str = "\
- { key: a, rate_limit: { name: both, unit: day, requests_per_unit: 1 } }
- { key: b, rate_limit: { name: both, unit: day, requests_per_unit: 1 } }";

    #[test]
    fn counts_outlast_a_rule_and_leave_the_recent_list_after_five_minutes() {
        let policy = rules(RULES);
        let stats = LimitStats::new(&policy, None);
        for (rule, is_degraded) in policy.rules.iter().zip([false, true]) {
            let place = (&policy.domains()[0], Some(rule));
            stats.count(place, &rule.limits[0], LimitResult::Denied, is_degraded);
        }
        let stats = LimitStats::new(&rules(RULES.lines().next().unwrap()), Some(&stats));
        for _ in 0..GENERATIONS {
            let figures = |limit: TopLimit| (limit.denied, limit.degraded_denied, limit.waived);
            assert_eq!(Vec::from_iter(stats.recent().into_iter().map(figures)), [(2, 1, 0)]);
            stats.rotate();
        }
        assert!(stats.recent().is_empty());
        assert_eq!(stats.by_name[0].read(), [[0, 0], [1, 1], [0, 0]]);
    }
}
