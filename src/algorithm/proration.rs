//! The limit of a window that a change of billing date has cut short.

use std::num::NonZeroU64;

use crate::time::Micros;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proration {
    /// The length of the shortened window.
    pub length: Micros,
    /// The length that the window would otherwise have had.
    pub whole: NonZeroU64,
    /// The part of the limit that comes from grants. It is not prorated.
    pub granted: u64,
}

impl Proration {
    /// Returns the prorated limit. It is rounded up, so that only a limit of 0 denies everything.
    pub(super) fn of(&self, limit: u64) -> u64 {
        let granted = self.granted.min(limit);
        let parts = u128::from(limit - granted) * u128::from(self.length);
        granted + parts.div_ceil(self.whole.get().into()) as u64
    }
}
