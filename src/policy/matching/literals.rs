//! A prefilter that rules out most of a level's patterns in one pass over a value, by searching for the
//! literal text that each pattern requires.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::HashMap;
use indexmap::IndexMap;
use regex_syntax::hir::{Class, Hir, HirKind};

/// A requirement of a pattern: every matching value contains at least one of these lower-case literals.
type AnyOf = Vec<Vec<u8>>;

#[derive(Debug)]
pub struct LiteralFilter {
    literals: AhoCorasick,
    /// For each literal, the patterns that need it.
    needed_by: Vec<Vec<usize>>,
    /// The patterns that need no particular text.
    unfiltered: Vec<usize>,
}

impl LiteralFilter {
    pub fn new(patterns: &[Hir]) -> Option<Self> {
        let needs: Vec<_> = patterns.iter().map(needs_of).collect();
        let mut uses = HashMap::<&[u8], usize>::default();
        for literal in needs.iter().flatten().flatten() {
            *uses.entry(literal).or_default() += 1;
        }
        // Filter each pattern by its most selective requirement: the one that the fewest patterns share.
        let commonness = |need: &&AnyOf| {
            let shared: usize = need.iter().map(|literal| uses[&literal[..]]).sum();
            (shared, std::cmp::Reverse(shortest(need)))
        };
        let mut needed_by = IndexMap::<&[u8], Vec<usize>>::new();
        let mut unfiltered = Vec::new();
        for (pattern, needs) in needs.iter().enumerate() {
            let Some(need) = needs.iter().min_by_key(commonness) else {
                unfiltered.push(pattern);
                continue;
            };
            need.iter().for_each(|literal| needed_by.entry(literal).or_default().push(pattern));
        }
        let literals = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(needed_by.keys())
            .ok()?;
        Some(Self { literals, needed_by: needed_by.into_values().collect(), unfiltered })
    }

    /// Returns the indexes of the patterns that may match, in ascending order.
    pub fn candidates(&self, value: &[u8]) -> Vec<usize> {
        let mut candidates = self.unfiltered.clone();
        let mut seen = vec![false; self.needed_by.len()];
        for found in self.literals.find_overlapping_iter(value) {
            let literal = found.pattern().as_usize();
            if !std::mem::replace(&mut seen[literal], true) {
                candidates.extend(&self.needed_by[literal]);
            }
        }
        candidates.sort();
        candidates.dedup();
        candidates
    }
}

fn shortest(need: &AnyOf) -> usize {
    need.iter().map(Vec::len).min().unwrap_or(0)
}

/// Returns requirements that every value matching the pattern must meet.
fn needs_of(pattern: &Hir) -> Vec<AnyOf> {
    match pattern.kind() {
        HirKind::Capture(group) => needs_of(&group.sub),
        HirKind::Repetition(repetition) if repetition.min > 0 => needs_of(&repetition.sub),
        HirKind::Alternation(branches) => {
            let best = |branch| needs_of(branch).into_iter().max_by_key(shortest);
            let of_each: Option<Vec<_>> = branches.iter().map(best).collect();
            of_each.map(|needs| needs.concat()).into_iter().collect()
        }
        HirKind::Concat(parts) => {
            let mut needs = Vec::new();
            for run in parts.chunk_by(|a, b| text_of(a).is_some() && text_of(b).is_some()) {
                match run.iter().map(text_of).collect::<Option<Vec<_>>>() {
                    Some(texts) => needs.push(vec![texts.concat()]),
                    None => needs.extend(run.iter().flat_map(needs_of)),
                }
            }
            needs
        }
        _ => text_of(pattern).map(|text| vec![text]).into_iter().collect(),
    }
}

/// Returns the part's text in lower case, if it matches only one string or one letter in either case.
fn text_of(part: &Hir) -> Option<Vec<u8>> {
    match part.kind() {
        HirKind::Literal(literal) => Some(literal.0.to_ascii_lowercase()),
        HirKind::Class(Class::Bytes(class)) => {
            let bytes = class.iter().flat_map(|range| range.start()..=range.end());
            let mut letters = bytes.map(|byte| byte.to_ascii_lowercase());
            let first = letters.next()?;
            letters.all(|letter| letter == first).then(|| vec![first])
        }
        _ => None,
    }
}
