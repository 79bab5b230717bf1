//! Finds a descriptor's rule, one level at a time and without backtracking.

use std::{cmp::Reverse, fmt, net::IpAddr, sync::Arc};

use foldhash::HashMap;
use ipnet::IpNet;
use regex::bytes::Regex;
use smallvec::SmallVec;

use super::{Entry, Origin};

/// What a rule asks of an entry's value.
#[derive(Debug)]
pub enum Pattern {
    Any,
    Exact(Box<str>),
    /// `*` stands for any bytes.
    Wildcard(Box<str>),
    Cidr(IpNet, Box<str>),
    Regex(Regex, Box<str>),
}

/// One level of a rule's path.
#[derive(Debug)]
pub struct Step {
    pub key: Box<str>,
    pub pattern: Pattern,
    pub share_threshold: bool,
    pub value_to_metric: bool,
    pub origin: Origin,
}

impl Step {
    pub fn pattern_text(&self) -> &str {
        match &self.pattern {
            Pattern::Any => "",
            Pattern::Exact(text)
            | Pattern::Wildcard(text)
            | Pattern::Cidr(_, text)
            | Pattern::Regex(_, text) => text,
        }
    }

    /// Under `share_threshold`, the pattern's text. It names the budget in place of the caller's
    /// value, so that all values that match share one.
    pub fn shared_pattern(&self) -> Option<&str> {
        self.share_threshold.then(|| self.pattern_text())
    }

    /// For the steps that no hash lookup finds, which are tried in file order.
    fn matches_in_order(&self, entry: &Entry) -> bool {
        if self.key.contains('*') {
            // envoyproxy/ratelimit matches wildcards against `key_value`, so a key may hold one.
            let text = self.pattern_text();
            let pattern = [&*self.key, if text.is_empty() { "" } else { "_" }, text].concat();
            return wildcard_matches(&pattern, &[&entry.key[..], b"_", &entry.value].concat());
        }
        self.key.as_bytes() == entry.key
            && match &self.pattern {
                Pattern::Regex(regex, _) => regex.is_match(&entry.value),
                _ => wildcard_matches(self.pattern_text(), &entry.value),
            }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self.pattern {
            Pattern::Any => "",
            Pattern::Regex(..) => "~",
            _ => "=",
        };
        write!(f, "{}{sign}{}", self.key, self.pattern_text())
    }
}

pub(super) fn wildcard_matches(pattern: &str, value: &[u8]) -> bool {
    let mut parts = pattern.split('*').map(str::as_bytes);
    let first = parts.next().unwrap_or_default();
    let last = parts.next_back().unwrap_or_default();
    let middle = value.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest, part: &[u8]| memchr::memmem::find(rest, part).map(|at| at + part.len());
    middle
        .and_then(|middle| parts.try_fold(middle, |rest, part| Some(&rest[after(rest, part)?..])))
        .is_some()
}

#[derive(Debug)]
pub(super) struct Branch {
    pub step: Arc<Step>,
    /// The id of the rule that ends here.
    pub rule: Option<usize>,
    pub below: Option<Box<Level>>,
}

#[derive(Debug, Default)]
pub(super) struct Level {
    branches: Vec<Branch>,
    keys: HashMap<Box<[u8]>, KeyIndex>,
    /// Wildcards and regular expressions, in file order.
    in_order: indexmap::IndexMap<String, usize>,
}

/// The branches under one key, as indexes into [`Level::branches`].
#[derive(Debug, Default)]
struct KeyIndex {
    exact: HashMap<SmallVec<[u8; 16]>, usize>,
    networks: HashMap<IpNet, usize>,
    /// The prefix lengths in `networks`, longest first.
    prefix_lengths: Vec<u8>,
    any: Option<usize>,
}

impl Level {
    /// Fails with the origin of the rule that already matches the same.
    pub fn insert(&mut self, branch: Branch) -> Result<(), &Origin> {
        let step = &branch.step;
        let new_index = self.branches.len();
        let by_key = self.keys.entry(step.key.as_bytes().into()).or_default();
        let matching_index = *match &step.pattern {
            Pattern::Any if !step.key.contains('*') => by_key.any.get_or_insert(new_index),
            Pattern::Exact(value) => {
                by_key.exact.entry(value.as_bytes().into()).or_insert(new_index)
            }
            Pattern::Cidr(network, _) => {
                if !by_key.prefix_lengths.contains(&network.prefix_len()) {
                    by_key.prefix_lengths.push(network.prefix_len());
                    by_key.prefix_lengths.sort_by_key(|&length| Reverse(length));
                }
                by_key.networks.entry(*network).or_insert(new_index)
            }
            _ => self.in_order.entry(format!("{}:{step}", step.key.len())).or_insert(new_index),
        };
        if matching_index != new_index {
            return Err(&self.branches[matching_index].step.origin);
        }
        self.branches.push(branch);
        Ok(())
    }

    pub fn find(&self, entries: &[Entry]) -> Option<usize> {
        let (last, above) = entries.split_last()?;
        let level =
            above.iter().try_fold(self, |level, entry| level.choose(entry)?.below.as_deref());
        level?.choose(last)?.rule
    }

    /// In file order.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.branches.iter().map(|branch| &*branch.step)
    }

    pub fn levels_below(&self) -> impl Iterator<Item = &Self> {
        self.branches.iter().filter_map(|branch| branch.below.as_deref())
    }

    /// The branch that takes any value of a key.
    pub fn catch_all(&self, key: &[u8]) -> Option<&Branch> {
        Some(&self.branches[self.keys.get(key)?.any?])
    }

    pub fn choose(&self, entry: &Entry) -> Option<&Branch> {
        let by_key = self.keys.get(&entry.key[..]);
        let matches = |&index: &usize| self.branches[index].step.matches_in_order(entry);
        let index = by_key
            .and_then(|by_key| by_key.by_value(&entry.value))
            .or_else(|| self.in_order.values().copied().find(matches))
            .or_else(|| by_key?.any)?;
        Some(&self.branches[index])
    }
}

impl KeyIndex {
    fn by_value(&self, value: &[u8]) -> Option<usize> {
        self.exact.get(value).copied().or_else(|| self.by_network(value))
    }

    /// The value may be an address, or a network as Envoy's `masked_remote_address` sends it.
    fn by_network(&self, value: &[u8]) -> Option<usize> {
        if self.networks.is_empty() {
            return None;
        }
        let text = str::from_utf8(value).ok()?;
        let host = text.parse().map(|address: IpAddr| IpNet::from(address.to_canonical()));
        let within = host.or_else(|_| text.parse::<IpNet>()).ok()?;
        let lengths = self.prefix_lengths.iter().filter(|&&length| length <= within.prefix_len());
        lengths
            .filter_map(|&length| IpNet::new(within.addr(), length).ok())
            .find_map(|network| self.networks.get(&network.trunc()).copied())
    }
}
