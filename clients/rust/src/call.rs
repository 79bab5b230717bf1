//! What is asked of Penstock.

use std::collections::HashMap;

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
    /// The service turned the call away, or timed out. It lowers an adaptive limit.
    pub overloaded: bool,
}

impl Usage {
    pub(crate) fn has_cost(&self) -> bool {
        self.cost.iter().chain(self.amounts.values()).any(|&figure| figure > 0)
    }
}
