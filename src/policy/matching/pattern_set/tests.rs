//! Tests that matching patterns as a set gives the same result as trying them one by one.

use std::cell::Cell;

use fastrand::Rng;
use indexmap::IndexSet;

use super::{PatternSet, parse_regex};
use crate::policy::{
    Entry,
    testing::{self, rules},
};

const REGEX_PARTS: &[&str] = &[
    "a", "b", "ab", "B", "_", ".", ".*", ".+?", "[ab]", "[^a]+", "a?", "(ab)+", "(ab)*", "(a|bb)",
    "(a|)", "(?i:ab)", "[Aa]", r"\xff", r"\b", "$", "(?m:^)", "b{2}", "|", "(?u:é)", r"(?u:\b)",
];
const PARTS_WITHOUT_TEXT: &[&str] = &["[ab]", "[^a]", "[ab]+", "[b_]{2}", r"\W", "[aB]?"];
const WILDCARD_PARTS: &[&str] = &["a", "b", "ab", "B", "_", ".", "é", "*"];
const VALUE_PARTS: &[&[u8]] = &[b"a", b"b", b"ab", b"A", b"B", b"_", b"\n", b"\xff", b"\xc3\xa9"];

fn some_of<T: Copy>(rng: &mut Rng, parts: &[T], least: usize, most: usize) -> Vec<T> {
    (0..rng.usize(least..=most)).map(|_| parts[rng.usize(..parts.len())]).collect()
}

fn random_rule(rng: &mut Rng) -> String {
    let key = ["k", "k", "k", "j"][rng.usize(..4)];
    let wildcard = [1, 2].map(|_| some_of(rng, WILDCARD_PARTS, 1, 2).concat()).join("*");
    let pattern = match rng.usize(..8) {
        0 => format!("key: '{key}*', value: '{wildcard}'"),
        1 | 2 => format!("key: {key}, value: '{wildcard}'"),
        3 | 4 => {
            format!("key: {key}, regex: '{}'", some_of(rng, PARTS_WITHOUT_TEXT, 2, 5).concat())
        }
        _ => format!("key: {key}, regex: '{}'", some_of(rng, REGEX_PARTS, 2, 5).concat()),
    };
    format!("- {{ {pattern} }}\n")
}

#[test]
fn a_set_chooses_the_first_pattern_in_file_order() {
    let (mut matched, mut unmatched) = (0, 0);
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let lines: IndexSet<_> = (0..rng.usize(1..150)).map(|_| random_rule(rng)).collect();
        let policy = rules(&lines.into_iter().collect::<String>());
        let level = &policy.domains()[0].root;
        for _ in 0..300 {
            let key = ["k", "k", "j", "ka"][rng.usize(..4)];
            let entry = Entry::new(key.into(), some_of(rng, VALUE_PARTS, 0, 6).concat().into());
            let expected = level.steps().find(|step| step.matches_in_order(&entry, None));
            let chosen = level.choose(&entry).map(|branch| branch.step.origin.line);
            assert_eq!(chosen, expected.map(|step| step.origin.line), "seed {seed}: {entry:?}");
            *(if chosen.is_some() { &mut matched } else { &mut unmatched }) += 1;
        }
    }
    assert!(matched > 2_000 && unmatched > 2_000, "{matched} matched and {unmatched} did not");
}

/// Returns the first pattern that matches, and how many patterns were tried one by one.
fn search(patterns: &[String], value: &str) -> (Option<usize>, usize) {
    let parsed: Vec<_> = patterns.iter().map(|text| parse_regex(text).unwrap()).collect();
    let tries = Cell::new(0);
    let first = PatternSet::new(&parsed).unwrap().first(value.as_bytes(), |position| {
        tries.set(tries.get() + 1);
        regex::Regex::new(&format!("^(?:{})$", patterns[position])).unwrap().is_match(value)
    });
    (first, tries.get())
}

#[test]
fn of_a_thousand_patterns_only_a_few_are_tried_on_their_own() {
    let thousand = |form: &str| -> Vec<_> {
        (0..1_000).map(|number| form.replace('N', &number.to_string())).collect()
    };
    let long = "x".repeat(58_000);
    assert_eq!(
        search(&thousand("/shared/start/[a-z]+/N/"), "/shared/start/x/999/"),
        (Some(999), 1)
    );
    assert_eq!(search(&thousand("(?i).*botN;.*"), &format!("{long}BOT999;")), (Some(999), 1));
    assert_eq!(search(&thousand(".*botN;.*"), &long), (None, 0));
    let classes =
        |number: usize| number.to_string().chars().map(|digit| format!("[{digit}_]")).collect();
    let without_text: Vec<String> = (0..1_000).map(classes).collect();
    assert_eq!(search(&without_text, "9_9"), (Some(909), 4));
}

#[test]
fn a_value_that_defeats_the_automaton_still_finds_its_pattern() {
    let patterns: Vec<_> = (20..30).map(|gap| format!("[a-z]*a[a-z]{{{gap}}}[0-9]")).collect();
    let rng = &mut Rng::with_seed(1);
    let noise = some_of(rng, &["a", "b"], 58_000, 58_000).concat();
    assert_eq!(search(&patterns, &format!("{noise}a{}1", "b".repeat(29))), (Some(9), 10));
}

#[test]
fn letters_that_no_value_has_are_pointed_out() {
    for (pattern, more, warnings) in [
        ("value: post", "requests: [{ k: $method }]", 1),
        ("value: POST", "requests: [{ k: $method }]", 0),
        ("value: API.example.com", "requests: [{ k: $host }]", 1),
        ("regex: Émile.*", "keys: { k: { type: caseless } }", 1),
        ("regex: émile.*", "keys: { k: { type: caseless } }", 0),
    ] {
        let rule =
            format!("- {{ key: k, {pattern}, rate_limit: {{ unit: day, requests_per_unit: 1 }} }}");
        assert_eq!(
            testing::rules(&format!("{rule}\n{more}")).warnings.len(),
            warnings,
            "{pattern}"
        );
    }
    assert!(testing::compile(&format!("domain: {}", "d".repeat(1025))).is_err());
}
