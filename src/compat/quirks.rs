//! Where the Go service decides otherwise: its keys, its months and its switches.

use std::{any::Any, num::NonZeroU16, sync::Arc};

use anyhow::Result;

use super::{Environment, stats::Stats};
use crate::{
    algorithm::Action,
    limiter::{Decision, Matched, Quirks, Request},
    policy::{BudgetKey, Calendar, Entry, Limit, PolicySet},
    store::{Alias, Call},
    time::{Clock, Micros, SECOND},
};

pub struct GoQuirks {
    /// `CACHE_KEY_PREFIX`, unless the Go service's keys are turned off.
    key_prefix: Option<String>,
    has_per_second_store: bool,
    calendar_month: Option<Calendar>,
    stops_increment: bool,
    all_quota: bool,
    clock: Clock,
    stats: Arc<Stats>,
}

impl GoQuirks {
    pub fn new(env: &Environment, stats: Arc<Stats>, stores: usize) -> Result<Self> {
        let classic_keys = env.flag_or("PENSTOCK_CLASSIC_KEYS", true)? && stores > 0;
        let calendar_month = env.flag("USE_CALENDAR_MONTH_RATE_LIMIT")?;
        Ok(Self {
            key_prefix: classic_keys.then(|| env.text("CACHE_KEY_PREFIX", "")),
            has_per_second_store: stores > 1,
            calendar_month: Calendar::parse("month in UTC").filter(|_| calendar_month),
            stops_increment: env.flag("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")?,
            all_quota: env.flag("QUOTA_MODE")?,
            clock: Clock::anchored(),
            stats,
        })
    }

    fn plan_classic(
        &self,
        call: &mut Call,
        index: usize,
        name: impl FnOnce(&str, Micros) -> Option<Vec<u8>>,
    ) {
        let (terms, now) = (&mut call.checks[index].terms, self.clock.now());
        let mut window = now - now % terms.period..now - now % terms.period + terms.period;
        if let Some(month) =
            self.calendar_month.as_ref().filter(|month| month.period() == terms.period)
        {
            (terms.edges, window) = (month.edges(now), month.window(now));
        }
        if self.stops_increment && terms.action == Action::ChargeAlways {
            terms.action = Action::ChargeOverrun;
        }
        let store = u8::from(self.has_per_second_store && terms.period == SECOND);
        if let Some(name) = self.key_prefix.as_ref().and_then(|prefix| name(prefix, window.start)) {
            call.rename(index, Alias { name: name.into(), end: window.end });
        }
        call.keys[index] = BudgetKey { store, ..call.keys[index] };
    }

    fn plan_quotas(&self, request: &Request, decision: &Decision, call: &mut Call) {
        // A descriptor with no limit counts as a quota that passed, so the call passes.
        let one_passes =
            decision.descriptors.iter().any(|one| one.limits.is_empty() && !one.unlimited);
        for ((number, matched), asked) in (1..).zip(&decision.descriptors).zip(&request.descriptors)
        {
            for check in call.checks[matched.limits.clone()].iter_mut().filter(|_| !asked.refund) {
                check.quota = NonZeroU16::new(number);
                check.terms.shadow |= one_passes;
            }
        }
    }
}

impl Quirks for GoQuirks {
    fn loaded(&self, policy: &PolicySet) -> Box<dyn Any + Send + Sync> {
        Box::new(self.stats.of_policy(policy))
    }

    fn refused(&self) {
        self.stats.refused_policy();
    }

    fn plan(&self, request: &Request, decision: &Decision, call: &mut Call) {
        for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            for index in matched.limits.clone() {
                let limit = &decision.limits[index].limit;
                if limit.is_classic() && limit.hold.is_none() {
                    self.plan_classic(call, index, |prefix, start| {
                        is_shared_with_go(limit, matched).then(|| {
                            let patterns = matched.rule.filter(|_| asked.rate.is_none());
                            key_name(prefix, &request.domain, &asked.entries, patterns, start)
                        })
                    });
                }
            }
        }
        if self.all_quota {
            self.plan_quotas(request, decision, call);
        }
    }
}

/// The Go service's keys tell neither limits nor named budgets apart, and it loads no such rule.
fn is_shared_with_go(limit: &Limit, matched: &Matched) -> bool {
    matched.limits.len() == 1 && limit.has_plain_budget()
}

fn key_name(
    prefix: &str,
    domain: &[u8],
    entries: &[Entry],
    rule: Option<&crate::policy::Rule>,
    start: Micros,
) -> Vec<u8> {
    let mut name = Vec::with_capacity(96);
    name.extend_from_slice(prefix.as_bytes());
    name.extend_from_slice(domain);
    for (position, entry) in entries.iter().enumerate() {
        let pattern = rule.and_then(|rule| rule.path[position].shared_pattern());
        for part in [&b"_"[..], &entry.key, b"_", pattern.map_or(&entry.value[..], str::as_bytes)] {
            name.extend_from_slice(part);
        }
    }
    name.push(b'_');
    name.extend_from_slice(itoa::Buffer::new().format(start / SECOND).as_bytes());
    name
}
