//! Reads a limit's `fair`, `weight` and `adaptive`.

use std::sync::Arc;

use super::{
    Problem, Step,
    node::{Field, Record},
    scope::{keys_of, positions_of},
};
use crate::{
    algorithm::{Action, Adaptive, Algorithm, MAX_LIMIT, Rate},
    time::MILLISECOND,
};

const MAX_WEIGHT: u64 = 1_000;

/// How a limit's budget is shared out, and finds its size.
#[derive(Clone, Debug)]
pub struct PoolRules {
    pub fair: Option<Fair>,
    pub adaptive: Option<Adaptive>,
}

#[derive(Clone, Debug)]
pub struct Fair {
    /// Those that tell tenants apart, in order of name.
    pub keys: Box<[Box<str>]>,
    /// The same, as a budget's `by` has them.
    pub(super) positions: Box<[u8]>,
    pub weight: u16,
}

pub(super) fn read(
    record: &Record,
    path: &[Arc<Step>],
    rate: &Rate,
    charge: Action,
) -> Result<Option<Arc<PoolRules>>, Problem> {
    if let (Some(weight), None) = (record.get("weight"), record.get("fair")) {
        return Err(weight.origin.problem("`weight` needs `fair`"));
    }
    let fair = record.get("fair").map(|field| read_fair(record, field, path, rate, charge));
    let adaptive = record.get("adaptive").map(|field| read_adaptive(field, rate));
    let rules = PoolRules { fair: fair.transpose()?, adaptive: adaptive.transpose()? };
    Ok((rules.fair.is_some() || rules.adaptive.is_some()).then(|| rules.into()))
}

fn read_fair(
    record: &Record,
    field: &Field,
    path: &[Arc<Step>],
    rate: &Rate,
    charge: Action,
) -> Result<Fair, Problem> {
    let refuse = |cause: &str| Err(field.origin.problem(cause));
    if !matches!(rate.algorithm, Algorithm::TokenBucket { .. } | Algorithm::Concurrency) {
        return refuse("`fair` needs `algorithm`: token_bucket or concurrency");
    }
    if record.get("lease").is_some() {
        return refuse("`fair` does not fit `lease`, under which a replica admits without asking");
    }
    if record.get("block").is_some() {
        return refuse(
            "`fair` does not fit `block`, which would shut every tenant out of the pool",
        );
    }
    if charge == Action::ChargeAlways {
        return refuse(
            "`fair` does not fit `charge: always`, under which a denied tenant drains the pool",
        );
    }
    let keys = keys_of(path);
    let mut positions = positions_of(field, &keys)?;
    if positions.is_empty() {
        return refuse("`fair` needs the keys that tell tenants apart, as in `fair: [tenant]`");
    }
    let is_owner = |key: &str| record.get("by").is_some_and(|by| by.texts().any(|own| own == key));
    if field.texts().all(is_owner) {
        return refuse(
            "`by` has every key of `fair`, so each tenant has a pool to itself: take them out of `by`",
        );
    }
    // Rules that share a pool may nest its keys in different orders.
    positions.sort_by_key(|&position| keys[usize::from(position)]);
    let weight = record.get("weight").map_or(Ok(1), |field| field.number(1, MAX_WEIGHT))?;
    Ok(Fair {
        keys: positions.iter().map(|&position| keys[usize::from(position)].into()).collect(),
        positions: positions.into(),
        weight: weight as u16,
    })
}

fn read_adaptive(field: &Field, rate: &Rate) -> Result<Adaptive, Problem> {
    if rate.algorithm != Algorithm::Concurrency {
        return Err(field.origin.problem("`adaptive` needs `algorithm: concurrency`"));
    }
    let settings = field.records().next();
    let get = |key| settings.and_then(|record| record.get(key));
    let latency = get("latency").ok_or_else(|| {
        field.origin.problem("`adaptive` needs `latency`, the time that a call should take")
    })?;
    let target = latency.span(MILLISECOND, u64::MAX)?;
    if target >= rate.period {
        return Err(latency
            .origin
            .problem("`latency` must be shorter than `hold`, which no call outlasts"));
    }
    let min = get("min").map_or(Ok(1), |field| field.number(1, MAX_LIMIT))?;
    if min > rate.limit {
        let cause = format!("`min` is {min}, which is above the `limit` of {}", rate.limit);
        return Err(get("min").unwrap_or(field).origin.problem(cause));
    }
    Ok(Adaptive { min, latency: target, limit: rate.limit })
}
