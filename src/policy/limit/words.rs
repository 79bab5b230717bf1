//! Describes a limit in plain English.

use crate::{algorithm::Action, features::calendars, policy::Limit};

impl Limit {
    /// Returns, for example, "bursts of 120, then 2 a second; each call costs 5".
    pub fn in_words(&self) -> String {
        let Self { rate, features, .. } = self;
        let pace = match rate.limit {
            0 => "denies everything".to_owned(),
            _ => calendars::in_words(self).unwrap_or_else(|| rate.in_words()),
        };
        let cost = self.cost.filter(|_| !rate.algorithm.has_permits());
        let mut parts = vec![pace];
        parts.extend(cost.map(|cost| format!("each call costs {cost}")));
        parts.extend(features.charging_in_words(rate));
        parts
            .extend((self.charge == Action::ChargeAlways).then(|| "denied calls count too".into()));
        parts.extend(features.admission_in_words());
        parts.extend(
            (self.overdraft > 0)
                .then(|| format!("each distant replica may overdraw it by {}", self.overdraft)),
        );
        parts.extend(self.shadow.then(|| "a shadow, which denies nothing".into()));
        parts.join("; ")
    }
}
