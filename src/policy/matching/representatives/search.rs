//! Finds a value for each combination of first matches that several lists of patterns can have.
//!
//! It runs the DFAs of all the patterns side by side, breadth first. Values that leave them in the same states
//! have the same first matches, so one value for each combination of states is enough.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};
use regex_automata::{
    Anchored, Input, MatchKind,
    hybrid::{
        LazyStateID,
        dfa::{Cache, DFA},
    },
    nfa::thompson::{self, WhichCaptures},
};
use regex_syntax::hir::Hir;

const LISTS: usize = 3;
const MAX_COMBINATIONS: usize = 100_000;
const MAX_TRANSITIONS: usize = 50_000_000;

/// For each list, the patterns that could still be the first to match: their positions and states. A pattern that
/// matches whatever follows has no state, and is the last one.
type Combination = [Vec<(usize, Option<LazyStateID>)>; LISTS];

/// Adds the shortest such values, other than the `exact` ones, which never reach a pattern. Returns `None` if it
/// gives up.
pub fn add_values(
    lists: &[Vec<Hir>; LISTS],
    exact: &HashSet<&[u8]>,
    values: &mut Vec<Vec<u8>>,
) -> Option<()> {
    let [first, second, third] =
        lists.each_ref().map(|list| list.iter().map(Automaton::new).collect::<Option<Vec<_>>>());
    let mut automata = [first?, second?, third?];
    let classes = byte_classes(&automata);
    let start: Combination = automata
        .each_ref()
        .map(|list| list.iter().map(|own| Some(own.start)).enumerate().collect());
    // Whether each combination that has been reached has a value yet.
    let mut has_value = HashMap::<Combination, bool>::default();
    let (mut queue, mut transitions) = (VecDeque::from([(start, Vec::new())]), 0);
    while let Some((combination, prefix)) = queue.pop_front() {
        transitions += classes.len() * combination.iter().map(Vec::len).sum::<usize>();
        if transitions > MAX_TRANSITIONS || has_value.len() > MAX_COMBINATIONS {
            return None;
        }
        for class in &classes {
            let next = advance(&mut automata, &combination, class[0])?;
            let with = |&byte: &u8| [&prefix[..], &[byte]].concat();
            let is_found = has_value.entry(next).or_insert_with_key(|next| {
                queue.push_back((next.clone(), with(&class[0])));
                false
            });
            if !*is_found
                && let Some(value) =
                    class.iter().map(with).find(|value| !exact.contains(&value[..]))
            {
                values.push(value);
                *is_found = true;
            }
        }
    }
    Some(())
}

fn advance(
    automata: &mut [Vec<Automaton>; LISTS],
    from: &Combination,
    byte: u8,
) -> Option<Combination> {
    let mut to = Combination::default();
    for ((automata, from), to) in automata.iter_mut().zip(from).zip(&mut to) {
        for &(position, state) in from {
            let automaton = &mut automata[position];
            let next = match state {
                Some(state) => Some(automaton.next(state, byte)?),
                None => None,
            };
            match next {
                Some(next) if next.is_dead() => {}
                Some(next) if !automaton.always_matches(next)? => to.push((position, Some(next))),
                _ => {
                    to.push((position, None));
                    break;
                }
            }
        }
    }
    Some(to)
}

/// Groups the bytes that no pattern tells apart. A value may be shown in a warning, so readable bytes come first.
fn byte_classes(automata: &[Vec<Automaton>; LISTS]) -> Vec<Vec<u8>> {
    let mut bytes = Vec::from_iter(0..=u8::MAX);
    bytes.sort_by_key(|byte| {
        (!byte.is_ascii_lowercase(), !byte.is_ascii_alphanumeric(), !byte.is_ascii_graphic())
    });
    let mut classes = IndexMap::<Vec<u8>, Vec<u8>>::new();
    for byte in bytes {
        let in_each = automata.iter().flatten().map(|own| own.dfa.byte_classes().get(byte));
        classes.entry(in_each.collect()).or_default().push(byte);
    }
    classes.into_values().collect()
}

struct Automaton {
    dfa: DFA,
    cache: Cache,
    start: LazyStateID,
    always_matching: HashMap<LazyStateID, bool>,
}

impl Automaton {
    fn new(pattern: &Hir) -> Option<Self> {
        let nfa = thompson::Config::new().utf8(false).which_captures(WhichCaptures::None);
        let nfa = thompson::Compiler::new().configure(nfa).build_from_hir(pattern).ok()?;
        // Clearing the cache would renumber the states, so a full cache is an error.
        let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa).ok()?;
        let mut cache = dfa.create_cache();
        let start =
            dfa.start_state_forward(&mut cache, &Input::new("").anchored(Anchored::Yes)).ok()?;
        Some(Self { dfa, cache, start, always_matching: HashMap::default() })
    }

    fn next(&mut self, state: LazyStateID, byte: u8) -> Option<LazyStateID> {
        self.dfa.next_state(&mut self.cache, state, byte).ok()
    }

    /// Whether the pattern matches in this state, and in every state that can follow it.
    fn always_matches(&mut self, state: LazyStateID) -> Option<bool> {
        if let Some(&known) = self.always_matching.get(&state) {
            return Some(known);
        }
        let (mut reached, mut visited) = (IndexSet::from([state]), 0);
        let is_always = loop {
            let Some(&state) = reached.get_index(visited) else { break true };
            if !self.dfa.next_eoi_state(&mut self.cache, state).ok()?.is_match() {
                break false;
            }
            for byte in 0..=u8::MAX {
                reached.insert(self.next(state, byte)?);
            }
            visited += 1;
        };
        self.always_matching.insert(state, is_always);
        Some(is_always)
    }
}
