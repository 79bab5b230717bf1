//! Copies overrides and grants from the default store to the store and key where they belong.
//!
//! Release 0.2.0 kept them all in the default store, and made the billing date part of an override's key.
//! Such an *original* is left in place for replicas of that release. Its copy tracks changes to it until an
//! operator changes the copy, and once the copy has expired the original is removed.
//!
//! A copy is written only if its key still holds what this replica last saw there. So any number of replicas
//! can migrate concurrently and repeatedly, without undoing an operator's later change.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use prost::Message;

use super::{
    Overrides,
    changes::ended,
    details::{Details, Original},
    table::Record,
};
use crate::{
    features::overrides::store::{Allowance, Edit, Edited, Expected, Position, StoredOverride},
    limiter::Rules,
    policy::{Entry, Naming, Target},
    proto::v1,
    store::{Failure, StoreId},
    telemetry::why_inexact,
    time,
};

/// How many overrides are migrated after each fresh read of the default store.
const BATCH: usize = 200;
const LONGEST_REST: Duration = Duration::from_secs(5);

/// The key of an original, and the key of its copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    from: u128,
    to: u128,
}

enum Step {
    Write(Allowance, Vec<u8>),
    RemoveOriginal(Allowance),
}

impl Step {
    fn write(
        StoredOverride { allowance, description, .. }: StoredOverride,
        from: Original,
    ) -> Self {
        let details = Details { original: Some(from), ..Details::of(&description) };
        let message = v1::Override::decode(&description[..]).unwrap_or_default();
        Self::Write(allowance, details.before(&message.encode_to_vec()))
    }
}

impl Overrides {
    /// Migrates, unless the policy and both stores' tables are unchanged since the `last` run.
    pub(super) async fn migrate_changes(
        &self,
        store: StoreId,
        last: &mut (Weak<Rules>, [u64; 2]),
    ) -> Result<(), Failure> {
        let rules = self.shared.rules();
        let changes = [StoreId::DEFAULT, store].map(|id| self.table(id).changes());
        let is_same = last.0.as_ptr() == Arc::as_ptr(&rules) && last.1 == changes;
        if !is_same && self.are_read(StoreId::DEFAULT) && self.are_read(store) {
            let started = time::now();
            self.migrate(&rules, store).await?;
            *last = (Arc::downgrade(&rules), changes);
            // A run scans every override, so pause to leave time for other work if they keep changing.
            tokio::time::sleep(((time::now() - started) * 10).min(LONGEST_REST)).await;
        }
        Ok(())
    }

    pub async fn migrate(&self, rules: &Rules, store: StoreId) -> Result<(), Failure> {
        let (destination, default) = (self.of(store), self.of(StoreId::DEFAULT));
        let mut copied = 0;
        for batch in self.pairs_with_work(rules, store).await.chunks(BATCH) {
            // Read the copies first, so that an original removed along with its copy is seen to be gone.
            let found: Vec<_> =
                batch.iter().map(|pair| destination.table.record(pair.to)).collect();
            let steps: Vec<_> = {
                let mut position = default.table.position.lock().await;
                default.follow(&mut position).await?;
                let step = |(&pair, &found)| self.step(store, pair, found, *position);
                batch.iter().zip(&found).map(step).collect()
            };
            for ((pair, found), step) in batch.iter().zip(found).zip(steps) {
                match step {
                    Some(Step::Write(allowance, description)) => {
                        let details = found.map(|record| record.details.encode_to_vec());
                        let expected = match found.zip(details.as_deref()) {
                            Some((found, details)) => Expected::Override(found.allowance, details),
                            None => Expected::Nothing,
                        };
                        let edit = Edit::SetIf(expected, allowance, &description);
                        copied += usize::from(
                            destination.edit(pair.to, edit).await? == Edited::WasAbsent,
                        );
                    }
                    Some(Step::RemoveOriginal(allowance)) => {
                        default.edit(pair.from, Edit::Expire(allowance)).await?;
                    }
                    None => {}
                }
            }
        }
        if copied > 0 {
            let store = &self.stores.catalog.get(store).name;
            tracing::info!(
                store,
                copied,
                "overrides and grants are copied to their budgets' store"
            );
        }
        Ok(())
    }

