//! Finds a descriptor's rule, one level at a time and without backtracking.

use std::{borrow::Cow, cmp::Reverse, fmt, sync::Arc};

use foldhash::HashMap;
use ipnet::IpNet;
use regex::bytes::Regex;
use regex_syntax::hir::Hir;
use smallvec::SmallVec;

use super::{
    Entry, Origin, digest,
    keys::read_network,
    pattern_set::{PatternSet, parse_regex, parse_wildcard},
};

/// Up to this many patterns are tried one by one, which is quicker than a set and takes no memory.
const MAX_WITHOUT_SET: usize = 8;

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
    pub is_secret: bool,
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

    /// A digest if the key is secret.
    pub fn shown_pattern(&self) -> Cow<'_, str> {
        match self.pattern_text() {
            text if self.is_secret && !text.is_empty() => digest(text.as_bytes()).into(),
            text => text.into(),
        }
    }

    /// As it is displayed, but with its secret. It must not be shown.
    pub(super) fn spelt_out(&self) -> String {
        [&self.key, self.sign(), self.pattern_text()].concat()
    }

    fn sign(&self) -> &'static str {
        match self.pattern {
            Pattern::Any => "",
            Pattern::Regex(..) => "~",
            _ => "=",
        }
    }

    pub(super) fn regex(&self) -> Option<&Regex> {
        match &self.pattern {
            Pattern::Regex(regex, _) => Some(regex),
            _ => None,
        }
    }

    /// Under `share_threshold`, the pattern's text. It names the budget in place of the caller's
    /// value, so that all values that match share one.
    pub fn shared_pattern(&self) -> Option<&str> {
        self.share_threshold.then(|| self.pattern_text())
    }

    /// For the steps that no hash lookup finds, which are tried in file order.
    pub(super) fn matches_in_order(&self, entry: &Entry) -> bool {
        if let Some(pattern) = self.joined_wildcard() {
            return wildcard_matches(&pattern, &joined(entry));
        }
        self.key.as_bytes() == entry.key
            && match &self.pattern {
                Pattern::Regex(regex, _) => regex.is_match(entry.matched_value()),
                _ => wildcard_matches(self.pattern_text(), entry.matched_value()),
            }
    }

    /// envoyproxy/ratelimit matches wildcards against `key_value`, so a key may hold one.
    fn joined_wildcard(&self) -> Option<String> {
        let text = self.pattern_text();
        let joint = if text.is_empty() { "" } else { "_" };
        self.key.contains('*').then(|| [&self.key, joint, text].concat())
    }

    /// What `matches_in_order` asks, for a [`PatternSet`].
    fn parsed(&self) -> Option<Hir> {
        match (self.joined_wildcard(), &self.pattern) {
            (Some(pattern), _) => Some(parse_wildcard(&pattern)),
            (None, Pattern::Regex(_, text)) => parse_regex(text).ok(),
            (None, _) => Some(parse_wildcard(self.pattern_text())),
        }
    }
}

fn joined(entry: &Entry) -> Vec<u8> {
    [&entry.key[..], b"_", entry.matched_value()].concat()
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.key, self.sign(), self.shown_pattern())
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
    /// The branches whose key holds a `*`.
    wildcard_keys: Option<Box<Patterns>>,
}

/// Branches with a wildcard or a regular expression, of which the first in the file wins.
#[derive(Debug, Default)]
struct Patterns {
    /// Indexes into [`Level::branches`] in file order, each under a text that its duplicate would share.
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

    /// `subject` is the part of the entry that these patterns are about.
    fn first(&self, branches: &[Branch], entry: &Entry, subject: &[u8]) -> Option<usize> {
        let matches =
            |position: usize| branches[self.in_order[position]].step.matches_in_order(entry);
        let position = match &self.set {
            Some(set) => set.first(subject, matches),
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
            _ => {
                let patterns = if step.key.contains('*') {
                    &mut self.wildcard_keys
                } else {
                    &mut by_key.patterns
                };
                let text = format!("{}:{}", step.key.len(), step.spelt_out());
                patterns.get_or_insert_default().in_order.entry(text).or_insert(new_index)
            }
        };
        if matching_index != new_index {
            return Err(&self.branches[matching_index].step.origin);
        }
        self.branches.push(branch);
        Ok(())
    }

    /// Gathers the patterns of this level and those below into sets, once all have been inserted.
    pub fn index_patterns(&mut self) {
        let of_keys = self.keys.values_mut().map(|by_key| &mut by_key.patterns);
        for patterns in of_keys.chain([&mut self.wildcard_keys]).flatten() {
            patterns.index(&self.branches);
        }
        for below in self.branches.iter_mut().filter_map(|branch| branch.below.as_mut()) {
            below.index_patterns();
        }
    }

    /// The tree as it would be if the rules that `is_left_out` picks had never been written. A branch
    /// that is there only for them goes too. None if that is the same tree.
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

    /// The branch that takes any value of a key.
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
