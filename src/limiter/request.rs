//! A call, in terms that belong to no wire format.

use std::borrow::Cow;

use bytes::Bytes;

use crate::{
    features::pricing::Amounts,
    policy::{Entry, PolicySet},
    time::{Instant, Micros},
};

#[derive(Clone)]
pub struct Request {
    pub domain: Bytes,
    pub descriptors: Vec<Descriptor>,
    pub amounts: Amounts,
    /// Makes a repeat of the call free.
    pub request_id: Option<String>,
    /// When the answer must be on its way.
    pub deadline: Option<Instant>,
    /// The caller waits for its turn in a leaky bucket itself.
    pub no_wait: bool,
}

impl Request {
    /// From a caller with no deadline, who does its own waiting.
    pub fn new(domain: Bytes, descriptors: Vec<Descriptor>) -> Self {
        let amounts = Amounts::new();
        Self { domain, descriptors, amounts, request_id: None, deadline: None, no_wait: true }
    }

    /// With its values as the domain's `keys` spell them.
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

    /// The reservation that it settles, if that is what it is for.
    pub fn settles(&self) -> Option<&[u8]> {
        self.only_value_of("penstock.settle").map(|id| &id[..])
    }

    /// The amount that its cost stands for, if that is what it is for.
    pub fn amount_name(&self) -> Option<&Bytes> {
        self.only_value_of("penstock.amount")
    }

    /// Whether its cost is the status of a response.
    pub(super) fn gives_status(&self) -> bool {
        self.only_value_of("penstock.status").is_some()
    }

    pub fn says_overloaded(&self) -> bool {
        self.gives_status() && self.has_own_cost && [429, 503, 504].contains(&self.cost)
    }

    /// Whether it is for Penstock itself, and not to be matched.
    pub fn is_instruction(&self) -> bool {
        self.settles().is_some() || self.amount_name().is_some() || self.gives_status()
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
