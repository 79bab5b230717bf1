//! Finds the most frequent of any number of callers, in fixed memory.
//!
//! A caller hashes to a set of a few entries. If other callers hold them all, it lowers the weakest
//! one's strength by one, and takes that entry once its strength is zero. So heavy callers stay, light
//! ones pass through, and a count is never too high: it misses only the calls from before its caller
//! got an entry.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{BuildHasher, Hash, Hasher},
    ops::AddAssign,
};

use foldhash::fast::RandomState;
use serde::{Deserialize, Serialize};

use super::write_entries;
use crate::policy::Entry;

/// Entries in a set.
const WAYS: usize = 4;

/// One descriptor of a call, which is what counts are kept by.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub domain: &'a [u8],
    pub entries: &'a [Entry],
}

/// A caller as it is shown, with what was counted for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counted<C> {
    pub domain: String,
    pub descriptor: String,
    #[serde(flatten)]
    pub counts: C,
}

/// Which caller holds an entry, and how firmly.
#[derive(Clone, Copy, Default)]
struct Holder {
    hash: u64,
    /// Rises with each of its calls, and falls with each call that finds no room.
    strength: u64,
}

/// `C` is what is counted: a number, or a struct of them.
pub struct HeavyHitters<C> {
    /// Entry `way` of set `set` is `holders[set][way]` and `counted[set][way]`. They are kept apart so
    /// that a caller which finds no room reads only one cache line.
    holders: Box<[[Holder; WAYS]]>,
    counted: Box<[[Counted<C>; WAYS]]>,
    hasher: RandomState,
}

impl<C: Clone + Default + PartialEq + AddAssign> HeavyHitters<C> {
    pub fn new(size: usize) -> Self {
        let sets = size.div_ceil(WAYS);
        Self {
            holders: vec![Default::default(); sets].into(),
            counted: vec![Default::default(); sets].into(),
            hasher: RandomState::default(),
        }
    }

    /// Adds `counts` for a caller. `is_secret` is called only when the caller first gets an entry.
    pub fn add(&mut self, caller: Caller, counts: C, is_secret: impl Fn(&[u8]) -> bool) {
        let mut hasher = self.hasher.build_hasher();
        caller.domain.hash(&mut hasher);
        caller.entries.iter().for_each(|entry| (&entry.key, &entry.value).hash(&mut hasher));
        let hash = hasher.finish();
        let set = (hash >> 32) as usize % self.holders.len();
        let holders = &mut self.holders[set];
        let held = holders.iter().position(|holder| holder.hash == hash);
        let way = held.or_else(|| (0..WAYS).min_by_key(|&way| holders[way].strength)).unwrap_or(0);
        let holder = &mut holders[way];
        if held.is_none() && holder.strength > 0 {
            holder.strength -= 1;
            return;
        }
        let counted = &mut self.counted[set][way];
        if held.is_none() {
            holder.hash = hash;
            counted.domain.clear();
            counted.domain.push_str(&super::shown(caller.domain, false));
            counted.descriptor.clear();
            write_entries(&mut counted.descriptor, caller.entries, is_secret);
            counted.counts = C::default();
        }
        holder.strength += 1;
        counted.counts += counts;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Counted<C>> {
        self.counted.iter().flatten().filter(|counted| counted.counts != C::default())
    }
}

/// Sums the counts of callers that are displayed the same, and returns the top `most` by `weight`.
pub fn heaviest<C: Default + AddAssign>(
    all: impl IntoIterator<Item = Counted<C>>,
    most: usize,
    weight: impl Fn(&C) -> u64,
) -> Vec<Counted<C>> {
    let mut sums = BTreeMap::<_, C>::new();
    for Counted { domain, descriptor, counts } in all {
        *sums.entry((domain, descriptor)).or_default() += counts;
    }
    let summed = sums.into_iter().map(|((domain, descriptor), counts)| Counted {
        domain,
        descriptor,
        counts,
    });
    let mut ranked: Vec<_> = summed.filter(|caller| weight(&caller.counts) > 0).collect();
    ranked.sort_by_key(|caller| Reverse(weight(&caller.counts)));
    ranked.truncate(most);
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::entries;

    #[test]
    fn a_heavy_caller_stands_out_of_a_flood_and_is_never_overcounted() {
        let mut hitters = HeavyHitters::new(256);
        for number in 0..200_000 {
            let value = if number % 50 == 0 { "heavy".to_owned() } else { number.to_string() };
            let entries = entries(&format!("k={value}"));
            hitters.add(Caller { domain: b"d", entries: &entries }, 1, |_| false);
        }
        let first = heaviest(hitters.iter().cloned(), 1, |calls| *calls).remove(0);
        assert!(
            first.descriptor == "k=heavy" && (3_900..=4_000).contains(&first.counts),
            "{first:?}"
        );
    }
}
