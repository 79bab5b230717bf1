//! A limit, in words.

use super::Limit;
use crate::{
    algorithm::{Action, Algorithm},
    time::{DAY, HOUR, MINUTE, SECOND, format_span},
};

impl Limit {
    /// As in "bursts of 120, then 2 a second".
    pub fn in_words(&self) -> String {
        let (limit, period) = (self.rate.limit, format_span(self.rate.period));
        let unit = [(SECOND, "second"), (MINUTE, "minute"), (HOUR, "hour"), (DAY, "day")];
        let unit = unit.iter().find(|(size, _)| *size == self.rate.period).map(|(_, name)| *name);
        let rate = match unit {
            Some(unit) => format!("{limit} {} {unit}", if unit == "hour" { "an" } else { "a" }),
            None => format!("{limit} every {period}"),
        };
        let mut words = match (self.rate.algorithm, &self.calendar) {
            _ if limit == 0 => "denies everything".to_owned(),
            (_, Some(calendar)) => format!("{limit} each calendar {calendar}"),
            (Algorithm::Classic | Algorithm::FixedWindow, _) => format!("{rate}, in fixed windows"),
            (Algorithm::SlidingLog, _) => {
                format!("at most {limit} in any {}", unit.unwrap_or(&period))
            }
            (Algorithm::SlidingCounter, _) => {
                format!("about {limit} in any {}", unit.unwrap_or(&period))
            }
            (Algorithm::LeakyBucket { max_delay }, _) => {
                format!("{rate}, queued for up to {}", format_span(max_delay))
            }
            (Algorithm::Concurrency, _) => format!("{limit} at once, each for up to {period}"),
            _ if self.rate.quota() == 1 => format!("{rate}, evenly spaced"),
            _ => format!("bursts of {}, then {rate}", self.rate.quota()),
        };
        let is_rate = self.rate.algorithm != Algorithm::Concurrency;
        let remarks = [
            self.cost.filter(|_| is_rate).map(|cost| format!("each call costs {cost}")),
            self.hold.filter(|_| is_rate).map(|hold| format!("reserved for {}", format_span(hold))),
            (self.charge == Action::ChargeAlways).then(|| "denied calls count too".to_owned()),
            self.shadow.then(|| "a shadow, which denies nothing".to_owned()),
        ];
        remarks.iter().flatten().for_each(|remark| words.extend(["; ", remark]));
        words
    }
}
