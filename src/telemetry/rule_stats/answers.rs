//! What a rule's callers were told, counted from one sample to the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::Outcome;

/// A figure for each kind of answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Answers {
    pub allowed: f32,
    pub denied: f32,
    /// Over a limit but allowed anyway, as under a shadow limit.
    pub waived: f32,
    pub degraded_allowed: f32,
    pub degraded_denied: f32,
}

impl Answers {
    pub fn total(&self) -> f32 {
        self.allowed + self.waived + self.degraded_allowed + self.refused()
    }

    pub fn refused(&self) -> f32 {
        self.denied + self.degraded_denied
    }

    pub fn figures(&mut self) -> [&mut f32; 5] {
        let Self { allowed, denied, waived, degraded_allowed, degraded_denied } = self;
        [allowed, denied, waived, degraded_allowed, degraded_denied]
    }
}

/// Counts answers between samples. Allowed calls are not counted again: they are taken from the metrics.
#[derive(Default)]
pub(super) struct AnswerCounts {
    /// The metrics' count of allowed calls at the last sample.
    allowed_before: AtomicU64,
    denied: AtomicU64,
    waived: AtomicU64,
    degraded_allowed: AtomicU64,
    degraded_denied: AtomicU64,
}

impl AnswerCounts {
    pub fn add(&self, outcome: Outcome, is_refused: bool) {
        let count = match (outcome, is_refused) {
            (Outcome::Allowed, _) => return,
            (Outcome::Degraded, true) => &self.degraded_denied,
            (Outcome::Degraded, false) => &self.degraded_allowed,
            (_, true) => &self.denied,
            (_, false) => &self.waived,
        };
        count.fetch_add(1, Relaxed);
    }

    pub fn take(&self, allowed_ever: u64) -> Answers {
        let take = |count: &AtomicU64| count.swap(0, Relaxed) as f32;
        let allowed_before = self.allowed_before.swap(allowed_ever, Relaxed);
        Answers {
            allowed: allowed_ever.saturating_sub(allowed_before) as f32,
            denied: take(&self.denied),
            waived: take(&self.waived),
            degraded_allowed: take(&self.degraded_allowed),
            degraded_denied: take(&self.degraded_denied),
        }
    }
}
