//! Short ways to write policies and descriptors in tests.

use bytes::Bytes;

use super::{Entry, PolicySet, Problem, Source};

pub fn compile(text: &str) -> Result<PolicySet, Problem> {
    PolicySet::compile(&[Source { name: "p.yaml".into(), text: text.into() }])
}

/// Returns a policy file for the domain `test`, with `rules` starting on line 3.
pub fn document(rules: &str) -> String {
    format!("domain: test\ndescriptors:\n{}", rules.trim_start_matches('\n'))
}

#[track_caller]
pub fn rules(rules: &str) -> PolicySet {
    compile(&document(rules)).unwrap()
}

/// Parses `k=v,k=v`. A key with no `=` gets an empty value.
pub fn entries(text: &str) -> Vec<Entry> {
    let bytes = |text: &str| Bytes::from(text.to_owned());
    let entry = |text: &str| {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        Entry::new(bytes(key), bytes(value))
    };
    text.split(',').map(entry).collect()
}

/// Runs `case` with 3,000 seeds or, if `FUZZ_SECONDS` is set, with as many as fit in that time.
pub fn fuzz(mut case: impl FnMut(&mut fastrand::Rng)) {
    let seconds = std::env::var("FUZZ_SECONDS").ok().map(|text| text.parse().unwrap());
    let end = seconds.map(|seconds| crate::time::now() + std::time::Duration::from_secs(seconds));
    let goes_on = |&seed: &u64| end.map_or(seed < 3_000, |end| crate::time::now() < end);
    let seeds = (0..).take_while(goes_on).map(|seed| case(&mut fastrand::Rng::with_seed(seed)));
    println!("{} cases", seeds.count());
}

/// Returns `sample` with a few parts removed, repeated or replaced by text that tends to break parsers.
pub fn damaged(rng: &mut fastrand::Rng, sample: &[u8]) -> Vec<u8> {
    const AWKWARD: &str = "\"|\\|[|]|{|}|:|::|,|;|/|..|%|%2|%2e|?|-|+| |\t|\r|\n|\r\n|\0|\u{feff}|\u{301}|é|ß|İ|\
        1e999|NaN|99999999999999999999|9999-12-31T23:59:60Z|ffff:|://";
    let (awkward, mut text): (Vec<_>, _) = (AWKWARD.split('|').collect(), sample.to_vec());
    for _ in 0..rng.usize(1..6) {
        let start = rng.usize(..=text.len());
        let end = (start + [0, 1, 3, 40][rng.usize(..4)]).min(text.len());
        let other = match rng.u8(..6) {
            0 => Vec::new(),
            1 => text[start..end].repeat(2),
            2 => vec![rng.u8(..)],
            3 => char::from_u32(rng.u32(..0x2_0000)).unwrap_or(' ').to_string().into(),
            _ => awkward[rng.usize(..awkward.len())].into(),
        };
        text.splice(start..end, other);
    }
    text
}
