//! Reads a limit's `hold`.

use std::sync::Arc;

use crate::{
    algorithm::{MIN_PERIOD, Rate},
    policy::{Limit, Problem, Record, SchemaField, Shape, Step, budget::Identity},
    time::{DAY, Micros, format_span},
};

const MAX_HOLD: Micros = 7 * DAY;

pub const KEYS: &[SchemaField] = &[("hold", Shape::Text)];

pub fn read_hold(record: &Record) -> Result<Option<Micros>, Problem> {
    record.get("hold").map(|field| field.span(MIN_PERIOD, MAX_HOLD)).transpose()
}

/// Describes the hold. None for a concurrency limit, whose own description includes it.
pub fn in_words(hold: Micros, rate: &Rate) -> Option<String> {
    (!rate.algorithm.has_permits()).then(|| format!("reserved for {}", format_span(hold)))
}

/// Identifies a rule in a reservation, which may outlive the policy. None if none of its limits has `hold`.
pub fn rule_tag(domain: &str, path: &[Arc<Step>], limits: &[Limit]) -> Option<u64> {
    limits.iter().find(|limit| limit.features.hold.is_some())?;
    let steps: Vec<_> = path.iter().map(|step| step.unredacted()).collect();
    let mut identity = Identity::new(b'r');
    identity.text(domain.as_bytes());
    identity.text(steps.join(",").as_bytes());
    Some(u128::from_le_bytes(identity.digest().0) as u64)
}

/// The first bytes of the ids of a domain's reservations. They say whose right it takes to settle one.
pub fn domain_tag(domain: &[u8]) -> [u8; 4] {
    let hash = blake3::hash(domain);
    std::array::from_fn(|index| hash.as_bytes()[index])
}
