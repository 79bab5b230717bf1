//! Reads a limit's `block` and `forgive`.

use std::sync::Arc;

use super::algorithm::Schedule;
use crate::{
    algorithm::{MAX_PERIOD, MIN_PERIOD},
    policy::{Problem, Record, SchemaField, Shape},
    time::{DAY, format_span},
};

const MAX_SPANS: usize = 16;

pub const KEYS: &[SchemaField] = &[("block", Shape::Texts), ("forgive", Shape::Text)];

pub fn read(
    record: &Record,
    warnings: &mut Vec<Problem>,
) -> Result<Option<Arc<Schedule>>, Problem> {
    let forgive = record.get("forgive");
    let Some(field) = record.get("block") else {
        let alone = forgive.map(|field| field.origin.problem("`forgive` needs `block`"));
        return alone.map_or(Ok(None), Err);
    };
    let spans = field.spans(MIN_PERIOD, MAX_PERIOD)?;
    if !(1..=MAX_SPANS).contains(&spans.len()) {
        return Err(field.origin.problem(format!("`block` takes from 1 to {MAX_SPANS} durations")));
    }
    let forgive = forgive.map_or(Ok(DAY), |field| field.span(MIN_PERIOD, MAX_PERIOD))?;
    if let Some(&long) = spans[..spans.len() - 1].iter().find(|&&span| span >= forgive) {
        warnings.push(field.origin.problem(format!(
            "the block of {} lasts until the offence is forgiven, so the longer blocks are never reached: raise `forgive`",
            format_span(long)
        )));
    }
    Ok(Some(Arc::new(Schedule { spans: spans.into(), forgive })))
}

pub fn in_words(Schedule { spans, forgive }: &Schedule) -> String {
    let listed: Vec<_> = spans.iter().map(|&span| format_span(span)).collect();
    let words = format!("a denial blocks for {}", listed.join(", then "));
    match spans.len() {
        1 => words,
        _ => format!("{words}, forgiven after {}", format_span(*forgive)),
    }
}
