//! A limit as it holds for one call.

use std::ops::Deref;

use crate::policy::Limit;

/// Like a `Cow`, but two words long: every call moves one for each of its limits, and few are changed.
pub enum InForce<'r> {
    AsWritten(&'r Limit),
    /// By an override, a grant or adapting.
    Changed(Box<Limit>),
}

impl InForce<'_> {
    pub fn changed(limit: Limit) -> Self {
        Self::Changed(limit.into())
    }

    pub fn set_number(&mut self, number: u64) {
        match self {
            Self::AsWritten(own) => *self = Self::changed(own.with_rate(number, own.rate.period)),
            Self::Changed(own) => own.rate.limit = number,
        }
    }
}

impl Deref for InForce<'_> {
    type Target = Limit;

    fn deref(&self) -> &Limit {
        match self {
            Self::AsWritten(limit) => limit,
            Self::Changed(limit) => limit,
        }
    }
}
