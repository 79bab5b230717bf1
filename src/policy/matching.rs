//! Finds a descriptor's rule, one level at a time and without backtracking.

mod exemptions;
mod literals;
mod pattern_set;
pub mod representatives;
pub mod samples;
pub mod step;
mod trail;

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use self::{pattern_set::PatternSet, step::joined};
use super::{Entry, Pattern, Step, keys::read_network};

pub(super) use crate::wildcard::wildcard_matches;

/// Up to this many patterns are tried one by one, which is faster than a [`PatternSet`] and needs no memory.
const MAX_WITHOUT_SET: usize = 8;

#[derive(Debug)]
pub struct Branch {
    pub step: Arc<Step>,
    /// The id of the rule that ends here.
    pub rule: Option<usize>,
    pub below: Option<Box<Level>>,
}

#[derive(Debug, Default)]
pub struct Level {
    branches: Vec<Branch>,
    keys: HashMap<Box<[u8]>, KeyIndex>,
    /// The branches whose key holds a `*`.
    wildcard_keys: Option<Box<Patterns>>,
}

/// Branches with a wildcard or a regular expression, of which the first in the file wins.
#[derive(Debug, Default)]
struct Patterns {
    /// Indexes into [`Level::branches`], in file order. The map's key is the step's text, to detect
    /// duplicates.
    in_order: indexmap::IndexMap<String, usize>,
    set: Option<PatternSet>,
}

impl Patterns {
    fn index(&mut self, branches: &[Branch]) {
        if self.in_order.len() > MAX_WITHOUT_SET {
            let parsed = self.in_order.values().map(|&index| branches[index].step.parsed());
            self.set = parsed.collect::<Option<Vec<_>>>().and_then(|all| PatternSet::new(&all));
        }
    }

    /// All these steps have the same key type, so it is enough to ask the first.
    fn with_final_slash(&self, branches: &[Branch], value: &[u8]) -> Option<SmallVec<[u8; 128]>> {
        branches[*self.in_order.first()?.1].step.with_final_slash(value)
    }

    /// Returns the index of the first branch that matches. `subject` is the text to match: the entry's value
    /// or, for wildcard keys, its key and value joined.
    fn first(&self, branches: &[Branch], entry: &Entry, subject: &[u8]) -> Option<usize> {
        let with_slash = self.with_final_slash(branches, subject);
        let with_slash = with_slash.as_deref();
        let matches = |position: usize| {
            branches[self.in_order[position]].step.matches_in_order(entry, with_slash)
        };
        let position = match &self.set {
            Some(set) => {
                let second = with_slash.and_then(|subject| set.first(subject, matches));
                set.first(subject, matches).into_iter().chain(second).min()
            }
            None => (0..self.in_order.len()).find(|&position| matches(position)),
        };
        Some(self.in_order[position?])
    }
}

/// The branches under one key, as indexes into [`Level::branches`].
#[derive(Debug, Default)]
struct KeyIndex {
    exact: HashMap<SmallVec<[u8; 16]>, usize>,
    networks: HashMap<IpNet, usize>,
    /// The prefix lengths in `networks`, longest first.
    prefix_lengths: Vec<u8>,
    patterns: Option<Box<Patterns>>,
    any: Option<usize>,
}

