//! The limit of a window that a change of billing date has cut short.

use std::num::NonZeroU64;

use crate::time::Micros;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proration {
    pub length: Micros,
    /// The length that the window would otherwise have had.
    pub whole: NonZeroU64,
    /// The part of the limit that grants have added, which counts in full.
    pub granted: u64,
}

impl Proration {
    /// Rounded up, so that only a limit of 0 denies everything.
    pub(super) fn of(&self, limit: u64) -> u64 {
        let granted = self.granted.min(limit);
        let parts = u128::from(limit - granted) * u128::from(self.length);
        granted + parts.div_ceil(self.whole.get().into()) as u64
    }
}
