//! What each algorithm can do. Code outside this module asks these questions, and names no algorithm.

use super::{kind::Kind, rate::Algorithm, state::Charges};
use crate::time::Micros;

impl Algorithm {
    /// All that limit a rate, with their default settings.
    pub fn of_rates() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|algorithm| !algorithm.has_permits())
    }

    /// Whether the limit names no algorithm, and so counts as envoyproxy/ratelimit does.
    pub fn is_classic(self) -> bool {
        self == Self::Classic
    }

    /// Whether it limits the calls in flight, and not a rate.
    pub fn has_permits(self) -> bool {
        self.kind().has_permits()
    }

    /// The longest that it makes a call wait for its turn. None if it never queues a call.
    pub fn max_delay(self) -> Option<Micros> {
        match self {
            Self::LeakyBucket { max_delay } => Some(max_delay),
            _ => None,
        }
    }

    /// None if it never queues a call.
    pub fn with_max_delay(self, max_delay: Micros) -> Option<Self> {
        self.max_delay().map(|_| Self::LeakyBucket { max_delay })
    }

    /// None if its burst cannot be set apart from its limit.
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

    /// A warning, if it works badly with these settings.
    pub fn warning(self, limit: u64, is_burst_given: bool) -> Option<&'static str> {
        match self {
            Self::Gcra { .. } if !is_burst_given => Some(
                "gcra with no `burst` denies much of at-limit traffic that has any jitter: set `burst`",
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

    /// Whether its state grows with the number of calls. Such a state is never copied.
    pub fn is_large(self) -> bool {
        matches!(self.charges(), Charges::ByEntry | Charges::ByPermit)
    }

    pub fn has_permits(self) -> bool {
        self.charges() == Charges::ByPermit
    }

    pub fn has_windows(self) -> bool {
        self.charges() == Charges::ByWindow
    }

    /// Whether it adds all charges to one sum that drains steadily, as a bucket does.
    pub fn drains(self) -> bool {
        self.charges() == Charges::Merged
    }

    /// Whether a window's usage is a plain total that starts from zero. Bills and grants need that.
    pub fn has_window_totals(self) -> bool {
        self == Self::FixedWindow
    }
}
