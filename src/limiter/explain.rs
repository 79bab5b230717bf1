//! What a call would meet, and why. It charges nothing.

use serde::{Deserialize, Serialize};

use super::{Applied, Descriptor, Limiter, Matched, Request, Rules, plan::plan};
use crate::{
    algorithm::{Reading, fair},
    policy::PolicySet,
    store::Item,
    telemetry::{shown, write_entries},
    time::SECOND,
};

#[derive(Serialize, Deserialize)]
pub struct Explanation {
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
    pub async fn explain(&self, rules: &Rules, request: &Request, with_state: bool) -> Explanation {
        let request = &*request.normalized(&rules.policy);
        let (decision, call) = plan(self, rules, request);
        let mut descriptors = Vec::new();
        for (asked, matched) in request.descriptors.iter().zip(&decision.descriptors) {
            let mut explained = trace(&rules.policy, request, asked, matched);
            for index in matched.limits.clone() {
                let mut limit = describe(&decision.limits[index]);
                if with_state {
                    self.read_state(&call.items[index], &decision.limits[index], &mut limit).await;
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
        Explanation { descriptors }
    }

    async fn read_state(&self, item: &Item, applied: &Applied<'_>, limit: &mut ExplainedLimit) {
        limit.redis_key = self.chain.stores.of(item).name_of(item);
        match self.chain.read(item).await {
            Ok(reading @ Reading { used, remaining, reset, blocked_for, adapted_limit, .. }) => {
                self.shared.adaptive_limits.learn(item, &reading);
                let quota = applied.limit.rate.quota();
                let seconds = |span| span as f64 / SECOND as f64;
                limit.state = Some(BudgetState {
                    limit: adapted_limit.map_or(quota, |limit| limit.get().into()),
                    ceiling: adapted_limit.map(|_| quota),
                    share: item
                        .tenant()
                        .and_then(|own| fair::share_of(item.terms(), used, own.weight)),
                    over_share: reading.is_over_share,
                    used,
                    remaining,
                    reset_seconds: seconds(reset),
                    blocked_seconds: (blocked_for > 0).then(|| seconds(blocked_for)),
                });
            }
            Err(failure) => limit.store_error = Some(failure.to_string()),
        }
    }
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
    Explained { descriptor, levels: levels.collect(), rule, reason, limits: Vec::new(), advice }
}

fn describe(applied: &Applied) -> ExplainedLimit {
    ExplainedLimit {
        name: applied.limit.public_name.to_string(),
        algorithm: applied.limit.rate.algorithm.name().to_owned(),
        words: applied.limit.in_words(),
        overridden: applied.is_overridden,
        granted: Some(applied.granted).filter(|&amount| amount > 0),
        state: None,
        store_error: None,
        redis_key: None,
    }
}
