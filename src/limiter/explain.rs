//! What a call would meet, and why. It charges nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Applied, Descriptor, Limiter, Matched, Request, Rules, plan::plan};
use crate::{
    algorithm::{self, Action, Reading, Wait, fair},
    policy::{Entry, PolicySet},
    store::{Call, Item},
    telemetry::{shown, why_inexact, write_entries},
    time::{Micros, SECOND},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Explanation {
    /// None unless the budgets that decide it could be read.
    pub allowed: Option<bool>,
    /// As in a check's answer, so None also if the cost can never fit.
    pub retry_after: Option<String>,
    /// The limit that denies longest.
    pub denied_by: Option<String>,
    /// Only `--shadow` lets the call pass.
    pub waived: bool,
    pub descriptors: Vec<Explained>,
}

#[derive(Serialize, Deserialize)]
pub struct Explained {
    pub descriptor: String,
    pub levels: Vec<LevelMatch>,
    pub rule: Option<String>,
    /// Why no limit applies, if none does.
    pub reason: Option<String>,
    pub limits: Vec<ExplainedLimit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub advice: Vec<String>,
    /// Why this is likely not the caller that was meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inexact: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct LevelMatch {
    pub entry: String,
    pub rule: String,
    pub at: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainedLimit {
    pub name: String,
    pub algorithm: String,
    pub words: String,
    pub overridden: bool,
    /// What this call would pay.
    #[serde(default)]
    pub cost: u64,
    #[serde(default)]
    pub shadow: bool,
    /// The part of the limit that grants have added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted: Option<u64>,
    /// The rest is known only to a running server.
    pub state: Option<BudgetState>,
    pub store_error: Option<String>,
    pub redis_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetState {
    pub limit: u64,
    #[serde(default)]
    pub used: u64,
    pub remaining: u64,
    pub reset_seconds: f64,
    /// Whether the call fits this limit.
    pub allowed: Option<bool>,
    pub retry_after: Option<String>,
    /// Left out unless the owner is blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_seconds: Option<f64>,
    /// Under `adaptive`, the most that `limit` can rise to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<u64>,
    /// Under `fair`, the cost in each period that the tenant is held to. Left out while it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub over_share: bool,
}

impl Limiter {
    /// `with_state` also reads each budget.
    pub async fn explain(&self, rules: &Rules, given: &Request, with_state: bool) -> Explanation {
        let request = &*given.normalized(&rules.policy);
        let (decision, call) = plan(self, rules, request);
        let (mut descriptors, mut readings) = (Vec::new(), Vec::new());
        for (place, matched) in decision.descriptors.iter().enumerate() {
            let mut explained = trace(&rules.policy, request, &request.descriptors[place], matched);
            let redacts = matched.rule.is_some_and(|rule| rule.redact);
            let inexact =
                |entry: &Entry| why_inexact(entry, redacts || rules.policy.is_secret(entry));
            explained.inexact = given.descriptors[place].entries.iter().find_map(inexact);
            for index in matched.limits.clone() {
                let (item, applied) = (&call.items[index], &decision.limits[index]);
                let mut limit = describe(applied);
                if with_state {
                    let reading = self.read_state(item, applied, &mut limit).await;
                    explained.advice.extend(reading.and_then(|own| caveat(item, &own)));
                    readings.push(reading);
                }
                explained.limits.push(limit);
            }
            if decision.limits_of(matched).iter().any(Applied::has_unreadable_anchor) {
                explained
                    .advice
                    .push("the anchor is no date or time, so the plain calendar is used".into());
            }
            descriptors.push(explained);
        }
        let has_verdict = with_state && rules.loaded_at.is_some();
        let verdict = has_verdict.then(|| self.verdict(&call, &decision.limits, &readings));
        Explanation { descriptors, ..verdict.unwrap_or_default() }
    }

    /// A denial stands even if another of the call's budgets could not be read.
    fn verdict(
        &self,
        call: &Call,
        limits: &[Applied],
        readings: &[Option<Reading>],
    ) -> Explanation {
        let known = || readings.iter().map(|reading| reading.as_ref().unwrap_or(&Reading::FITS));
        let judged = || call.items.iter().map(|item| &item.check).zip(known());
        let fits = algorithm::admits(judged());
        let is_unsure =
            limits.iter().zip(readings).any(|(own, read)| own.enforced && read.is_none());
        if fits && is_unsure && !self.shared.settings.shadow {
            return Explanation::default();
        }
        let allowed = fits || self.shared.settings.shadow;
        let denying = limits.iter().zip(known()).filter(|(own, read)| own.enforced && !read.fits);
        let longest = denying.rev().max_by_key(|(_, reading)| reading.retry).filter(|_| !fits);
        Explanation {
            allowed: Some(allowed),
            retry_after: wait(if allowed { Wait::NONE } else { algorithm::retry_time(judged()) }),
            denied_by: longest.map(|(own, _)| own.limit.public_name.to_string()),
            waived: allowed && !fits,
            descriptors: Vec::new(),
        }
    }

    async fn read_state(
        &self,
        item: &Item,
        applied: &Applied<'_>,
        limit: &mut ExplainedLimit,
    ) -> Option<Reading> {
        limit.redis_key = self.chain.stores.of(item).name_of(item);
        let read = self.chain.read(item).await;
        let mut reading =
            read.inspect_err(|cause| limit.store_error = Some(cause.to_string())).ok()?;
        self.shared.adaptive_limits.learn(item, &reading);
        if item.terms().action == Action::Refund {
            (reading.fits, reading.retry) = (true, Wait::NONE);
        }
        let Reading { used, remaining, reset, blocked_for, adapted_limit, .. } = reading;
        let quota = applied.limit.rate.quota();
        let seconds = |span: Micros| span as f64 / SECOND as f64;
        limit.state = Some(BudgetState {
            limit: adapted_limit.map_or(quota, |limit| limit.get().into()),
            ceiling: adapted_limit.map(|_| quota),
            share: item.tenant().and_then(|own| fair::share_of(item.terms(), used, own.weight)),
            over_share: reading.is_over_share,
            used,
            remaining,
            reset_seconds: seconds(reset),
            allowed: Some(reading.fits),
            retry_after: wait(reading.retry),
            blocked_seconds: (blocked_for > 0).then(|| seconds(blocked_for)),
        });
        Some(reading)
    }
}

/// A duration as proto3's JSON has it.
fn wait(wait: Wait) -> Option<String> {
    let Wait::For(span) = wait else { return None };
    prost_types::Duration::try_from(Duration::from_micros(span)).ok().map(|own| own.to_string())
}

/// How a real call that does not fit could fare otherwise than a look at its budget says.
fn caveat(item: &Item, reading: &Reading) -> Option<String> {
    let offends = item.guard.as_ref().is_some_and(|guard| guard.can_offend);
    let text = match item.terms() {
        _ if reading.fits || reading.blocked_for > 0 => return None,
        _ if offends => "sending it now would also begin a block",
        _ if item.handling.lease.is_some() => "a replica that has leased units may still admit it",
        terms
            if terms.action == Action::ChargeAlways
                && terms.kind != algorithm::Kind::FixedWindow =>
        {
            "denied calls count too, so sending it now would lengthen the wait"
        }
        _ => return None,
    };
    Some(text.to_owned())
}

fn trace(
    policy: &PolicySet,
    request: &Request,
    asked: &Descriptor,
    matched: &Matched,
) -> Explained {
    let trail = policy.trail(&request.domain, &asked.entries);
    let levels = trail.steps.iter().zip(&asked.entries).map(|(step, entry)| LevelMatch {
        entry: format!("{}={}", shown(&entry.key, false), shown(&entry.value, false)),
        rule: step.to_string(),
        at: step.origin.to_string(),
    });
    let reason = match trail.miss {
        _ if !matched.limits.is_empty() => None,
        _ if asked.settles().is_some() => Some("this descriptor settles a reservation".to_owned()),
        _ if asked.amount_name().is_some() => Some("this descriptor gives an amount".to_owned()),
        _ if asked.gives_status() => Some("this descriptor gives a response's status".to_owned()),
        _ if matched.unlimited => Some("the rule is `unlimited`".to_owned()),
        miss => miss.or(Some("another descriptor's rule `replaces` its limits".to_owned())),
    };
    let mut descriptor = String::new();
    write_entries(&mut descriptor, &asked.entries, |_| false);
    let rule = matched.rule.map(|rule| rule.label.to_string());
    let keys = policy.domain(&request.domain).map(|domain| &domain.keys);
    let entries = asked.entries.iter().take(trail.steps.len());
    let advice = entries.filter_map(|entry| keys?.advice(entry)).collect();
    let levels = levels.collect();
    Explained { descriptor, levels, rule, reason, limits: Vec::new(), advice, inexact: None }
}

fn describe(applied: &Applied) -> ExplainedLimit {
    ExplainedLimit {
        name: applied.limit.public_name.to_string(),
        algorithm: applied.limit.rate.algorithm.name().to_owned(),
        words: applied.limit.in_words(),
        overridden: applied.is_overridden,
        cost: applied.cost,
        shadow: !applied.enforced,
        granted: Some(applied.granted).filter(|&amount| amount > 0),
        state: None,
        store_error: None,
        redis_key: None,
    }
}
