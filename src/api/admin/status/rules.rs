//! The policy's rules with the fleet's rates, busiest first.

use foldhash::HashMap;
use serde_json::{Value as Json, json};

use super::search::{Listed, Search};
use crate::{
    access::Domains,
    fleet::{Rates, RuleRates},
    limiter::{Rules, Shared},
    policy::{FailureAnswer, Limit, Rule},
};

enum Row<'a> {
    /// The rule is None if only other replicas' policies have it.
    Busy(&'a RuleRates, Option<&'a Rule>),
    Idle(&'a Rule),
}

pub fn list(
    shared: &Shared,
    rules: &Rules,
    busy: &[RuleRates],
    domains: &Domains,
    search: &Search,
) -> Listed<Json> {
    let places: HashMap<_, _> = (busy.iter().enumerate())
        .map(|(place, RuleRates { name, .. })| {
            ((&*name.domain, &*name.rule, name.namesakes), place)
        })
        .collect();
    let (mut ranked, mut idle): (Vec<_>, _) =
        (busy.iter().map(|rates| Row::Busy(rates, None)).collect(), Vec::new());
    for rule in rules.policy.rules.iter().filter(|rule| domains.has(&*rule.domain)) {
        match places.get(&(&*rule.domain, &*rule.label, rules.stats.namesakes(rule))) {
            Some(&place) => ranked[place] = Row::Busy(&busy[place], Some(rule)),
            None => idle.push(Row::Idle(rule)),
        }
    }
    let is_wanted = |row: &Row| match row {
        Row::Busy(RuleRates { name, .. }, None) => search.matches([&*name.domain, &*name.rule]),
        Row::Busy(_, Some(rule)) | Row::Idle(rule) => {
            let of_limits = rule
                .limits
                .iter()
                .flat_map(|limit| [&*limit.public_name, on_failure(shared, rules, limit)]);
            search.matches([&*rule.domain, &*rule.label].into_iter().chain(of_limits))
        }
    };
    Listed::of(ranked.into_iter().chain(idle).filter(is_wanted)).map(|row| match row {
        Row::Busy(busy_rule, Some(rule)) => describe(shared, rules, rule, &busy_rule.rates),
        Row::Idle(rule) => describe(shared, rules, rule, &Rates::default()),
        Row::Busy(busy_rule, None) => json!(busy_rule),
    })
}

fn describe(shared: &Shared, rules: &Rules, rule: &Rule, rates: &Rates) -> Json {
    let limits = rule.limits.iter().map(|limit| {
        json!({
            "name": &*limit.public_name, "words": limit.in_words(), "shadow": limit.shadow,
            "store": shared.catalog.get(rules.store_of(limit)).name, "onFailure": on_failure(shared, rules, limit),
        })
    });
    json!({
        "domain": &*rule.domain, "rule": &*rule.label, "namesakes": rules.stats.namesakes(rule),
        "at": rule.path.last().map(|step| step.origin.to_string()), "quota": rule.quota_mode,
        "limits": limits.collect::<Json>(), "rates": rates,
    })
}

pub fn on_failure(shared: &Shared, rules: &Rules, limit: &Limit) -> &'static str {
    let answer = shared.failure_answer(limit, rules.store_of(limit));
    FailureAnswer::NAMES.iter().find(|(_, named)| *named == answer).map_or("", |(name, _)| name)
}
