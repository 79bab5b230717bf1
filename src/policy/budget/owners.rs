//! Hashes a descriptor's entries into the owner half of a budget's identity.

use std::sync::Arc;

use super::{Identity, scope::groups};
use crate::policy::{BudgetKey, Entry, Limit, Step};

/// Computes the budget keys of one descriptor.
pub struct Owners<'a> {
    domain: &'a str,
    entries: &'a [Entry],
    /// The matched rule's path. Empty if the rule's patterns are to be ignored.
    path: &'a [Arc<Step>],
    /// Caches the last owner that was hashed, with the `by` that it was hashed for.
    latest: Option<(Option<Arc<[u8]>>, BudgetKey)>,
}

impl<'a> Owners<'a> {
    pub fn new(domain: &'a str, entries: &'a [Entry], path: &'a [Arc<Step>]) -> Self {
        Self { domain, entries, path, latest: None }
    }

    pub fn key(&mut self, limit: &Limit) -> BudgetKey {
        let scope = &limit.scope;
        let owner = match &self.latest {
            Some((by, owner)) if *by == scope.by => *owner,
            _ => self.latest.insert((scope.by.clone(), self.owner(scope.by.as_deref()))).1,
        };
        BudgetKey {
            digest: (u128::from_le_bytes(owner.digest) ^ scope.meter).to_le_bytes(),
            ..owner
        }
    }

    /// Returns a digest of the whole descriptor, ignoring `by` and `share_threshold`.
    pub fn descriptor_digest(&mut self) -> u128 {
        let owner = Self::new(self.domain, self.entries, &[]).owner(None);
        if self.path.iter().all(|step| !step.share_threshold) {
            self.latest = Some((None, owner));
        }
        u128::from_le_bytes(owner.digest)
    }

    /// Returns the name of a regex group and the text that it captured from its entry's value.
    fn group(&self, number: usize) -> Option<(&[u8], &[u8])> {
        let (position, name) = groups(self.path).nth(number)?;
        Some((name.as_bytes(), self.path[position].group(name, &self.entries[position])?))
    }

    /// Calls `add` with each key and value that identifies this limit's owner.
    pub fn describe(&self, limit: &Limit, mut add: impl FnMut(&[u8], &[u8])) {
        self.for_each_part(limit.scope.by.as_deref(), |key, value, _| add(key, value));
    }

    fn owner(&self, by: Option<&[u8]>) -> BudgetKey {
        let mut identity = Identity::new(b'o');
        identity.text(self.domain.as_bytes());
        self.for_each_part(by, |key, value, is_pattern| {
            identity.text(key);
            // The flag distinguishes a pattern from a value with the same text.
            identity.bytes([is_pattern.into()]);
            identity.text(value);
        });
        let (digest, spare) = identity.digest();
        BudgetKey::new(digest, spare)
    }

    pub fn for_each_part(&self, by: Option<&[u8]>, mut visit: impl FnMut(&[u8], &[u8], bool)) {
        let mut add = |position: usize| {
            let (key, value) = match self.entries.get(position) {
                Some(entry) => (&entry.key[..], &entry.value[..]),
                None => self.group(position - self.entries.len()).unwrap_or_default(),
            };
            let shared = self.path.get(position).and_then(|step| step.shared_pattern());
            visit(key, shared.map_or(value, str::as_bytes), shared.is_some());
        };
        match by {
            Some(positions) => positions.iter().for_each(|&position| add(position.into())),
            None => (0..self.entries.len()).for_each(add),
        }
    }
}
