//! Tells the store which of a call's items can cause an event.

use super::algorithm::Shares;
use crate::{
    limiter::{Descriptor, Shared},
    policy::Limit,
};

/// Under `--shadow` nothing is denied or billed, so nobody is told.
pub fn shares_of<'l>(shared: &Shared, limit: &'l Limit) -> Option<&'l Shares> {
    limit.features.notify.as_ref().filter(|_| !shared.settings.shadow)
}

/// Neither a read nor a refund is a denial.
pub fn alerts_on_denial(shared: &Shared, limit: &Limit, descriptor: &Descriptor) -> bool {
    shares_of(shared, limit).is_some() && descriptor.cost > 0 && !descriptor.refund
}
