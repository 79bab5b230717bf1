//! Short ways to write policies and descriptors in tests.

use bytes::Bytes;

use super::{Entry, PolicySet, Problem, Source};

pub fn compile(text: &str) -> Result<PolicySet, Problem> {
    PolicySet::compile(&[Source { name: "p.yaml".into(), text: text.into() }])
}

/// The domain `test`, with `rules` from its third line on.
pub fn document(rules: &str) -> String {
    format!("domain: test\ndescriptors:\n{}", rules.trim_start_matches('\n'))
}

#[track_caller]
pub fn rules(rules: &str) -> PolicySet {
    compile(&document(rules)).unwrap()
}

/// From `k=v,k=v`; a lone key has an empty value.
pub fn entries(text: &str) -> Vec<Entry> {
    let bytes = |text: &str| Bytes::from(text.to_owned());
    let entry = |text: &str| {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        Entry::new(bytes(key), bytes(value))
    };
    text.split(',').map(entry).collect()
}
