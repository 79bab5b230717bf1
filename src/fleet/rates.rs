//! Each busy rule's rate now, and over the last minutes.

use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{
    limiter::Rules,
    policy::Rule,
    telemetry::Answers,
    time::{self, Instant},
};

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES_PER_POINT: u32 = 3;
const POINTS: usize = 30;
const MAX_RULES: usize = 10_000;

/// Identifies a rule in a way that is the same on every replica that has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleName {
    pub domain: String,
    pub rule: String,
    /// How many earlier rules have the same label.
    pub namesakes: u32,
}

impl RuleName {
    pub fn of(rules: &Rules, rule: &Rule) -> Self {
        let namesakes = rules.stats.namesakes(rule);
        Self { domain: rule.domain.to_string(), rule: rule.label.to_string(), namesakes }
    }
}

/// A rule's rates, in calls a second.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rates {
    pub now: Answers,
    /// Oldest first, a point for each six seconds.
    pub calls: [f32; POINTS],
    pub refused: [f32; POINTS],
}

impl Rates {
    pub fn add(&mut self, other: &Self) {
        let mut now = other.now;
        self.now.figures().into_iter().zip(now.figures()).for_each(|(sum, rate)| *sum += *rate);
        for (sums, points) in [(&mut self.calls, &other.calls), (&mut self.refused, &other.refused)]
        {
            sums.iter_mut().zip(points).for_each(|(sum, point)| *sum += point);
        }
    }

    /// Returns a sort key: the current rate, and then the recent history, which orders the idle rules.
    pub fn rank(&self) -> (u64, u64) {
        let hundredths = |rate: f32| (rate * 100.0) as u64;
        (hundredths(self.now.total()), hundredths(self.calls.iter().sum()))
    }

    /// Adds a sample. `phase` is how many samples the newest point already has; at 0 a new point starts.
    fn advance(&mut self, now: Answers, phase: u32) {
        self.now = now;
        for (points, rate) in [(&mut self.calls, now.total()), (&mut self.refused, now.refused())] {
            if phase == 0 {
                points.rotate_left(1);
            }
            let mean = &mut points[POINTS - 1];
            *mean = rounded((*mean * phase as f32 + rate) / (phase + 1) as f32);
        }
    }
}

