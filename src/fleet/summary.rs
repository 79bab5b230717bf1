//! What a replica tells the others about itself. It is stored as JSON, and later releases may add fields.

use serde::{Deserialize, Serialize};

use super::rates::RuleRates;
use crate::{
    features::adaptive::AdaptiveLimit, limiter::ReloadError, telemetry::TopReport, time::Micros,
};

/// The most rows in each list of a published summary.
const MAX_ROWS: usize = 128;
const MAX_RELOAD_ERRORS: usize = 3;
const MAX_DOMAINS_OF_AN_ERROR: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Summary {
    pub replica: Replica,
    /// Busiest first.
    pub rules: Vec<RuleRates>,
    pub callers: TopReport,
    pub adaptive: Vec<AdaptiveLimit>,
    /// The replica that reads the summary moves those that its user may see into the replica's troubles.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reload_errors: Vec<ReloadError>,
}

/// Returns as much of the errors as a summary has room for.
pub fn shortened(errors: &[ReloadError]) -> Vec<ReloadError> {
    let first = |all: &[String]| all.iter().take(MAX_DOMAINS_OF_AN_ERROR).cloned().collect();
    let shorten = |error: &ReloadError| ReloadError {
        text: format!("{:.300}", error.text),
        file: None,
        domains: error.domains.as_deref().map(first),
        team_domains: first(&error.team_domains),
    };
    errors.iter().take(MAX_RELOAD_ERRORS).map(shorten).collect()
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Replica {
    /// Chosen at random when the process starts.
    pub id: String,
    /// Its host and gRPC port.
    pub name: String,
    pub version: String,
    pub policy_hash: Option<String>,
    /// Descriptions of what is wrong with the replica. Empty if it is healthy.
    pub troubles: Vec<String>,
    pub shadow: bool,
    pub tracks_callers: bool,
    /// Decisions a second.
    pub rate: f32,
    /// Whether some rule that has had calls is missing from the summary.
    pub omits_rules: bool,
    /// When the summary was written, by the store's clock.
    pub written_at: Micros,
    /// The time until its next summary.
    pub interval: Micros,
    /// This field and the next two are filled in by the replica that reads the summary.
    pub age_seconds: u64,
    /// Whether its next summary is overdue, in which case its rates are not counted.
    pub is_silent: bool,
    /// Whether it has been silent for so long that it has most likely died. Its callers are not listed either.
    pub is_lost: bool,
}

impl Summary {
    pub fn truncated(mut self, rows: usize) -> Self {
        self.replica.omits_rules |= self.rules.len() > rows;
        self.rules.truncate(rows);
        self.adaptive.truncate(rows);
        Self { callers: self.callers.truncated(rows), ..self }
    }

    /// Encodes the summary as JSON, dropping rows until it fits in `most_bytes`.
    pub fn encode(mut self, most_bytes: usize) -> Vec<u8> {
        let mut rows = MAX_ROWS;
        loop {
            self = self.truncated(rows);
            let text = serde_json::to_vec(&self).unwrap_or_default();
            if text.len() <= most_bytes || rows == 0 {
                return text;
            }
            rows = rows * 3 / 4;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fleet::rates::{Rates, RuleName},
        telemetry::TopCaller,
    };

    #[test]
    fn the_format_is_kept_and_what_a_later_release_adds_is_passed_over() {
        let summary: Summary =
            serde_json::from_str(include_str!("../../tests/format-1-summary.json")).unwrap();
        let Summary { replica, rules, callers, adaptive, .. } = &summary;
        assert_eq!(
            (&*replica.name, replica.interval, replica.written_at),
            ("a:8081", 2_000_000, 7)
        );
        assert_eq!(
            (rules[0].name.namesakes, rules[0].rates.now.degraded_denied, rules[0].rates.calls[29]),
            (1, 5.0, 15.0)
        );
        assert_eq!(callers.blocked[0].counts.standing.unwrap().blocked_until, 9);
        assert_eq!((callers.denied[0].counts.denied, adaptive[0].limit), (2, Some(4)));
    }

    #[test]
    fn one_that_is_too_large_loses_its_lightest_rows() {
        let mut summary = Summary::default();
        for number in 0..1_000 {
            let name = RuleName { rule: format!("{number:0200}"), ..RuleName::default() };
            summary
                .callers
                .busiest
                .push(TopCaller { descriptor: name.rule.clone(), ..TopCaller::default() });
            summary.rules.push(RuleRates { name, rates: Rates::default() });
        }
        let text = summary.encode(4_096);
        let read: Summary = serde_json::from_slice(&text).unwrap();
        assert!((2_000..=4_096).contains(&text.len()) && read.replica.omits_rules);
        assert_eq!(read.rules[0].name.rule, "0".repeat(200));
    }
}
