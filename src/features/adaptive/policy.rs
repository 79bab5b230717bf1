//! Reads a limit's `adaptive`.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

use super::algorithm::Adaptive;
use crate::{
    algorithm::{MAX_LIMIT, Rate},
    policy::{FailureAnswer, Origin, PolicySet, Problem, Record, Schema, SchemaField, Shape},
    time::{DAY, MILLISECOND, Micros, format_span},
};

/// 429 is left out, since a service often says it to one caller, whatever its own load.
const OVERLOADED: [u32; 2] = [503, 504];

pub const KEYS: &[SchemaField] = &[(
    "adaptive",
    Shape::Record(&Schema {
        what: "`adaptive`",
        fields: &[("min", Shape::Text), ("latency", Shape::Text), ("overloaded", Shape::Texts)],
    }),
)];

pub fn read(record: &Record, rate: &Rate) -> Result<Option<Adaptive>, Problem> {
    let Some(field) = record.get("adaptive") else { return Ok(None) };
    let settings = field.records().next();
    let get = |key| settings.and_then(|record| record.get(key));
    let latency = get("latency").ok_or_else(|| {
        field.origin.problem("`adaptive` needs `latency`, the time that a call should take")
    })?;
    let target = latency.span(MILLISECOND, 7 * DAY)?;
    if target >= rate.period {
        let cause = "`latency` must be shorter than `hold`, which no call outlasts";
        return Err(latency.origin.problem(cause));
    }
    let min = get("min").map_or(Ok(1), |field| field.number(1, MAX_LIMIT))?;
    if min > rate.limit {
        let cause = format!("`min` is {min}, which is above the `limit` of {}", rate.limit);
        return Err(get("min").unwrap_or(field).origin.problem(cause));
    }
    Ok(Some(Adaptive { min, latency: target, limit: rate.limit }))
}

/// Reads the response codes that mean overload. There are none without `adaptive`.
pub fn read_statuses(record: &Record) -> Result<Arc<[u32]>, Problem> {
    let Some(settings) = record.records("adaptive").next() else { return Ok(Arc::default()) };
    let Some(field) = settings.get("overloaded") else { return Ok(OVERLOADED.into()) };
    let read = |text: &str| {
        let status = text.parse().ok().filter(|status| (400..600).contains(status));
        status.ok_or_else(|| field.invalid("must be codes from 400 to 599, as in `[429, 503]`"))
    };
    let statuses: BTreeSet<_> = field.texts().map(read).collect::<Result<_, _>>()?;
    Ok(statuses.into_iter().collect())
}

/// Adaptive limits default to `local`, since the service most needs protecting when other things fail too.
pub fn on_store_failure(record: &Record) -> Option<FailureAnswer> {
    record.get("adaptive").map(|_| FailureAnswer::Local)
}

pub fn in_words(Adaptive { min, latency, .. }: &Adaptive) -> String {
    format!("adapts down to {min}, for calls of {}", format_span(*latency))
}

/// For each named concurrency budget, the target latency of its first limit and where that limit is written.
#[derive(Default)]
pub struct SharedLatencies<'r>(HashMap<&'r str, (Option<Micros>, &'r Origin)>);

impl<'r> SharedLatencies<'r> {
    /// Checks that all limits on one budget adapt to the same latency. Otherwise a fixed limit would crowd
    /// out an adaptive one as that fell.
    pub fn check(
        &mut self,
        budget: &'r str,
        origin: &'r Origin,
        rate: &Rate,
        adaptive: Option<Adaptive>,
    ) -> Result<(), Problem> {
        if !rate.algorithm.has_permits() {
            return Ok(());
        }
        let latency = adaptive.map(|adaptive| adaptive.latency);
        let (first, at) = *self.0.entry(budget).or_insert((latency, origin));
        if first != latency {
            return Err(origin.problem(format!(
                "the budget {budget:?} has other `adaptive` settings at {at}: give both `adaptive` with the same `latency`"
            )));
        }
        Ok(())
    }
}

impl PolicySet {
    /// Returns the policy with every adaptive limit fixed at its ceiling.
    pub fn without_adapting(mut self) -> Self {
        for limit in self.rules.iter_mut().flat_map(|rule| Arc::make_mut(&mut rule.limits)) {
            limit.features.adaptive = None;
        }
        self
    }
}
