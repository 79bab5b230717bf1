//! A request to the limiter, independent of any wire format.

use std::borrow::Cow;

use bytes::Bytes;

use crate::{
    features::pricing::Amounts,
    policy::{Entry, INSTRUCTION_KEYS, PolicySet},
    time::{Instant, Micros},
};

#[derive(Clone)]
pub struct Request {
    pub domain: Bytes,
    pub descriptors: Vec<Descriptor>,
    pub amounts: Amounts,
    /// A repeat of the call with the same id is not charged again.
    pub request_id: Option<String>,
    /// The time by which the answer must be sent.
    pub deadline: Option<Instant>,
    /// The caller does its own waiting for a leaky bucket, so the server must not hold the call.
    pub no_wait: bool,
}

impl Request {
    /// Makes a request from a caller that has no deadline and does its own waiting.
    pub fn new(domain: Bytes, descriptors: Vec<Descriptor>) -> Self {
        let amounts = Amounts::new();
        Self { domain, descriptors, amounts, request_id: None, deadline: None, no_wait: true }
    }

    /// Returns the request with its values normalized as the domain's `keys` specify.
    pub fn normalized(&self, policy: &PolicySet) -> Cow<'_, Self> {
        let mut request = Cow::Borrowed(self);
        let Some(keys) = policy.keys_of(&self.domain) else { return request };
        for (index, descriptor) in self.descriptors.iter().enumerate() {
            for (position, entry) in descriptor.entries.iter().enumerate() {
                if let Some(normalized) = keys.normalized(entry) {
                    request.to_mut().descriptors[index].entries[position] = normalized;
                }
            }
        }
        request
    }
}

#[derive(Clone)]
pub struct Descriptor {
    pub entries: Vec<Entry>,
    pub cost: u64,
    /// Whether the cost was given for this descriptor.
    pub has_own_cost: bool,
    pub refund: bool,
    pub rate: Option<RateOverride>,
}

impl Descriptor {
    pub fn costing(entries: Vec<Entry>, cost: u64) -> Self {
        Self { entries, cost, has_own_cost: true, refund: false, rate: None }
    }

    /// The reservation id, if this is a `penstock.settle` descriptor.
    pub fn settles(&self) -> Option<&[u8]> {
        self.only_value_of("penstock.settle").map(|id| &id[..])
    }

    /// The name of the amount that the cost gives, if this is a `penstock.amount` descriptor.
    pub fn amount_name(&self) -> Option<&Bytes> {
        self.only_value_of("penstock.amount")
    }

    /// A response's code, if this is a `penstock.status` descriptor with a cost of its own.
    pub fn status(&self) -> Option<u32> {
        self.only_value_of("penstock.status").filter(|_| self.has_own_cost)?;
        self.cost.try_into().ok()
    }

    /// The value, if this is a `penstock.pause` descriptor.
    pub fn retry_after(&self) -> Option<&Bytes> {
        self.only_value_of("penstock.pause")
    }

    /// Whether this descriptor is an instruction to Penstock, rather than something to match against rules.
    pub fn is_instruction(&self) -> bool {
        matches!(&self.entries[..], [entry] if INSTRUCTION_KEYS.iter().any(|&key| entry.key == key))
    }

    fn only_value_of(&self, key: &str) -> Option<&Bytes> {
        match &self.entries[..] {
            [entry] if entry.key == key => Some(&entry.value),
            _ => None,
        }
    }
}

/// A rate that the caller asks for.
#[derive(Clone, Copy)]
pub struct RateOverride {
    pub limit: u64,
    /// Zero if the caller gave no valid unit.
    pub period: Micros,
}
