//! What is asked of Penstock.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, StatusCode, header::RETRY_AFTER};

use crate::wire::{CheckRequest, Descriptor, Entry};

/// Some descriptors of one domain, which are decided together.
#[derive(Clone, Debug)]
#[must_use]
pub struct Call(pub(crate) CheckRequest);

impl Call {
    /// The domain picks the policy.
    pub fn new(domain: impl Into<String>) -> Self {
        // The client does a leaky bucket's waiting, so that a call's deadline can be short.
        Self(CheckRequest { domain: domain.into(), no_wait: true, ..CheckRequest::default() })
    }

    /// Adds one that costs 1. Its keys and values are in the order in which the policy nests them.
    pub fn descriptor(
        self,
        entries: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.descriptor_costing(entries, 1)
    }

    /// A cost of 0 only reads. Under `hold`, the cost is an estimate.
    pub fn descriptor_costing(
        mut self,
        entries: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
        cost: u64,
    ) -> Self {
        let entries =
            entries.into_iter().map(|(key, value)| Entry { key: key.into(), value: value.into() });
        self.0.descriptors.push(Descriptor {
            entries: entries.collect(),
            cost: Some(cost),
            refund: false,
        });
        self
    }

    /// For limits with a price list.
    pub fn amount(mut self, name: impl Into<String>, amount: u64) -> Self {
        self.0.amounts.insert(name.into(), amount);
        self
    }

    /// Makes every check of this call a repeat of the first, which is charged once. The id must be hard to
    /// guess, and no end user may choose it.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = id.into();
        self
    }
}

/// What a call has really used. Whatever it leaves out keeps its estimate.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// For limits with no `cost` of their own.
    pub cost: Option<u64>,
    /// For limits with a price list.
    pub amounts: HashMap<String, u64>,
    /// The service turned the call away, or timed out. It counts against an adaptive limit.
    pub overloaded: bool,
    /// The service's response code. The policy says which codes count as overload.
    pub status: Option<u16>,
    /// How long the call's `pausable` limits are to deny every caller, up to ten minutes.
    pub pause: Option<Duration>,
}

impl Usage {
    /// Takes `status` from the service's response, and `pause` from the `Retry-After` of a 429 or a 503.
    pub fn record_response(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.status = Some(status.as_u16());
        if [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&status) {
            self.pause = retry_after(headers).or(self.pause);
        }
    }

    /// Settling with it gives the request's whole estimate back.
    pub(crate) fn nothing_of(request: &CheckRequest) -> Self {
        let amounts = request.amounts.keys().map(|name| (name.clone(), 0)).collect();
        Self { cost: Some(0), amounts, ..Self::default() }
    }

    pub(crate) fn has_cost(&self) -> bool {
        self.cost.iter().chain(self.amounts.values()).any(|&figure| figure > 0)
    }
}

/// The header has a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}
