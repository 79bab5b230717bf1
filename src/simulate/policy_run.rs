//! Runs one policy in a simulation, and collects its results.

use std::{collections::BTreeMap, ptr, sync::Arc};

use anyhow::Result;
use serde::Serialize;

use super::{
    Arrival, CALLERS_SHOWN, CALLERS_TRACKED, EXPIRY_EVERY, Stage,
    amounts::{GivenAmounts, MissingAmounts},
    bursts::{Admission, Bursts},
    comparison::Denial,
    tenants::{TenantCall, TenantOutcome, Tenants},
    timeline::Timeline,
};
use crate::{
    features::adaptive::{self, Sample},
    limiter::{Applied, Decision, Limiter, Rules},
    policy::{Entry, PolicySet},
    store::{Call, Item},
    telemetry::{Caller, HeavyHitters, heaviest, write_entries},
    time::{Clock, Micros, SECOND, format_span},
};

pub struct PolicyRun {
    name: String,
    limiter: Arc<Limiter>,
    rules: Arc<Rules>,
    clock: Clock,
    /// By rule id.
    by_rule: Vec<RuleOutcome>,
    admitted: u64,
    denied: u64,
    unmatched: u64,
    first_unmatched: Option<String>,
    given_amounts: GivenAmounts,
    bursts: Stage<Bursts, Admission>,
    denied_callers: HeavyHitters<u64>,
    tenants: Tenants,
    until_expiry: usize,
    /// The pending calls that free permits, keyed by when each is due and then by order of admission.
    settles: BTreeMap<(Micros, u64), Call>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub name: String,
    pub admitted: u64,
    pub denied: u64,
    /// Descriptors that matched no rule.
    pub unmatched: u64,
    /// The first of them, and why it did not match.
    pub first_unmatched: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_amounts: Vec<MissingAmounts>,
    pub rules: Vec<RuleOutcome>,
    pub hardest_hit: Vec<CallerCalls>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tenants: Vec<TenantOutcome>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleOutcome {
    pub domain: String,
    pub rule: String,
    pub admitted: u64,
    /// Denied by this rule. A call that only another rule denies is neither admitted nor denied here.
    pub denied: u64,
    pub shadow_denied: u64,
    pub delayed: u64,
    pub longest_delay_seconds: f64,
    /// The most cost that one budget of the rule's first limit let through in any `per`.
    pub worst_burst: u64,
    pub per: String,
}

#[derive(Serialize)]
pub struct CallerCalls {
    pub domain: String,
    pub descriptor: String,
    pub calls: u64,
}

impl PolicyRun {
    pub fn new(name: impl Into<String>, policy: PolicySet) -> Result<Self> {
        let by_rule = vec![RuleOutcome::default(); policy.rules.len()];
        let clock = Clock::manual();
        let limiter = Limiter::offline(policy, clock.clone())?;
        Ok(Self {
            name: name.into(),
            rules: limiter.shared.rules(),
            limiter,
            clock,
            bursts: Stage::new(Bursts::new(by_rule.len()), Bursts::add),
            by_rule,
            admitted: 0,
            denied: 0,
            unmatched: 0,
            first_unmatched: None,
            given_amounts: GivenAmounts::default(),
            denied_callers: HeavyHitters::new(CALLERS_TRACKED),
            tenants: Tenants::default(),
            until_expiry: EXPIRY_EVERY,
            settles: BTreeMap::new(),
        })
    }

    /// Whether any limit counts permits, so that the durations of calls matter.
    pub fn has_permits(&self) -> bool {
        let mut limits = self.rules.policy.rules.iter().flat_map(|rule| &*rule.limits);
        limits.any(|limit| limit.rate.algorithm.kind().has_permits())
    }

    pub(super) fn is_secret(&self, domain: &[u8], key: &[u8]) -> bool {
        self.rules.policy.is_secret(domain, key)
    }

    /// Returns the entry as this policy normalizes it, or `None` if the policy gives its key no type.
    pub(super) fn normalized(&self, domain: &[u8], entry: &Entry) -> Option<Entry> {
        let keys = self.rules.policy.keys_of(domain)?;
        keys.type_of(&entry.key).map(|_| keys.normalized(entry).unwrap_or_else(|| entry.clone()))
    }

