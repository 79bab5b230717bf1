//! Makes a call subject to a pause, and turns a settle's pause into an item.

use std::time::UNIX_EPOCH;

use super::{policy::LONGEST, store::PauseCheck};
use crate::{
    features::store::ItemFeatures,
    limiter::{Descriptor, Request},
    policy::Limit,
    store::Item,
    time::{self, MINUTE, Micros, SECOND},
};

/// A pause needs a reservation to settle. This is its hold, if the pausable limit has none.
pub const DEFAULT_HOLD: Micros = MINUTE;

/// On other responses, such as 202 or a redirect, `Retry-After` concerns only the one request.
const PAUSING_STATUSES: [u32; 2] = [429, 503];

/// A refund is not subject to a pause. A call that is free still reaches the provider, so it is.
pub fn plan(limit: &Limit, descriptor: &Descriptor) -> Option<PauseCheck> {
    (limit.features.is_pausable && !descriptor.refund).then_some(PauseCheck { until: 0 })
}

/// Returns an item that pauses the budget of `charge`, and changes nothing else.
pub fn pausing(charge: &Item, asked_at: Micros, span: Micros) -> Item {
    let pause = PauseCheck { until: asked_at + span.min(LONGEST) };
    let features = ItemFeatures::NONE.edited(|checks| checks.pause = Some(pause));
    Item { features, ..charge.with_params(charge.params().as_refund(0)) }
}

/// The pause that a request's `penstock.pause` descriptor asks for, beside a response's `status`.
pub fn asked_for(request: &Request, status: Option<u32>, now: Micros) -> Micros {
    if status.is_some_and(|status| !PAUSING_STATUSES.contains(&status)) {
        return 0;
    }
    let spans = request.descriptors.iter().filter_map(|descriptor| {
        let value = descriptor.retry_after()?;
        match descriptor.has_own_cost {
            true => Some(descriptor.cost.saturating_mul(SECOND)),
            false => read_retry_after(str::from_utf8(value).ok()?.trim(), now),
        }
    });
    spans.max().unwrap_or(0)
}

/// Reads a `Retry-After` header, which has a number of seconds or a date.
fn read_retry_after(text: &str, now: Micros) -> Option<Micros> {
    if let Ok(seconds) = text.parse::<f64>() {
        return seconds.is_finite().then_some((seconds * SECOND as f64) as Micros);
    }
    let date = httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(time::micros(date).saturating_sub(now))
}
