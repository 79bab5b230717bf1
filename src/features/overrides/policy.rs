//! The keys under which operators' overrides are stored.

use bytes::Bytes;

use crate::{
    algorithm::Rate,
    policy::{BudgetKey, Entry, Limit, Owners, Rule, Target, budget::Identity},
};

/// Where the overrides of one limit for one descriptor are found.
#[derive(Clone, Copy, Debug)]
pub struct OverrideKeys {
    /// The key for the whole descriptor, leaving out the billing date in any `anchor` entry.
    pub descriptor: u128,
    /// The key with the billing date included, as release 0.2.0 stored it. None if there is no such date.
    pub dated: Option<u128>,
    /// The key for the budget's owner.
    pub owner: u128,
}

/// The part of [`OverrideKeys`] that all limits of a descriptor share.
#[derive(Clone, Copy)]
pub struct DescriptorDigests {
    whole: u128,
    undated: u128,
}

impl DescriptorDigests {
    /// `owners` must have been made from the same entries.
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
    /// If the target is an owner, only the `owner` key is meaningful.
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
    /// Returns this limit with an operator's numbers. An algorithm without a burst ignores `burst`.
    pub fn with_numbers(&self, limit: Option<u64>, burst: Option<u64>) -> Self {
        let written = self.rate.algorithm;
        let algorithm = burst.and_then(|burst| written.with_burst(burst)).unwrap_or(written);
        let rate = Rate { algorithm, limit: limit.unwrap_or(self.rate.limit), ..self.rate };
        Self { rate, ..self.clone() }
    }
}

impl BudgetKey {
    /// The key of an override on this budget's owner.
    pub fn of_override(&self) -> u128 {
        u128::from_le_bytes(self.tagged(b"a budget's limit").digest)
    }
}

/// Identifies a limit in override keys: by its name or, if it has none, by its position in the rule.
pub fn limit_tag(name: Option<&str>, place: usize) -> u128 {
    let mut identity = Identity::new(b'v');
    identity.text(name.unwrap_or_default().as_bytes());
    identity.bytes(name.is_none().then_some(place as u8));
    u128::from_le_bytes(identity.digest().0)
}
