//! What each algorithm supports. Code outside `algorithm` calls these methods instead of matching on specific
//! algorithms.

use super::{kind::Kind, rate::Algorithm, state::Charges};
use crate::time::Micros;

impl Algorithm {
    /// Returns the algorithms that limit a rate rather than concurrency, with their default settings.
    pub fn of_rates() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|algorithm| !algorithm.has_permits())
    }

    /// Whether the limit names no algorithm, and so counts as envoyproxy/ratelimit does.
    pub fn is_classic(self) -> bool {
        self == Self::Classic
    }

    /// Whether the algorithm limits the number of calls in flight rather than a rate.
    pub fn has_permits(self) -> bool {
        self.kind().has_permits()
    }

    /// Returns the longest time that a call may be queued, or `None` if the algorithm does not queue calls.
    pub fn max_delay(self) -> Option<Micros> {
        match self {
            Self::LeakyBucket { max_delay } => Some(max_delay),
            _ => None,
        }
    }

    /// Sets `max_delay`. Returns `None` if the algorithm does not queue calls.
    pub fn with_max_delay(self, max_delay: Micros) -> Option<Self> {
        self.max_delay().map(|_| Self::LeakyBucket { max_delay })
    }

    /// Sets `burst`. Returns `None` if the algorithm has no such setting.
    pub fn with_burst(self, burst: u64) -> Option<Self> {
        match self {
            Self::TokenBucket { .. } => Some(Self::TokenBucket { burst: Some(burst) }),
            Self::Gcra { .. } => Some(Self::Gcra { burst }),
            _ => None,
        }
    }

    pub fn has_burst(self) -> bool {
        self.with_burst(1).is_some()
    }

    /// Returns a warning if the algorithm works badly with these settings.
    pub fn warning(self, limit: u64, is_burst_given: bool) -> Option<&'static str> {
        match self {
            Self::Gcra { .. } if !is_burst_given => Some(
                "gcra with no `burst` denies many calls when traffic at its limit is uneven: set `burst`",
            ),
            Self::SlidingCounter if matches!(limit, 1 | 2) => Some(
                "sliding_counter admits about half of even traffic at a limit of 1 or 2: use sliding_log",
            ),
            _ => None,
        }
    }
}

impl Kind {
    /// The kind with the smallest state, for a probe or a placeholder, where any kind would do.
    pub const SIMPLEST: Self = Self::FixedWindow;

    /// Whether the state grows with the number of calls. Such a state is too large to copy out of its store.
    pub fn is_large(self) -> bool {
        matches!(self.charges(), Charges::ByEntry | Charges::ByPermit)
    }

    pub fn has_permits(self) -> bool {
        self.charges() == Charges::ByPermit
    }

    pub fn has_windows(self) -> bool {
        self.charges() == Charges::ByWindow
    }

    /// Whether all charges are added to one sum that drains steadily, as in a bucket.
    pub fn drains(self) -> bool {
        self.charges() == Charges::Merged
    }

    /// Whether a window's usage is a plain total that starts from zero, as billing and grants require.
    pub fn has_window_totals(self) -> bool {
        self == Self::FixedWindow
    }
}
