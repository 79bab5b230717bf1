//! Generates sample values that match a rule's pattern.

use regex_syntax::hir::{Class, Hir, HirKind};

use super::pattern_set::parse_regex;
use crate::policy::{Pattern, Step};

/// Text to use where a pattern accepts anything. There are several, since another rule may match one first.
const FILLERS: [&str; 3] = ["sample", "0", "~"];
const MAX_SAMPLE_BYTES: usize = 4096;

pub fn sample_values(step: &Step) -> Vec<Vec<u8>> {
    match &step.pattern {
        Pattern::Any => FILLERS.map(Vec::from).into(),
        Pattern::Exact(text) => vec![text.as_bytes().into()],
        Pattern::Wildcard(text) => FILLERS.map(|filler| text.replace('*', filler).into()).into(),
        Pattern::Cidr(network, _) => [network.network(), network.broadcast()]
            .map(|address| address.to_string().into())
            .into(),
        Pattern::Regex(_, text) => parse_regex(text).iter().flat_map(samples_of).collect(),
    }
}

/// Returns two samples: one takes the first option at every choice in the regex, and the other takes the
/// last.
pub fn samples_of(regex: &Hir) -> [Vec<u8>; 2] {
    [false, true].map(|takes_last| {
        let mut sample = Vec::new();
        write_sample(regex, takes_last, &mut sample);
        sample
    })
}

fn write_sample(part: &Hir, takes_last: bool, sample: &mut Vec<u8>) {
    fn pick<T>(mut all: impl DoubleEndedIterator<Item = T>, takes_last: bool) -> Option<T> {
        if takes_last { all.next_back() } else { all.next() }
    }
    match part.kind() {
        _ if sample.len() > MAX_SAMPLE_BYTES => {}
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => sample.extend(&literal.0),
        HirKind::Class(class) => {
            let has = |byte: &u8| match class {
                Class::Bytes(all) => {
                    all.iter().any(|range| (range.start()..=range.end()).contains(byte))
                }
                Class::Unicode(all) => all
                    .iter()
                    .any(|range| (range.start()..=range.end()).contains(&char::from(*byte))),
            };
            let usual = (b'0'..=b'9').chain(b'a'..=b'z').filter(has);
            sample.extend(pick(usual, takes_last).or_else(|| (0..=u8::MAX).find(has)));
        }
        HirKind::Repetition(repetition) => {
            let times = repetition.min.max(1).min(repetition.max.unwrap_or(u32::MAX));
            for _ in 0..times.min(MAX_SAMPLE_BYTES as u32) {
                write_sample(&repetition.sub, takes_last, sample);
            }
        }
        HirKind::Capture(group) => write_sample(&group.sub, takes_last, sample),
        HirKind::Concat(parts) => {
            parts.iter().for_each(|part| write_sample(part, takes_last, sample))
        }
        HirKind::Alternation(ways) => {
            pick(ways.iter(), takes_last).inspect(|way| write_sample(way, takes_last, sample));
        }
    }
}
