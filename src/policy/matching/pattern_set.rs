//! Finds the first of many wildcards and regular expressions that a value matches.
//!
//! A prefilter on required literals rules out nearly all the patterns. If many are left, one lazy DFA runs
//! them together. The DFA is the second choice because patterns such as `*a*` multiply its states.

#[cfg(test)]
mod tests;

use regex_automata::{
    Anchored, Input,
    hybrid::dfa::{Cache, DFA},
    nfa::thompson::{self, WhichCaptures},
    util::{pool::Pool, syntax},
};
use regex_syntax::hir::{Dot, Hir, Look, Repetition};

use super::literals::LiteralFilter;

/// How many candidates are tried one by one before the DFA is used.
const TRIED_SINGLY: usize = 4;
const MAX_NFA_BYTES: usize = 16 << 20;
/// The size of each thread's DFA cache. It is raised if the patterns need more than this to run at all.
const DFA_CACHE_BYTES: usize = 2 << 20;
/// The DFA gives up on a value if its cache is full and it has searched fewer bytes than this per state.
const MIN_BYTES_PER_STATE: usize = 100;

#[derive(Debug)]
pub struct PatternSet {
    filter: LiteralFilter,
    /// `None` if the patterns are too large for a DFA.
    automaton: Option<Automaton>,
}

impl PatternSet {
    /// Each pattern is matched from a value's start.
    pub fn new(patterns: &[Hir]) -> Option<Self> {
        Some(Self { filter: LiteralFilter::new(patterns)?, automaton: Automaton::new(patterns) })
    }

    /// Returns the index of the first pattern that matches. `matches` tests the single pattern at an index.
    pub fn first(&self, value: &[u8], matches: impl Fn(usize) -> bool) -> Option<usize> {
        let candidates = self.filter.candidates(value);
        let (few, rest) = candidates.split_at(TRIED_SINGLY.min(candidates.len()));
        let one_by_one = |some: &[usize]| some.iter().copied().find(|&pattern| matches(pattern));
        one_by_one(few).or_else(|| {
            let automaton = self.automaton.as_ref().filter(|_| !rest.is_empty());
            match automaton.map(|automaton| automaton.first(value)) {
                Some(Ok(first)) => first,
                Some(Err(GaveUp)) | None => one_by_one(rest),
            }
        })
    }
}

struct GaveUp;

struct Automaton {
    dfa: DFA,
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
}

impl std::fmt::Debug for Automaton {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Automaton").finish_non_exhaustive()
    }
}

impl Automaton {
    fn new(patterns: &[Hir]) -> Option<Self> {
        let nfa = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_NFA_BYTES));
        let nfa = thompson::Compiler::new().configure(nfa).build_many_from_hir(patterns).ok()?;
        let config = DFA::config()
            .cache_capacity(DFA_CACHE_BYTES)
            .skip_cache_capacity_check(true)
            .minimum_cache_clear_count(Some(0))
            .minimum_bytes_per_state(Some(MIN_BYTES_PER_STATE))
            .unicode_word_boundary(true);
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa).ok()?;
        let cache_source = dfa.clone();
        Some(Self { dfa, caches: Pool::new(Box::new(move || cache_source.create_cache())) })
    }

    /// All patterns are anchored at the end of the value, so of several matches the DFA reports the earliest
    /// pattern.
    fn first(&self, value: &[u8]) -> Result<Option<usize>, GaveUp> {
        let mut cache = self.caches.get();
        match self.dfa.try_search_fwd(&mut cache, &Input::new(value).anchored(Anchored::Yes)) {
            Ok(found) => Ok(found.map(|found| found.pattern().as_usize())),
            Err(_) => {
                // A cache that stayed full would make the DFA give up on ordinary values too.
                cache.reset(&self.dfa);
                Err(GaveUp)
            }
        }
    }
}

/// Unicode is off so that `.` matches any byte. Otherwise a value could evade a rule with invalid UTF-8.
pub fn parse_regex(text: &str) -> Result<Hir, Box<regex_syntax::Error>> {
    let config = syntax::Config::new().utf8(false).unicode(false).dot_matches_new_line(true);
    Ok(whole_value([syntax::parse_with(text, &config)?]))
}

pub fn parse_wildcard(text: &str) -> Hir {
    let sub = Box::new(Hir::dot(Dot::AnyByte));
    let star = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
    let parts = text.split('*').flat_map(|part| [star.clone(), Hir::literal(part.as_bytes())]);
    whole_value(parts.skip(1))
}

fn whole_value(parts: impl IntoIterator<Item = Hir>) -> Hir {
    let (start, end) = (Hir::look(Look::Start), Hir::look(Look::End));
    Hir::concat([start].into_iter().chain(parts).chain([end]).collect())
}
