//! A limit's numbers, as a policy states them.

use super::{kind::Kind, list::with_every_meter};
use crate::time::{DAY, HOUR, MILLISECOND, MINUTE, Micros, SECOND, YEAR, format_span};

pub const MAX_LIMIT: u64 = 1_000_000_000_000;
pub const MIN_PERIOD: Micros = 10 * MILLISECOND;
pub const MAX_PERIOD: Micros = YEAR;

macro_rules! define_algorithm {
    ($($kind:ident = $number:literal in $module:ident [
        $($algorithm:ident $name:literal $({ $setting:ident: $type:ty = $default:expr })?)*
    ])*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Algorithm {
            /// The fixed window of envoyproxy/ratelimit, which lets a read pass when exactly nothing
            /// is left.
            Classic,
            $($($algorithm $({ $setting: $type })?,)*)*
        }

        impl Algorithm {
            /// Every algorithm that a policy can name, with its default settings.
            pub const ALL: &[Self] = &[$($(Self::$algorithm $({ $setting: $default })?,)*)*];

            pub fn name(self) -> &'static str {
                match self {
                    Self::Classic => Self::FixedWindow.name(),
                    $($(Self::$algorithm { .. } => $name,)*)*
                }
            }

            pub fn kind(self) -> Kind {
                match self {
                    Self::Classic => Kind::FixedWindow,
                    $($(Self::$algorithm { .. } => Kind::$kind,)*)*
                }
            }
        }
    };
}

with_every_meter!(define_algorithm);

/// `limit` units of cost in each `period`. For concurrency, the period is how long a permit lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub algorithm: Algorithm,
    pub limit: u64,
    pub period: Micros,
}

impl Rate {
    /// Returns how much an unused budget admits at once. "Remaining" counts down from this number.
    pub fn quota(&self) -> u64 {
        match self.algorithm {
            _ if self.limit == 0 => 0,
            Algorithm::TokenBucket { burst: Some(burst) } | Algorithm::Gcra { burst } => burst,
            Algorithm::LeakyBucket { max_delay } => self.drained_in(max_delay).whole + 1,
            _ => self.limit,
        }
    }

    /// Returns how long the whole quota takes to refill.
    pub fn quota_period(&self) -> Micros {
        if self.limit == 0 {
            return self.period;
        }
        let span = u128::from(self.quota()) * u128::from(self.period);
        span.div_ceil(self.limit.into()).try_into().unwrap_or(Micros::MAX)
    }

    pub(super) fn drained_in(&self, span: Micros) -> Drained {
        let parts = u128::from(span) * u128::from(self.limit);
        let period = u128::from(self.period);
        Drained {
            whole: (parts / period).min(u128::from(100 * MAX_LIMIT)) as u64,
            fraction: (parts % period) as u64,
        }
    }

    /// Describes the rate, for example "2 a second" or "5 every 15m".
    pub(super) fn pace_in_words(&self) -> String {
        match self.unit() {
            Some("hour") => format!("{} an hour", self.limit),
            Some(unit) => format!("{} a {unit}", self.limit),
            None => format!("{} every {}", self.limit, format_span(self.period)),
        }
    }

    /// Describes the period, for example "second" or "15m".
    pub(super) fn period_in_words(&self) -> String {
        self.unit().map_or_else(|| format_span(self.period), str::to_owned)
    }

    fn unit(&self) -> Option<&'static str> {
        let units = [(SECOND, "second"), (MINUTE, "minute"), (HOUR, "hour"), (DAY, "day")];
        units.into_iter().find(|(size, _)| *size == self.period).map(|(_, name)| name)
    }
}

/// The amount that drains from a bucket in a given time.
pub(super) struct Drained {
    pub whole: u64,
    /// The remainder, which is `fraction / period` of a unit.
    pub fraction: u64,
}
