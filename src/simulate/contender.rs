//! One policy in a simulation, and what it has done.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::{
    Aside, CALLERS_SHOWN, CALLERS_TRACKED, SWEEP_EVERY,
    bursts::{Admission, Bursts},
};
use crate::{
    limiter::{Applied, Limiter, Request, Rules},
    policy::{Entry, PolicySet},
    telemetry::{Tally, Who, heaviest, write_entries},
    time::{Clock, Micros, SECOND, format_span},
};

pub struct Contender {
    name: String,
    limiter: Arc<Limiter>,
    rules: Arc<Rules>,
    clock: Clock,
    by_rule: Vec<RuleOutcome>,
    totals: [u64; 3],
    first_unmatched: Option<String>,
    bursts: Aside<Bursts, Admission>,
    denied: Tally,
    until_sweep: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub name: String,
    pub admitted: u64,
    pub denied: u64,
    /// Descriptors.
    pub unmatched: u64,
    /// One of them, and why.
    pub first_unmatched: Option<String>,
    pub rules: Vec<RuleOutcome>,
    pub hardest_hit: Vec<Caller>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleOutcome {
    pub domain: String,
    pub rule: String,
    pub admitted: u64,
    /// By this rule. A call that only another rule denies counts in neither.
    pub denied: u64,
    pub shadow_denied: u64,
    pub delayed: u64,
    pub longest_delay_seconds: f64,
    /// The most cost that one budget of the rule's first limit let through in any `per`.
    pub worst_burst: u64,
    pub per: String,
}

#[derive(Serialize)]
pub struct Caller {
    pub domain: String,
    pub descriptor: String,
    pub calls: u64,
}

impl Contender {
    pub fn new(name: impl Into<String>, policy: PolicySet) -> Result<Self> {
        let (by_rule, clock) = (vec![RuleOutcome::default(); policy.rules.len()], Clock::manual());
        let limiter = Limiter::offline(policy, clock.clone())?;
        Ok(Self {
            name: name.into(),
            rules: limiter.shared.rules(),
            limiter,
            clock,
            bursts: Aside::new(Bursts::new(by_rule.len()), Bursts::add),
            by_rule,
            totals: [0; 3],
            first_unmatched: None,
            denied: Tally::new(CALLERS_TRACKED),
            until_sweep: SWEEP_EVERY,
        })
    }

    pub(super) fn is_secret(&self, entry: &Entry) -> bool {
        self.rules.policy.is_secret(entry)
    }

    /// The call's delay, if it is admitted.
    pub(super) fn decide(&mut self, at: Micros, request: &Request) -> Option<Micros> {
        self.clock.set(at);
        self.sweep();
        let (decision, call) = self.limiter.decide_in_memory(&self.rules, request);
        self.totals[usize::from(!decision.allowed)] += 1;
        for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            let Some(rule) = matched.rule else {
                self.totals[2] += 1;
                self.first_unmatched.get_or_insert_with(|| {
                    let (policy, mut text) = (&self.rules.policy, String::new());
                    write_entries(&mut text, &asked.entries, |entry| policy.is_secret(entry));
                    format!(
                        "{text}: {}",
                        policy.trail(&request.domain, &asked.entries).miss.unwrap_or_default()
                    )
                });
                continue;
            };
            let (own, limits) = (&mut self.by_rule[rule.id], decision.limits_of(matched));
            own.shadow_denied +=
                u64::from(limits.iter().any(|one| !one.enforced && !one.reading.fits));
            if !decision.allowed {
                if limits.iter().any(Applied::denies) {
                    own.denied += 1;
                    self.denied.add(
                        Who { domain: &request.domain, entries: &asked.entries },
                        [1, 0],
                        |_| rule.redact,
                    );
                }
                continue;
            }
            own.admitted += 1;
            own.delayed += u64::from(decision.delay > 0);
            own.longest_delay_seconds =
                own.longest_delay_seconds.max(decision.delay as f64 / SECOND as f64);
            if let Some(first) = limits.first().filter(|first| first.cost > 0 && !first.refund) {
                self.bursts.push(Admission {
                    rule: rule.id,
                    budget: call.keys[matched.limits.start],
                    period: first.limit.rate.period,
                    at,
                    delay: decision.delay,
                    cost: first.cost,
                });
            }
        }
        decision.allowed.then_some(decision.delay)
    }

    fn sweep(&mut self) {
        self.until_sweep -= 1;
        if self.until_sweep == 0 {
            let memory = &self.limiter.shared.memory;
            memory.sweep();
            self.until_sweep = SWEEP_EVERY.max(memory.keys());
        }
    }

    pub(super) fn finish(self) -> Outcome {
        let worst_bursts = self.bursts.finish().worst;
        let met = self
            .rules
            .policy
            .rules
            .iter()
            .zip(self.by_rule)
            .filter(|(_, own)| own.admitted + own.denied > 0);
        let named = met.map(|(rule, own)| RuleOutcome {
            domain: rule.domain.to_string(),
            rule: rule.label.to_string(),
            worst_burst: worst_bursts[rule.id],
            per: rule
                .limits
                .first()
                .map(|limit| format_span(limit.rate.period))
                .unwrap_or_default(),
            ..own
        });
        let hardest =
            heaviest(self.denied.iter().cloned(), CALLERS_SHOWN, |counts| counts[0]).into_iter();
        let hardest_hit = hardest.map(|one| Caller {
            domain: one.domain,
            descriptor: one.descriptor,
            calls: one.counts[0],
        });
        let [admitted, denied, unmatched] = self.totals;
        Outcome {
            name: self.name,
            admitted,
            denied,
            unmatched,
            first_unmatched: self.first_unmatched,
            rules: named.collect(),
            hardest_hit: hardest_hit.collect(),
        }
    }
}
