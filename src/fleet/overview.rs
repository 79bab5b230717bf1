//! Several replicas' summaries, added up.

use foldhash::HashMap;

use super::{
    rates::{self, Rates, RuleRates},
    summary::{Replica, Summary},
};
use crate::{features::adaptive::AdaptiveLimit, telemetry::TopReport};

pub struct Overview {
    /// In order of name.
    pub replicas: Vec<Replica>,
    /// Busiest first.
    pub rules: Vec<RuleRates>,
    pub callers: TopReport,
    pub adaptive: Vec<AdaptiveLimit>,
}

impl Overview {
    /// Adds up the summaries. If one replica has several, only the newest counts.
    pub fn of(mut summaries: Vec<Summary>) -> Self {
        let order = |replica: &Replica| {
            (replica.name.clone(), replica.id.clone(), std::cmp::Reverse(replica.written_at))
        };
        summaries.sort_by_cached_key(|summary| order(&summary.replica));
        summaries.dedup_by(|a, b| a.replica.id == b.replica.id);
        let mut rates = HashMap::<_, Rates>::default();
        let (mut replicas, mut callers, mut adaptive) = (Vec::new(), Vec::new(), Vec::new());
        for summary in summaries {
            for rule in summary.rules.into_iter().filter(|_| !summary.replica.is_silent) {
                rates.entry(rule.name).or_default().add(&rule.rates);
            }
            replicas.push(summary.replica);
            callers.push(summary.callers);
            adaptive.extend(summary.adaptive);
        }
        Self {
            replicas,
            rules: rates::ranked(rates),
            callers: TopReport::merge(callers),
            adaptive: AdaptiveLimit::latest_of(adaptive),
        }
    }
}
