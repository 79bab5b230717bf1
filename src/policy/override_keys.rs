//! The keys under which operators' overrides are stored.

use bytes::Bytes;

use super::{BudgetKey, Entry, Limit, Owners, Rule, Target};

/// Where the overrides of one limit for one descriptor are found.
#[derive(Clone, Copy, Debug)]
pub struct OverrideKeys {
    /// Of the whole descriptor, without the value of any `anchor` key.
    pub descriptor: u128,
    /// The same with that value, which is how 0.2.0 stored it. None if the rule has no such key.
    pub dated: Option<u128>,
    /// Of the budget's owner.
    pub owner: u128,
}

/// The part of [`OverrideKeys`] that all limits of a descriptor share.
#[derive(Clone, Copy)]
pub struct DescriptorDigests {
    whole: u128,
    undated: u128,
}

impl DescriptorDigests {
    /// `owners` is of the same entries.
    pub fn new(rule: &Rule, entries: &[Entry], owners: &mut Owners) -> Self {
        let whole = owners.descriptor_digest();
        let mut anchors = rule.limits.iter().filter_map(|limit| limit.anchor_entry).peekable();
        if anchors.peek().is_none() {
            return Self { whole, undated: whole };
        }
        let mut entries = entries.to_vec();
        anchors.for_each(|position| entries[usize::from(position)].value = Bytes::new());
        Self { whole, undated: Owners::new(&rule.domain, &entries, &[]).descriptor_digest() }
    }

    pub fn keys(self, limit: &Limit, budget: BudgetKey) -> OverrideKeys {
        OverrideKeys {
            descriptor: self.undated ^ limit.override_tag,
            dated: (self.whole != self.undated).then_some(self.whole ^ limit.override_tag),
            owner: budget.of_override(),
        }
    }
}

impl Target<'_> {
    /// Only `owner` has a meaning if the target is an owner.
    pub fn override_keys(&self) -> OverrideKeys {
        let entries = self.descriptor();
        let mut owners = Owners::new(&self.rule.domain, &entries, &[]);
        DescriptorDigests::new(self.rule, &entries, &mut owners).keys(self.limit, self.budget())
    }

    /// The key under which an override of this target is set.
    pub fn override_key(&self) -> u128 {
        let keys = self.override_keys();
        if self.is_owner { keys.owner } else { keys.descriptor }
    }
}