    async fn pairs_with_work(&self, rules: &Rules, store: StoreId) -> Vec<Pair> {
        let (destination, default) = (self.table(store), self.table(StoreId::DEFAULT));
        let mut pairs = BTreeSet::new();
        for to in destination.keys_where(|record| record.details.original.is_some()) {
            let original = destination.record(to).and_then(|record| record.details.original);
            pairs.extend(original.map(|original| Pair { from: original.key(), to }));
        }
        let mut limits = rules.policy.rules.iter().flat_map(|rule| &*rule.limits);
        let may_have_originals = match store {
            StoreId::DEFAULT => limits.any(|limit| limit.features.anchor_entry.is_some()),
            _ => limits.any(|limit| rules.store_of(limit) == store),
        };
        let keys = if may_have_originals { default.keys() } else { Vec::new() };
        for some in keys.chunks(BATCH) {
            for stored in some.iter().filter_map(|&key| default.stored(key)) {
                let from = stored.key;
                let wanted = |&(id, to): &_| id == store && (id, to) != (StoreId::DEFAULT, from);
                let to = destinations(rules, &stored).into_iter().find(wanted);
                pairs.extend(to.map(|(_, to)| Pair { from, to }));
            }
            tokio::task::yield_now().await;
        }
        let position = *default.position.lock().await;
        let has_work =
            |pair: &Pair| self.step(store, *pair, destination.record(pair.to), position).is_some();
        pairs.into_iter().filter(has_work).collect()
    }

    /// What to do about an original, given what was `found` under its copy's key, and the `position`
    /// up to which the default store has been followed.
    fn step(
        &self,
        store: StoreId,
        pair: Pair,
        found: Option<Record>,
        position: Position,
    ) -> Option<Step> {
        let (default, now) = (self.table(StoreId::DEFAULT), self.of(store).now());
        let original = default.record(pair.from).filter(|record| now < record.allowance.expires);
        let here = Original::new(pair.from, position.epoch.unwrap_or(0), position.version);
        let copy = || Some(Step::write(default.stored(pair.from)?, here));
        let Some(found) = found else { return original.and_then(|_| copy()) };
        let has_ended = found.allowance.expires <= now;
        let Some(copied) = found.details.original else {
            return original
                .filter(|_| has_ended)
                .map(|record| Step::RemoveOriginal(record.allowance));
        };
        // A different epoch means another region's default store, or one that has lost its data.
        let is_same = (copied.key(), copied.epoch) == (pair.from, here.epoch);
        let is_behind = is_same && copied.version < here.version;
        if is_same && here.version < copied.version {
            // The default store was restored to an older state, so the copy must stop tracking it.
            let stored = self.table(store).stored(pair.to)?;
            return Some(Step::write(stored, Original::new(pair.from, 0, 0)));
        }
        match original {
            Some(record) if is_behind && record.allowance != found.allowance => copy(),
            // If a descriptor has several originals, the next one replaces a copy that has expired.
            Some(_) if has_ended && copied.key() != pair.from => copy(),
            None if is_behind && !has_ended => {
                let details = Details { original: Some(here), ..Details::default() };
                Some(Step::Write(ended(now), details.before(&[])))
            }
            _ => None,
        }
    }

    /// Whether the record is an original that a record under the undated key has superseded.
    pub fn is_replaced(&self, stored: &StoredOverride) -> bool {
        let rules = self.shared.rules();
        if !rules.policy.has_anchor_keys {
            return false;
        }
        let is_taken = |(store, key): (StoreId, u128)| {
            key != stored.key
                && self.table(store).record(key).is_some_and(|record| {
                    record.details.original.is_none_or(|original| original.key() == stored.key)
                })
        };
        destinations(&rules, stored).into_iter().any(is_taken)
    }
}

/// The store and key under which a record belongs. If digests in its description hide which rule it is for,
/// it belongs in the store of every limit that it could be for.
fn destinations(rules: &Rules, stored: &StoredOverride) -> Vec<(StoreId, u128)> {
    let Ok(message) = v1::Override::decode(&stored.description[..]) else { return Vec::new() };
    let v1::Override { domain, entries, name, owner, .. } = message;
    let entries: Vec<_> =
        entries.into_iter().map(|entry| Entry::new(entry.key, entry.value)).collect();
    let is_owner = owner == Some(true);
    let naming = if is_owner { Naming::Owner } else { Naming::Either };
    let is_exact = entries.iter().all(|entry| why_inexact(entry, true).is_none());
    if is_exact && let Ok(target) = rules.policy.target(&domain, entries.clone(), &name, naming) {
        let keys = rules.policy.has_anchor_keys.then(|| target.override_keys());
        let undated = keys.filter(|keys| keys.dated == Some(stored.key));
        let key = undated.map_or(stored.key, |keys| keys.descriptor);
        return vec![(rules.store_of(target.limit), key)];
    }
    let targets = Target::all_with_keys(&rules.policy, &domain, &entries, &name, is_owner);
    let stores: indexmap::IndexSet<_> =
        targets.map(|target| rules.store_of(target.limit)).collect();
    stores.into_iter().map(|store| (store, stored.key)).collect()
}
