//! The heaviest of any number of callers, in fixed memory.
//!
//! A caller hashes to a few places. One that finds them taken wears the weakest down by one, and
//! takes its place at zero. So heavy callers stay, light ones pass through, and a count is never too
//! high: it misses only the calls from before its caller got its place.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::RandomState;

use super::write_entries;
use crate::policy::Entry;

const WAYS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Tallied {
    pub domain: String,
    pub descriptor: String,
    pub counts: [u64; 2],
}

/// Who a count is for.
#[derive(Clone, Copy)]
pub struct Who<'a> {
    pub domain: &'a [u8],
    pub entries: &'a [Entry],
}

pub struct Tally {
    /// A hash and a strength for each place, apart from the names so that a miss reads one cache line.
    guards: Box<[[(u64, u64); WAYS]]>,
    places: Box<[Tallied]>,
    hasher: RandomState,
}

impl Tally {
    pub fn new(size: usize) -> Self {
        let sets = size.div_ceil(WAYS);
        let places = vec![Tallied::default(); sets * WAYS].into();
        Self { guards: vec![[(0, 0); WAYS]; sets].into(), places, hasher: RandomState::default() }
    }

    /// `is_secret` is asked only when the caller gets a place.
    pub fn add(&mut self, who: Who, counts: [u64; 2], is_secret: impl Fn(&Entry) -> bool) {
        let mut hasher = self.hasher.build_hasher();
        who.domain.hash(&mut hasher);
        who.entries.iter().for_each(|entry| (&entry.key, &entry.value).hash(&mut hasher));
        let hash = hasher.finish();
        let set = (hash >> 32) as usize % self.guards.len();
        let guards = &mut self.guards[set];
        let own = guards.iter().position(|(held, _)| *held == hash);
        let way = own.or_else(|| (0..WAYS).min_by_key(|&way| guards[way].1)).unwrap_or(0);
        if own.is_none() && guards[way].1 > 0 {
            guards[way].1 -= 1;
            return;
        }
        let place = &mut self.places[set * WAYS + way];
        if own.is_none() {
            place.domain.clear();
            place.domain.push_str(&super::shown(who.domain, false));
            place.descriptor.clear();
            write_entries(&mut place.descriptor, who.entries, is_secret);
            place.counts = [0; 2];
        }
        guards[way] = (hash, guards[way].1 + 1);
        place.counts = [place.counts[0] + counts[0], place.counts[1] + counts[1]];
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tallied> {
        self.places.iter().filter(|place| place.counts != [0; 2])
    }

    pub fn clear(&mut self) {
        self.guards.fill([(0, 0); WAYS]);
        self.places.iter_mut().for_each(|place| place.counts = [0; 2]);
    }
}

/// Sums those of the same name, and gives the greatest by `weight`.
pub fn heaviest(
    all: impl IntoIterator<Item = Tallied>,
    count: usize,
    weight: impl Fn([u64; 2]) -> u64,
) -> Vec<Tallied> {
    let mut sums = std::collections::BTreeMap::<_, [u64; 2]>::new();
    for Tallied { domain, descriptor, counts } in all {
        let sum = sums.entry((domain, descriptor)).or_default();
        *sum = [sum[0] + counts[0], sum[1] + counts[1]];
    }
    let named = sums.into_iter().map(|((domain, descriptor), counts)| Tallied {
        domain,
        descriptor,
        counts,
    });
    let mut ranked: Vec<_> = named.filter(|one| weight(one.counts) > 0).collect();
    ranked.sort_by_key(|one| std::cmp::Reverse(weight(one.counts)));
    ranked.truncate(count);
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::testing::entries;

    #[test]
    fn a_heavy_caller_stands_out_of_a_flood_and_is_never_overcounted() {
        let mut tally = Tally::new(256);
        for number in 0..200_000 {
            let value = if number % 50 == 0 { "heavy".to_owned() } else { number.to_string() };
            tally.add(
                Who { domain: b"d", entries: &entries(&format!("k={value}")) },
                [1, 0],
                |_| false,
            );
        }
        let first = heaviest(tally.iter().cloned(), 1, |counts| counts[0]).remove(0);
        assert!(
            first.descriptor == "k=heavy" && (3_900..=4_000).contains(&first.counts[0]),
            "{first:?}"
        );
    }
}
