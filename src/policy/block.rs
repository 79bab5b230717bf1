//! Reads a limit's `block` and `forgive`.

use std::sync::Arc;

use super::{Problem, node::Record};
use crate::{
    algorithm::{Algorithm, MAX_PERIOD, MIN_PERIOD, Rate, Schedule},
    time::{DAY, format_span},
};

const MAX_SPANS: usize = 16;

pub fn read(
    record: &Record,
    rate: Option<Rate>,
    warnings: &mut Vec<Problem>,
) -> Result<Option<Arc<Schedule>>, Problem> {
    let forgive = record.get("forgive");
    let Some(field) = record.get("block") else {
        let alone = forgive.map(|field| field.origin.problem("`forgive` needs `block`"));
        return alone.map_or(Ok(None), Err);
    };
    let refuse = |cause: &str| Err(field.origin.problem(cause));
    if rate.is_none_or(|rate| rate.algorithm == Algorithm::Concurrency) {
        return refuse("`block` needs a limit on a rate, so neither concurrency nor `unlimited`");
    }
    if record.get("lease").is_some() {
        return refuse("`block` does not fit `lease`, under which a replica admits without asking");
    }
    let spans = field.spans(MIN_PERIOD, MAX_PERIOD)?;
    if !(1..=MAX_SPANS).contains(&spans.len()) {
        return refuse(&format!("`block` takes from 1 to {MAX_SPANS} durations"));
    }
    let forgive = forgive.map_or(Ok(DAY), |field| field.span(MIN_PERIOD, MAX_PERIOD))?;
    if let Some(&long) = spans[..spans.len() - 1].iter().find(|&&span| span >= forgive) {
        warnings.push(field.origin.problem(format!(
            "the block of {} is forgiven by its end, so the later ones never come: raise `forgive`",
            format_span(long)
        )));
    }
    Ok(Some(Arc::new(Schedule { spans: spans.into(), forgive })))
}
