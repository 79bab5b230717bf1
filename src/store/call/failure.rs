//! Why a store gave no answer, and whether the request may have taken effect anyway.

use std::fmt;

use crate::telemetry::FailureLabel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Failure {
    pub cause: Cause,
    /// The work may have taken effect, so sending it again could do it twice.
    pub in_doubt: bool,
    /// The store's name. The store's user adds it, with [`Self::of`].
    pub store: Option<&'static str>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)?;
        self.store.map_or(Ok(()), |name| write!(f, " (store: {name})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("the store is not reachable")]
    Unavailable,
    #[error("the store did not answer in time")]
    TimedOut,
    #[error("too many calls are waiting for the store")]
    Overloaded,
    #[error(
        "a budget's key in the store holds something else, or the store cannot hold the call's values"
    )]
    Unreadable,
    #[error("Redis has no room for a new budget")]
    Full,
    /// The groups that [`Call::split`](super::Call::split) returns may still succeed as separate calls.
    #[error("the call's keys are moving between Redis nodes")]
    Scattered,
}

impl Cause {
    pub fn not_run(self) -> Failure {
        Failure { cause: self, in_doubt: false, store: None }
    }

    pub fn in_doubt(self) -> Failure {
        Failure { cause: self, in_doubt: true, store: None }
    }

    pub fn label(self) -> FailureLabel {
        match self {
            Self::Unavailable | Self::Scattered => FailureLabel::Unavailable,
            Self::TimedOut => FailureLabel::TimedOut,
            Self::Overloaded => FailureLabel::Overloaded,
            Self::Full => FailureLabel::Full,
            Self::Unreadable => FailureLabel::Unreadable,
        }
    }
}

impl Failure {
    pub fn of(self, store: &'static str) -> Self {
        Self { store: self.store.or(Some(store)), ..self }
    }

    /// Whether the same work is safe to send again, and may then succeed.
    pub fn can_retry(self) -> bool {
        !self.in_doubt && self.cause != Cause::Unreadable
    }
}
