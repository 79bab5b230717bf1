//! Finds the calendar that applies to one caller.

use super::algorithm::Calendar;
use crate::{
    limiter::{Applied, Descriptor, Shared},
    policy::Limit,
    telemetry::{Caller, shown, shown_entries},
};

/// Returns the limit's calendar, anchored at the descriptor's billing date. None if the limit takes no date
/// from the descriptor, or if the date cannot be read.
pub fn anchored(limit: &Limit, descriptor: &Descriptor) -> Option<Box<Calendar>> {
    let given = &descriptor.entries[usize::from(limit.features.anchor_entry?)].value;
    limit.features.calendar.as_ref()?.anchored_at(given).map(Box::new)
}

impl Applied<'_> {
    pub fn calendar(&self) -> Option<&Calendar> {
        self.anchored.as_deref().or(self.limit.features.calendar.as_ref())
    }

    pub fn has_unreadable_anchor(&self) -> bool {
        self.limit.features.anchor_entry.is_some()
            && self.limit.features.calendar.is_some()
            && self.anchored.is_none()
    }
}

pub fn warn_of_anchor(shared: &Shared, who: Caller, is_secret: impl Fn(&[u8]) -> bool) {
    if let Some(suppressed) = shared.anchor_log_cap.admit(1, shared.clock.now()) {
        let (domain, descriptor) =
            (&*shown(who.domain, false), shown_entries(who.entries, is_secret));
        tracing::warn!(domain, descriptor, suppressed, "the anchor is not a date or a time");
    }
}
