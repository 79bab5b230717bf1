//! How budgets are named in Redis. Changing anything here makes a new format version.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::policy::{BudgetKey, PARTITIONS};

const VERSION: u8 = 1;
const SLOTS: usize = 16384;

/// For each equal range of Cluster slots, the smallest number that hashes into it, and its slot.
static TAGS: LazyLock<[(u32, u16); PARTITIONS]> = LazyLock::new(|| {
    let mut tags = [(0, 0); PARTITIONS];
    for tag in (0..10_000).rev() {
        let slot = slot_of(tag.to_string().as_bytes());
        tags[usize::from(slot) / (SLOTS / PARTITIONS)] = (tag, slot);
    }
    tags
});

/// By Redis Cluster's rule: the text in the first braces, if there is any, else the whole key.
pub fn slot_of(key: &[u8]) -> u16 {
    let after_brace = memchr::memchr(b'{', key).map(|at| &key[at + 1..]);
    let tag = after_brace.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % SLOTS as u16
}

pub fn slot_of_budget(key: &BudgetKey) -> u16 {
    key.slot.unwrap_or(TAGS[usize::from(key.partition)].1)
}

/// `PREFIX:VERSION:{TAG}:DIGEST`
#[derive(Clone)]
pub struct KeyFormat {
    stems: Box<[String]>,
}

impl KeyFormat {
    pub fn new(prefix: &str) -> Self {
        Self {
            stems: TAGS.iter().map(|(tag, _)| format!("{prefix}:{VERSION}:{{{tag}}}:")).collect(),
        }
    }

    /// A key that is not a budget's.
    pub fn special(&self, partition: usize, name: &str) -> String {
        format!("{}{name}", self.stems[partition])
    }

    pub fn name(&self, key: &BudgetKey) -> String {
        let mut name = String::new();
        self.write(key, &mut name);
        name
    }

    /// Replaces the contents of `name`.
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

    /// What a release stored must open in every later one.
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
        for (partition, &(_, slot)) in TAGS.iter().enumerate() {
            assert_eq!(usize::from(slot) * PARTITIONS / SLOTS, partition);
        }
    }
}
