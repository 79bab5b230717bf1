//! How budgets are named in Redis. Changing anything here makes a new format version.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::{
    policy::{BudgetKey, PARTITIONS},
    store::Item,
};

const VERSION: u8 = 1;
const SLOTS: usize = 16384;

/// The hash tag of a partition's keys, and the Cluster slot that it puts them in.
#[derive(Clone, Copy, Default)]
struct Tag {
    number: u32,
    slot: u16,
}

/// For each equal range of Cluster slots, the smallest number that hashes into it.
static TAGS: LazyLock<[Tag; PARTITIONS]> = LazyLock::new(|| {
    let mut tags = [Tag::default(); PARTITIONS];
    for number in (0..10_000).rev() {
        let slot = slot_of(number.to_string().as_bytes());
        tags[usize::from(slot) / (SLOTS / PARTITIONS)] = Tag { number, slot };
    }
    tags
});

/// Applies Redis Cluster's rule: it hashes the text in the first braces if there is any, else the whole key.
pub fn slot_of(key: &[u8]) -> u16 {
    let after_brace = memchr::memchr(b'{', key).map(|at| &key[at + 1..]);
    let tag = after_brace.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % SLOTS as u16
}

pub fn slot_of_item(item: &Item) -> u16 {
    match &item.place.classic_key {
        Some(classic) => slot_of(&classic.name),
        None => TAGS[usize::from(item.key.partition)].slot,
    }
}

pub fn slot_of_partition(partition: usize) -> u16 {
    TAGS[partition].slot
}

/// Builds key names of the form `PREFIX:VERSION:{TAG}:DIGEST`.
#[derive(Clone)]
pub struct KeyFormat {
    stems: Box<[String]>,
}

impl KeyFormat {
    pub fn new(prefix: &str) -> Self {
        let stem = |tag: &Tag| format!("{prefix}:{VERSION}:{{{}}}:", tag.number);
        Self { stems: TAGS.iter().map(stem).collect() }
    }

    /// Returns a key that has a word in place of the digest, for data other than a budget.
    pub fn special(&self, partition: usize, name: &str) -> String {
        format!("{}{name}", self.stems[partition])
    }

    /// The first key of a partition's scripts behind a proxy. Release 0.2 keeps its reservations there.
    pub fn routing_key(&self, partition: usize) -> String {
        self.special(partition, "reservations")
    }

    pub fn name(&self, item: &Item) -> Vec<u8> {
        if let Some(classic) = &item.place.classic_key {
            return classic.name.to_vec();
        }
        let mut name = String::new();
        self.write(&item.key, &mut name);
        name.into()
    }

    /// Writes the key's name into `name`, replacing its contents.
    pub fn write(&self, key: &BudgetKey, name: &mut String) {
        name.clear();
        name.push_str(&self.stems[usize::from(key.partition)]);
        BASE64_URL_SAFE_NO_PAD.encode_string(key.digest, name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Owners, testing};

    /// Every later release must find the keys that an earlier one stored.
    #[test]
    fn a_budget_keeps_its_name() {
        let policy =
            testing::rules("- { key: k, rate_limit: { unit: hour, requests_per_unit: 1 } }");
        let (rule, entries, mut name) = (&policy.rules[0], testing::entries("k=v"), String::new());
        let key = Owners::new("test", &entries, &rule.path).key(&rule.limits[0]);
        KeyFormat::new("penstock").write(&key, &mut name);
        assert_eq!(name, "penstock:1:{78}:utul3Yc854ZFQb9TgpU2kg");
    }

    #[test]
    fn each_partition_has_its_own_range_of_slots() {
        for (partition, tag) in TAGS.iter().enumerate() {
            assert_eq!(usize::from(tag.slot) * PARTITIONS / SLOTS, partition);
        }
    }
}
