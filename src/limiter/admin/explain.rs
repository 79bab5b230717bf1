//! Explains which rules and limits a call would match, and whether it would pass. Nothing is charged.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    algorithm::{self, Action, Reading, Shortage, Wait},
    features::fair,
    limiter::{
        Applied, Decision, Descriptor, Limiter, Matched, Request, Rules,
        plan::{plan, plan_targets},
    },
    policy::{Entry, PolicySet, Target},
    store::{Call, Cause, Item},
    telemetry::{shown, shown_entries, why_inexact},
    time::{Micros, SECOND},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Explanation {
    /// None if the budgets that decide the call could not be read.
    pub allowed: Option<bool>,
    /// The retry time that a real check would return. It is also None if the cost can never fit.
    pub retry_after: Option<String>,
    /// The denying limit with the longest retry time.
    pub denied_by: Option<String>,
    /// The call passes only because of `--shadow`.
    pub waived: bool,
    /// The call would pass now, but one of its descriptors was denied in the last few minutes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_denied: bool,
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
    /// Why an entry probably does not name the intended caller, as when it is a secret's digest.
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
    /// Whether the override is set on the owner, and so covers every call on the budget.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overridden_for_owner: bool,
    /// What this call would be charged.
    #[serde(default)]
    pub cost: u64,
    #[serde(default)]
    pub shadow: bool,
    /// The part of the limit that grants have added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted: Option<u64>,
    /// This and the fields below are set only by a running server.
    pub state: Option<BudgetState>,
    pub store_error: Option<String>,
    pub redis_key: Option<String>,
    /// The limit's price table has no row for the call.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_price: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetState {
    pub limit: u64,
    #[serde(default)]
    pub used: u64,
    /// Includes `credit`, unless an override of 0 has suspended the budget.
    pub remaining: u64,
    #[serde(default)]
    pub credit: u64,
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
    /// Under `fair`, the most that the tenant can spend per period. Left out while it is not restricted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub over_share: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The limit of a full window, if a change of billing date has shortened this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prorated_from: Option<u64>,
}

impl Limiter {
    /// Explains a request, and reads its budgets if `with_state` is set. `targets` is either empty or names
    /// the one limit to explain for each descriptor.
    pub async fn explain(
        &self,
        rules: &Rules,
        given: &Request,
        targets: &[Target<'_>],
        with_state: bool,
    ) -> Explanation {
        let request = &*given.normalized(&rules.policy);
        let planned = || match targets {
            [] => plan(self, rules, request),
            _ => plan_targets(self, rules, request, targets),
        };
        self.overrides.read_for(&planned().1, None).await;
        let (decision, call) = planned();
        let (mut descriptors, mut readings) = (Vec::new(), Vec::new());
        for (place, matched) in decision.descriptors.iter().enumerate() {
            let owner = targets.get(place).filter(|target| target.is_owner);
            let mut explained = match owner {
                Some(owner) => trace_owner(owner, &decision.limits[place]),
                None => trace(&rules.policy, request, &request.descriptors[place], matched),
            };
            let inexact = |entry: &Entry| {
                why_inexact(entry, rules.policy.is_secret(&request.domain, &entry.key))
            };
            explained.inexact = given.descriptors[place].entries.iter().find_map(inexact);
            for index in matched.limits.clone() {
                let (item, applied) = (&call.items[index], &decision.limits[index]);
                let mut limit = describe(applied);
                if with_state {
                    let reading = self.read_state(item, applied, &mut limit).await;
                    explained.advice.extend(reading.and_then(|reading| caveat(item, &reading)));
                    readings.push(reading);
                }
                explained.limits.push(limit);
            }
            let unpriced =
                decision.limits_of(matched).iter().filter(|applied| applied.has_no_price);
            explained.advice.extend(unpriced.map(|applied| {
                format!("{} has no price for this call, and denies it", applied.limit.public_name)
            }));
            explained.advice.extend(matched.shadow.map(|(rule, _)| {
                format!("the shadow rule `{}` matches too, and applies beside this one", rule.label)
            }));
            if owner.is_none()
                && decision.limits_of(matched).iter().any(Applied::has_unreadable_anchor)
            {
                explained.advice.push(
                    "the anchor is not a date or a time, so the plain calendar is used".into(),
                );
            }
            descriptors.push(explained);
        }
        let has_verdict =
            with_state && rules.loaded_at.is_some() && has_known_limits(targets, &decision);
        let verdict = has_verdict.then(|| self.verdict(&call, &decision.limits, &readings));
        Explanation { descriptors, ..verdict.unwrap_or_default() }
    }

    /// Works out the overall verdict. A denial stands even if another budget could not be read.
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
            limits.iter().zip(readings).any(|(applied, read)| applied.enforced && read.is_none());
        if fits && is_unsure && !self.shared.settings.shadow {
            return Explanation::default();
        }
        let allowed = fits || self.shared.settings.shadow;
        let denying =
            limits.iter().zip(known()).filter(|(applied, read)| applied.enforced && !read.fits);
        let longest = denying.rev().max_by_key(|(_, reading)| reading.retry).filter(|_| !fits);
        Explanation {
            allowed: Some(allowed),
            retry_after: wait(if allowed { Wait::NONE } else { algorithm::retry_time(judged()) }),
            denied_by: longest.map(|(applied, _)| applied.limit.public_name.to_string()),
            waived: allowed && !fits,
            ..Explanation::default()
        }
    }

