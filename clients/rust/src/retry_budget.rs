//! Bounds a client's retries, so that neither denials nor an outage can become a storm.

use parking_lot::Mutex;
use tokio::time::Instant;

/// In any span, a client makes at most `burst + per_second * seconds + per_call * calls` retries.
#[derive(Clone, Copy, Debug)]
pub struct RetryBudget {
    /// Default 100.
    pub burst: f64,
    /// Default 10.
    pub per_second: f64,
    /// Default 0.2.
    pub per_call: f64,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { burst: 100.0, per_second: 10.0, per_call: 0.2 }
    }
}

pub struct Retries {
    budget: RetryBudget,
    /// What was left, and when.
    left: Mutex<(f64, Instant)>,
}

impl Retries {
    pub fn new(budget: RetryBudget) -> Self {
        Self { budget, left: Mutex::new((budget.burst, Instant::now())) }
    }

    pub fn count_call(&self) {
        self.add(self.budget.per_call);
    }

    /// False if none is left.
    pub fn take(&self) -> bool {
        self.add(-1.0)
    }

    fn add(&self, retries: f64) -> bool {
        let (mut state, now) = (self.left.lock(), Instant::now());
        let earned = (now - state.1).as_secs_f64() * self.budget.per_second;
        let left = (state.0 + earned).min(self.budget.burst) + retries;
        if left >= 0.0 {
            *state = (left, now);
        }
        left >= 0.0
    }
}
