//! A limit, in words.

use super::Limit;
use crate::{
    algorithm::{Action, Adaptive, Algorithm, Schedule},
    time::format_span,
};

impl Limit {
    /// As in "bursts of 120, then 2 a second; each call costs 5".
    pub fn in_words(&self) -> String {
        let mut words = match &self.calendar {
            _ if self.rate.limit == 0 => "denies everything".to_owned(),
            Some(calendar) => match (calendar.anchor(), self.anchor_entry) {
                (Some(anchor), _) => format!("{} each {calendar}, from {anchor}", self.rate.limit),
                (_, Some(_)) => {
                    format!("{} each {calendar}, from the caller's date", self.rate.limit)
                }
                _ => format!("{} each calendar {calendar}", self.rate.limit),
            },
            None => self.rate.in_words(),
        };
        let is_rate = self.rate.algorithm != Algorithm::Concurrency;
        let remarks = [
            self.cost.filter(|_| is_rate).map(|cost| format!("each call costs {cost}")),
            self.prices.as_ref().map(|prices| format!("each call costs {prices}")),
            self.hold.filter(|_| is_rate).map(|hold| format!("reserved for {}", format_span(hold))),
            (self.charge == Action::ChargeAlways).then(|| "denied calls count too".to_owned()),
            self.fair().map(|fair| {
                format!("shared fairly by {}, at weight {}", fair.keys.join(" and "), fair.weight)
            }),
            self.adaptive().map(|Adaptive { min, latency, .. }| {
                format!("adapts down to {min}, for calls of {}", format_span(latency))
            }),
            self.block.as_deref().map(block_in_words),
            self.shadow.then(|| "a shadow, which denies nothing".to_owned()),
        ];
        remarks.iter().flatten().for_each(|remark| words.extend(["; ", remark]));
        words
    }
}

fn block_in_words(Schedule { spans, forgive }: &Schedule) -> String {
    let listed: Vec<_> = spans.iter().map(|&span| format_span(span)).collect();
    let words = format!("a denial blocks for {}", listed.join(", then "));
    match spans.len() {
        1 => words,
        _ => format!("{words}, forgiven after {}", format_span(*forgive)),
    }
}