    async fn read_state(
        &self,
        item: &Item,
        applied: &Applied<'_>,
        limit: &mut ExplainedLimit,
    ) -> Option<Reading> {
        limit.redis_key = self.chain.stores.of(item).name_of(item);
        if item.handling.lacks_overrides {
            limit.store_error = Some(Cause::Unavailable.to_string());
            return None;
        }
        let read = self.chain.read(item).await;
        let mut reading =
            read.inspect_err(|cause| limit.store_error = Some(cause.to_string())).ok()?;
        self.shared.adaptive_limits.learn(item, &reading);
        if item.params().action == Action::Refund && reading.shortage != Some(Shortage::Paused) {
            (reading.fits, reading.retry) = (true, Wait::NONE);
        }
        let Reading { used, remaining, reset, blocked_for, adapted_limit, prorated_limit, .. } =
            reading;
        let quota = applied.limit.rate.quota();
        let seconds = |span: Micros| span as f64 / SECOND as f64;
        limit.state = (!applied.has_no_price).then(|| BudgetState {
            limit: adapted_limit.map(Into::into).or(prorated_limit).map_or(quota, u64::from),
            prorated_from: prorated_limit.map(|_| quota),
            ceiling: adapted_limit.map(|_| quota),
            share: item
                .features
                .tenant()
                .and_then(|tenant| fair::share_of(item.params(), reading.price, tenant.weight)),
            over_share: reading.shortage == Some(Shortage::Share),
            paused: reading.shortage == Some(Shortage::Paused),
            used,
            remaining,
            credit: reading.credit,
            reset_seconds: seconds(reset),
            allowed: Some(reading.fits),
            retry_after: wait(reading.retry),
            blocked_seconds: (blocked_for > 0).then(|| seconds(blocked_for)),
        });
        Some(reading)
    }
}

/// Formats a wait as a proto3 JSON duration.
fn wait(wait: Wait) -> Option<String> {
    let Wait::For(span) = wait else { return None };
    prost_types::Duration::try_from(Duration::from_micros(span)).ok().map(|span| span.to_string())
}

/// For an item that does not fit, describes how a real call could differ from this read-only result.
fn caveat(item: &Item, reading: &Reading) -> Option<String> {
    let would_block = item.features.block().is_some_and(|block| block.can_offend);
    let text = match item.params() {
        _ if reading.fits || reading.blocked_for > 0 || reading.shortage.is_some() => return None,
        _ if would_block => "sending it now would also begin a block",
        _ if item.handling.lease.is_some() => "a replica that has leased units may still admit it",
        params if params.action == Action::ChargeAlways && !params.kind.has_window_totals() => {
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
    let is_secret = |key: &[u8]| match matched.rule {
        Some(rule) => rule.secrets.covers(key),
        None => policy.is_secret(&request.domain, key),
    };
    let levels = trail.steps.iter().zip(&asked.entries).map(|(step, entry)| LevelMatch {
        entry: format!(
            "{}={}",
            shown(&entry.key, false),
            shown(&entry.value, is_secret(&entry.key))
        ),
        rule: step.to_string(),
        at: step.origin.to_string(),
    });
    let reason = match trail.miss {
        _ if !matched.limits.is_empty() => None,
        _ if asked.settles().is_some() => Some("this descriptor settles a reservation".to_owned()),
        _ if asked.amount_name().is_some() => Some("this descriptor gives an amount".to_owned()),
        _ if asked.retry_after().is_some() => Some("this descriptor gives a pause".to_owned()),
        _ if asked.is_instruction() => Some("this descriptor gives a response's status".to_owned()),
        _ if matched.unlimited => Some("the rule is `unlimited`".to_owned()),
        miss => miss.or(Some("another descriptor's rule `replaces` its limits".to_owned())),
    };
    let descriptor = shown_entries(&asked.entries, is_secret);
    let rule = matched.rule.map(|rule| rule.label.to_string());
    let keys = policy.domain(&request.domain).map(|domain| &domain.keys);
    let entries =
        asked.entries.iter().take(trail.steps.len()).filter(|entry| !is_secret(&entry.key));
    let advice = entries.filter_map(|entry| keys?.advice(entry)).collect();
    let levels = levels.collect();
    Explained { descriptor, levels, rule, reason, limits: Vec::new(), advice, inexact: None }
}

/// False if a target is an owner whose limit depends on the rest of the descriptor, and so has no verdict.
fn has_known_limits(targets: &[Target], decision: &Decision) -> bool {
    targets.iter().zip(&decision.limits).all(|(target, applied)| applied.holds_for_all(target))
}

fn trace_owner(owner: &Target, applied: &Applied) -> Explained {
    let descriptor = shown_entries(&owner.entries, |key| owner.rule.secrets.covers(key));
    let other_limits = (!applied.holds_for_all(owner)).then(|| {
        format!(
            "this is the limit under `{}`, and other rules give the budget another: \
             explain a whole descriptor for a verdict",
            owner.rule.label
        )
    });
    Explained {
        descriptor,
        levels: Vec::new(),
        rule: Some(owner.rule.label.to_string()),
        reason: None,
        limits: Vec::new(),
        advice: other_limits.into_iter().collect(),
        inexact: None,
    }
}

fn describe(applied: &Applied) -> ExplainedLimit {
    ExplainedLimit {
        name: applied.limit.public_name.to_string(),
        algorithm: applied.limit.rate.algorithm.name().to_owned(),
        words: applied.limit.in_words(),
        overridden: applied.overridden.is_some(),
        overridden_for_owner: applied.overridden.is_some_and(|numbers| numbers.is_owners),
        cost: applied.cost,
        shadow: !applied.enforced,
        granted: Some(applied.granted).filter(|&amount| amount > 0 && applied.limit.rate.limit > 0),
        state: None,
        store_error: None,
        redis_key: None,
        no_price: applied.has_no_price,
    }
}