    /// Decides a call, and returns its delay if it is admitted. Its tenants are plotted on `timeline`.
    pub(super) fn decide(
        &mut self,
        arrival: &Arrival,
        mut timeline: Option<&mut Timeline>,
    ) -> Result<Micros, Denial> {
        let Arrival { at, duration, ref request } = *arrival;
        while let Some(due) = self.settles.first_entry().filter(|first| first.key().0 <= at) {
            self.clock.set(due.key().0);
            self.limiter.shared.catalog.memory.decide_now(&due.remove());
        }
        self.clock.set(at);
        self.remove_expired();
        let request = &*request.normalized(&self.rules.policy);
        let (decision, call) = self.limiter.decide_in_memory(&self.rules, request);
        self.admitted += u64::from(decision.allowed);
        self.denied += u64::from(!decision.allowed);
        if let Some(span) = duration.map(|duration| decision.delay + duration)
            && let Some(settle) = freeing_permits(&decision, &call, span)
        {
            self.settles.insert((at + span, self.admitted), settle);
        }
        let matches = request.descriptors.iter().zip(&decision.descriptors);
        let parts = matches
            .flat_map(|(descriptor, matched)| matched.parts().map(move |part| (descriptor, part)));
        for (descriptor, (rule, range)) in parts {
            let Some(rule) = rule else {
                self.unmatched += 1;
                self.first_unmatched.get_or_insert_with(|| {
                    let policy = &self.rules.policy;
                    let mut text = String::new();
                    write_entries(&mut text, &descriptor.entries, |key| {
                        policy.is_secret(&request.domain, key)
                    });
                    format!(
                        "{text}: {}",
                        policy.trail(&request.domain, &descriptor.entries).miss.unwrap_or_default()
                    )
                });
                continue;
            };
            let outcome = &mut self.by_rule[rule.id];
            let limits = &decision.limits[range.clone()];
            for (item, applied) in call.items[range.clone()].iter().zip(limits) {
                self.given_amounts.add(request, applied);
                if let Some(tenant) = item.features.tenant().filter(|_| !applied.refund) {
                    let is_admitted = decision.allowed;
                    let tenant_call =
                        TenantCall { at, tenant, rule, descriptor, applied, is_admitted };
                    self.tenants.add(&tenant_call, timeline.as_deref_mut());
                }
            }
            outcome.shadow_denied +=
                u64::from(limits.iter().any(|limit| !limit.enforced && !limit.reading.fits));
            if !decision.allowed {
                if limits.iter().any(Applied::denies) {
                    outcome.denied += 1;
                    self.denied_callers.add(
                        Caller { domain: &request.domain, entries: &descriptor.entries },
                        1,
                        |key| rule.secrets.covers(key),
                    );
                }
                continue;
            }
            outcome.admitted += 1;
            outcome.delayed += u64::from(decision.delay > 0);
            outcome.longest_delay_seconds =
                outcome.longest_delay_seconds.max(decision.delay as f64 / SECOND as f64);
            if let Some(first) = limits.first().filter(|first| first.cost > 0 && !first.refund) {
                self.bursts.push(Admission {
                    rule: rule.id,
                    budget: call.items[range.start].key,
                    period: first.limit.rate.period,
                    at,
                    delay: decision.delay,
                    cost: first.cost,
                });
            }
        }
        if decision.allowed {
            return Ok(decision.delay);
        }
        let denying = decision.denying_limit();
        let position =
            decision.limits.iter().position(|own| denying.is_some_and(|limit| ptr::eq(own, limit)));
        Err(Denial {
            descriptor: position.map_or(0, |position| decision.descriptor_of(position)),
            limit: denying.map(|applied| applied.limit.public_name.clone()).unwrap_or_default(),
        })
    }

    fn remove_expired(&mut self) {
        self.until_expiry -= 1;
        if self.until_expiry == 0 {
            let memory = &self.limiter.shared.catalog.memory;
            memory.remove_expired();
            self.until_expiry = EXPIRY_EVERY.max(memory.keys());
        }
    }

    pub(super) fn finish(self, span: Micros) -> Outcome {
        let worst_bursts = self.bursts.finish().worst;
        let used = self
            .rules
            .policy
            .rules
            .iter()
            .zip(self.by_rule)
            .filter(|(_, outcome)| outcome.admitted + outcome.denied > 0);
        let named = used.map(|(rule, outcome)| RuleOutcome {
            domain: rule.domain.to_string(),
            rule: rule.label.to_string(),
            worst_burst: worst_bursts[rule.id],
            per: rule
                .limits
                .first()
                .map(|limit| format_span(limit.rate.period))
                .unwrap_or_default(),
            ..outcome
        });
        let hardest = heaviest(self.denied_callers.iter().cloned(), CALLERS_SHOWN, |calls| *calls)
            .into_iter();
        let hardest_hit = hardest.map(|caller| CallerCalls {
            domain: caller.domain,
            descriptor: caller.descriptor,
            calls: caller.counts,
        });

        Outcome {
            name: self.name,
            admitted: self.admitted,
            denied: self.denied,
            unmatched: self.unmatched,
            first_unmatched: self.first_unmatched,
            missing_amounts: self.given_amounts.missing(),
            rules: named.collect(),
            hardest_hit: hardest_hit.collect(),
            tenants: self.tenants.finish(span),
        }
    }
}

/// Returns the store call that frees this call's permits after `span`. None if it holds none by then.
fn freeing_permits(decision: &Decision, call: &Call, span: Micros) -> Option<Call> {
    let held = call.items.iter().zip(&decision.limits).filter(|(item, applied)| {
        item.params().kind.has_permits() && applied.reading.charged && Some(span) < applied.hold()
    });
    let settle = |(item, applied): (&Item, &Applied)| {
        let (slots, used) = (applied.limit.rate.limit, applied.reading.used);
        let sample = Sample { is_overloaded: false, latency: span, slots, used };
        adaptive::with_sample(item.to_refund(), Some(sample))
    };
    Some(Call::of(held.map(settle))).filter(|call| !call.items.is_empty())
}