impl Level {
    /// Adds a branch. If the level already has one with the same key and pattern, fails with its step.
    pub fn insert(&mut self, branch: Branch) -> Result<(), &Step> {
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
            _ => {
                let patterns = if step.key.contains('*') {
                    &mut self.wildcard_keys
                } else {
                    &mut by_key.patterns
                };
                let text = format!("{}:{}", step.key.len(), step.unredacted());
                patterns.get_or_insert_default().in_order.entry(text).or_insert(new_index)
            }
        };
        if matching_index != new_index {
            return Err(&self.branches[matching_index].step);
        }
        self.branches.push(branch);
        Ok(())
    }

    /// Builds the pattern sets for this level and those below it. Call it after all branches are inserted.
    pub fn index_patterns(&mut self) {
        let of_keys = self.keys.values_mut().map(|by_key| &mut by_key.patterns);
        for patterns in of_keys.chain([&mut self.wildcard_keys]).flatten() {
            patterns.index(&self.branches);
        }
        for below in self.branches.iter_mut().filter_map(|branch| branch.below.as_mut()) {
            below.index_patterns();
        }
    }

    /// Returns a copy of the tree without the rules that `is_left_out` selects, and without the branches that
    /// lead only to them. Returns `None` if no rule is selected.
    pub fn without(&self, is_left_out: &impl Fn(usize) -> bool) -> Option<Self> {
        self.has_rule(is_left_out).then(|| {
            let mut rest = self.copy_without(is_left_out);
            rest.index_patterns();
            rest
        })
    }

    fn has_rule(&self, is_wanted: &impl Fn(usize) -> bool) -> bool {
        self.branches.iter().any(|branch| branch.rule.is_some_and(is_wanted))
            || self.levels_below().any(|below| below.has_rule(is_wanted))
    }

    fn copy_without(&self, is_left_out: &impl Fn(usize) -> bool) -> Self {
        let mut copy = Self::default();
        for branch in &self.branches {
            let rule = branch.rule.filter(|&id| !is_left_out(id));
            let below = branch.below.as_ref().map(|below| below.copy_without(is_left_out));
            let below = below.filter(|below| !below.branches.is_empty()).map(Box::new);
            let exempts = branch.rule.is_none() && branch.below.is_none();
            if exempts || rule.is_some() || below.is_some() {
                copy.insert(Branch { step: branch.step.clone(), rule, below }).ok();
            }
        }
        copy
    }

    pub fn find(&self, entries: &[Entry]) -> Option<usize> {
        let (last, above) = entries.split_last()?;
        let level =
            above.iter().try_fold(self, |level, entry| level.choose(entry)?.below.as_deref());
        level?.choose(last)?.rule
    }

    /// In file order.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// In file order.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.branches.iter().map(|branch| &*branch.step)
    }

    pub fn levels_below(&self) -> impl Iterator<Item = &Self> {
        self.branches.iter().filter_map(|branch| branch.below.as_deref())
    }

    /// Returns the branch that matches any value of a key.
    pub fn catch_all(&self, key: &[u8]) -> Option<&Branch> {
        Some(&self.branches[self.keys.get(key)?.any?])
    }

    pub fn choose(&self, entry: &Entry) -> Option<&Branch> {
        let by_key = self.keys.get(&entry.key[..]);
        let index = by_key
            .and_then(|by_key| by_key.by_value(entry.matched_value()))
            .or_else(|| self.by_pattern(by_key, entry))
            .or_else(|| by_key?.any)?;
        Some(&self.branches[index])
    }

    /// Returns the matching wildcard and regex branches in file order, and then the key's catch-all branch.
    pub fn general_matches(&self, entry: &Entry) -> impl Iterator<Item = &Branch> {
        let is_pattern = |step: &Step| {
            step.key.contains('*')
                || matches!(step.pattern, Pattern::Wildcard(_) | Pattern::Regex(..))
        };
        let of_key = self.keys.get(&entry.key[..]).and_then(|by_key| by_key.patterns.as_ref());
        let with_slash =
            of_key.and_then(|all| all.with_final_slash(&self.branches, entry.matched_value()));
        let is_match = move |Branch { step, .. }: &&Branch| {
            is_pattern(step) && step.matches_in_order(entry, with_slash.as_deref())
        };
        self.branches.iter().filter(is_match).chain(self.catch_all(&entry.key))
    }

    fn by_pattern(&self, by_key: Option<&KeyIndex>, entry: &Entry) -> Option<usize> {
        let of_key = by_key.and_then(|by_key| by_key.patterns.as_ref());
        let of_key = of_key.and_then(|all| all.first(&self.branches, entry, entry.matched_value()));
        let of_any_key = self.wildcard_keys.as_ref();
        let of_any_key =
            of_any_key.and_then(|all| all.first(&self.branches, entry, &joined(entry)));
        of_key.into_iter().chain(of_any_key).min()
    }
}

impl KeyIndex {
    fn by_value(&self, value: &[u8]) -> Option<usize> {
        self.exact.get(value).copied().or_else(|| self.by_network(value))
    }

    fn by_network(&self, value: &[u8]) -> Option<usize> {
        if self.networks.is_empty() {
            return None;
        }
        let within = read_network(value)?;
        let lengths = self.prefix_lengths.iter().filter(|&&length| length <= within.prefix_len());
        lengths
            .filter_map(|&length| IpNet::new(within.addr(), length).ok())
            .find_map(|network| self.networks.get(&network.trunc()).copied())
    }
}
