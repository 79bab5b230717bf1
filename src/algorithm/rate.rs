//! A limit's numbers, as a policy states them.

use super::Kind;
use crate::time::{MILLISECOND, Micros, YEAR};

pub const MAX_LIMIT: u64 = 1_000_000_000_000;
pub const MIN_PERIOD: Micros = 10 * MILLISECOND;
pub const MAX_PERIOD: Micros = YEAR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// The fixed window of envoyproxy/ratelimit, which lets a read pass when exactly nothing is left.
    Classic,
    FixedWindow,
    SlidingLog,
    SlidingCounter,
    /// `burst` follows the limit unless it is given.
    TokenBucket {
        burst: Option<u64>,
    },
    Gcra {
        burst: u64,
    },
    LeakyBucket {
        max_delay: Micros,
    },
    /// Its period is how long a slot stays open.
    Concurrency,
}

impl Algorithm {
    /// All that limit a rate, with their defaults.
    pub const OF_RATES: [Self; 6] = [
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingCounter,
        Self::TokenBucket { burst: None },
        Self::Gcra { burst: 1 },
        Self::LeakyBucket { max_delay: 0 },
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Classic | Self::FixedWindow => "fixed_window",
            Self::SlidingLog => "sliding_log",
            Self::SlidingCounter => "sliding_counter",
            Self::TokenBucket { .. } => "token_bucket",
            Self::Gcra { .. } => "gcra",
            Self::LeakyBucket { .. } => "leaky_bucket",
            Self::Concurrency => "concurrency",
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::Classic | Self::FixedWindow => Kind::FixedWindow,
            Self::SlidingLog => Kind::SlidingLog,
            Self::Concurrency => Kind::Concurrency,
            Self::SlidingCounter => Kind::SlidingCounter,
            Self::TokenBucket { .. } | Self::Gcra { .. } | Self::LeakyBucket { .. } => Kind::Bucket,
        }
    }
}

/// `limit` units of cost in each `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub algorithm: Algorithm,
    pub limit: u64,
    pub period: Micros,
}

impl Rate {
    /// What an untouched budget admits at once: the figure that "remaining" counts down from.
    pub fn quota(&self) -> u64 {
        match self.algorithm {
            _ if self.limit == 0 => 0,
            Algorithm::TokenBucket { burst: Some(burst) } | Algorithm::Gcra { burst } => burst,
            Algorithm::LeakyBucket { max_delay } => self.drained_in(max_delay).0 + 1,
            _ => self.limit,
        }
    }

    /// How long the whole quota takes to come back.
    pub fn quota_period(&self) -> Micros {
        if self.limit == 0 {
            return self.period;
        }
        let span = u128::from(self.quota()) * u128::from(self.period);
        span.div_ceil(self.limit.into()).try_into().unwrap_or(Micros::MAX)
    }

    /// The whole units that drain in `span`, and the fraction over, in parts of `period`.
    pub(super) fn drained_in(&self, span: Micros) -> (u64, u64) {
        let (parts, period) = (u128::from(span) * u128::from(self.limit), u128::from(self.period));
        ((parts / period).min(u128::from(100 * MAX_LIMIT)) as u64, (parts % period) as u64)
    }
}
