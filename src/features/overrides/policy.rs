//! The keys under which operators' overrides are stored.

use bytes::Bytes;

use crate::{
    algorithm::Rate,
    policy::{BudgetKey, Entry, Limit, Owners, Rule, Target, budget::Identity},
};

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
        let mut anchors =
            rule.limits.iter().filter_map(|limit| limit.features.anchor_entry).peekable();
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

impl Limit {
    /// This limit with an operator's numbers. An algorithm that has no burst ignores one.
    pub fn with_numbers(&self, limit: Option<u64>, burst: Option<u64>) -> Self {
        let own = self.rate.algorithm;
        let algorithm = burst.and_then(|burst| own.with_burst(burst)).unwrap_or(own);
        let rate = Rate { algorithm, limit: limit.unwrap_or(self.rate.limit), ..self.rate };
        Self { rate, ..self.clone() }
    }
}

impl BudgetKey {
    /// The key of an override on its owner.
    pub fn of_override(&self) -> u128 {
        u128::from_le_bytes(self.tagged(b"a budget's limit").digest)
    }
}

/// A limit is known to an override by its name or, with none, by its place in the rule.
pub fn limit_tag(name: Option<&str>, place: usize) -> u128 {
    let mut identity = Identity::new(b'v');
    identity.text(name.unwrap_or_default().as_bytes());
    identity.bytes(name.is_none().then_some(place as u8));
    u128::from_le_bytes(identity.digest().0)
}
