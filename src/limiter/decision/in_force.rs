//! A limit with the numbers that apply to one call.

use std::ops::Deref;

use crate::policy::Limit;

/// Like a `Cow`, but only two words long. Every call moves one for each of its limits, and few are changed.
pub enum InForce<'r> {
    AsWritten(&'r Limit),
    /// Changed by an override, a grant, an adaptive limit or a shortened window.
    Changed(Box<Limit>),
}

impl InForce<'_> {
    pub fn changed(limit: Limit) -> Self {
        Self::Changed(limit.into())
    }

    pub fn set_number(&mut self, number: u64) {
        match self {
            Self::AsWritten(limit) => {
                *self = Self::changed(limit.with_rate(number, limit.rate.period))
            }
            Self::Changed(limit) => limit.rate.limit = number,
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