/// Rounds a rate so that it is short in JSON.
fn rounded(rate: f32) -> f32 {
    if rate < 100.0 { (rate * 100.0).round() / 100.0 } else { rate.round() }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleRates {
    #[serde(flatten)]
    pub name: RuleName,
    pub rates: Rates,
}

pub fn ranked(all: impl IntoIterator<Item = (RuleName, Rates)>) -> Vec<RuleRates> {
    let mut all: Vec<_> = all.into_iter().map(|(name, rates)| RuleRates { name, rates }).collect();
    all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    all.sort_by_cached_key(|rule| std::cmp::Reverse(rule.rates.rank()));
    all
}

pub struct History {
    /// The rules that have had calls, busiest first.
    pub rules: Vec<RuleRates>,
    /// The rate summed over all rules, including any that are left out of `rules`.
    pub total_rate: f32,
    pub is_trimmed: bool,
    sampled_at: Instant,
    phase: u32,
}

impl History {
    pub fn new() -> Self {
        Self {
            rules: Vec::new(),
            total_rate: 0.0,
            is_trimmed: false,
            sampled_at: time::now(),
            phase: 0,
        }
    }

    pub fn sample(&mut self, rules: &Rules) {
        let busy = rules.policy.rules.iter().filter_map(|rule| {
            let answers = rules.stats.take_answers(rule);
            (answers.total() > 0.0).then_some((rule, answers))
        });
        self.add(busy.collect(), |rule| RuleName::of(rules, rule), time::now());
    }

    fn add<R>(&mut self, mut busy: Vec<(R, Answers)>, name: impl Fn(R) -> RuleName, at: Instant) {
        let seconds = (at - std::mem::replace(&mut self.sampled_at, at)).as_secs_f32().max(0.001);
        // `sum` of nothing is -0.0, which would be shown with its sign.
        let total = busy.iter().fold(0.0, |sum, (_, answers)| sum + answers.total());
        self.total_rate = rounded(total / seconds);
        // A rule's history is large, so drop the rules past `MAX_RULES` before making one for each.
        let is_crowded = busy.len() > MAX_RULES;
        busy.sort_by(|(_, a), (_, b)| b.total().total_cmp(&a.total()));
        let kept = busy.into_iter().take(MAX_RULES);
        let mut counts: HashMap<_, _> = kept.map(|(rule, answers)| (name(rule), answers)).collect();
        let known = self.rules.drain(..).map(|RuleRates { name, rates }| {
            let answers = counts.remove(&name).unwrap_or_default();
            (name, rates, answers)
        });
        let mut all: Vec<_> = known.collect();
        all.extend(counts.into_iter().map(|(name, answers)| (name, Rates::default(), answers)));
        let advanced = all.into_iter().map(|(name, mut rates, mut answers)| {
            answers.figures().into_iter().for_each(|count| *count = rounded(*count / seconds));
            rates.advance(answers, self.phase);
            (name, rates)
        });
        self.rules = ranked(advanced.filter(|(_, rates)| rates.rank() > (0, 0)));
        self.is_trimmed = is_crowded || self.rules.len() > MAX_RULES;
        self.rules.truncate(MAX_RULES);
        self.phase = (self.phase + 1) % SAMPLES_PER_POINT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(rule: impl ToString) -> RuleName {
        RuleName { rule: rule.to_string(), ..RuleName::default() }
    }

    #[test]
    fn of_too_many_busy_rules_only_the_busiest_get_a_history_but_all_count() {
        let (mut history, count) = (History::new(), 3 * MAX_RULES);
        let answers = |rule| Answers { denied: [2.0, 2.0, 4.0][rule % 3], ..Answers::default() };
        let only_busiest = |rule: usize| {
            assert_eq!(rule % 3, 2);
            named(rule)
        };
        let busy = (0..count).map(|rule| (rule, answers(rule))).collect();
        history.add(busy, only_busiest, history.sampled_at + SAMPLE_INTERVAL);
        assert_eq!((history.rules.len(), history.is_trimmed), (MAX_RULES, true));
        assert_eq!(history.total_rate, 4.0 * MAX_RULES as f32);
    }

    #[test]
    fn the_rule_that_is_busy_now_comes_first_and_an_idle_one_is_dropped() {
        let mut history = History::new();
        let mut sample = |counts: &[(&str, f32)]| {
            let busy = counts
                .iter()
                .map(|&(rule, denied)| (rule, Answers { denied, ..Answers::default() }));
            history.add(busy.collect(), named, history.sampled_at + SAMPLE_INTERVAL);
            let row = |RuleRates { name, rates }: &RuleRates| {
                format!("{} {} {:?}", name.rule, rates.now.denied, &rates.refused[POINTS - 2..])
            };
            history.rules.iter().map(row).collect::<Vec<_>>()
        };
        assert_eq!(sample(&[("a", 600.0)]), ["a 300 [0.0, 300.0]"]);
        assert_eq!(sample(&[("b", 6.0)]), ["b 3 [0.0, 1.5]", "a 0 [0.0, 150.0]"]);
        assert_eq!(sample(&[]), ["a 0 [0.0, 100.0]", "b 0 [0.0, 1.0]"]);
        assert_eq!(sample(&[("b", 1.0)]), ["b 0.5 [1.0, 0.5]", "a 0 [100.0, 0.0]"]);
        let sizes: Vec<_> = (0..90).map(|_| sample(&[]).len()).collect();
        assert_eq!(sizes[85..], [2, 1, 1, 1, 0]);
        assert_eq!(history.total_rate.to_string(), "0");
    }
}
