//! Reads a limit as it is written. A limit under `policies` is read once, for all the rules that name it.

use std::sync::Arc;

use super::{FailureAnswer, rate};
use crate::{
    algorithm::{Action, Algorithm, MAX_LIMIT, Rate},
    features::{LimitFeatures, StoreKinds, compatibility},
    policy::{Record, problem::Problem},
};

const MAX_LEASE: u64 = 1_000_000;
const MAX_NAME_BYTES: usize = 256;

/// A limit as written, before it is tied to a rule.
#[derive(Clone)]
pub struct LimitSpec<'r> {
    pub record: &'r Record<'r>,
    pub name: Option<Arc<str>>,
    /// None if `unlimited`.
    pub rate: Option<Rate>,
    pub features: LimitFeatures,
    pub supported_stores: StoreKinds,
    pub lease: Option<u64>,
    pub overdraft: u32,
    pub charge: Action,
    pub cost: Option<u64>,
    pub shadow: bool,
    pub on_store_failure: Option<FailureAnswer>,
    pub replaces: Vec<&'r str>,
}

impl<'r> LimitSpec<'r> {
    /// `policy` is the limit's key under `policies`, if that is where it is written.
    pub fn read(
        record: &'r Record<'r>,
        policy: Option<&str>,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Problem> {
        let name = read_name(record, policy)?;
        let features = LimitFeatures::read(record, warnings)?;
        let (rate, supported_stores) = if record.flag("unlimited")? {
            refuse_beside_unlimited(record)?;
            (None, StoreKinds::ALL)
        } else {
            let algorithm = rate::read_algorithm(record)?;
            let stores = compatibility::check(record, algorithm)?;
            (Some(rate::read(record, algorithm, &features, warnings)?), stores)
        };
        let charge = rate.map(|rate| read_charge(record, rate.algorithm, warnings)).transpose()?;
        let on_store_failure =
            record.get("on_store_failure").map(|field| field.choice(&FailureAnswer::NAMES));
        Ok(Self {
            record,
            name: name.map(Arc::from),
            rate,
            supported_stores,
            lease: record.get("lease").map(|field| field.number(1, MAX_LEASE)).transpose()?,
            overdraft: read_overdraft(record)?,
            charge: charge.unwrap_or(Action::ChargeAdmitted),
            cost: rate.map_or(Ok(None), |rate| read_fixed_cost(record, &rate, warnings))?,
            shadow: record.flag("shadow_mode")?,
            on_store_failure: on_store_failure
                .transpose()?
                .or(LimitFeatures::on_store_failure(record)),
            replaces: read_replaces(record, name)?,
            features,
        })
    }
}

fn read_overdraft(record: &Record) -> Result<u32, Problem> {
    match record.get("overdraft") {
        Some(field) if record.get("lease").is_none() => {
            Err(field.origin.problem("`overdraft` needs `lease`"))
        }
        Some(field) => Ok(field.number(0, MAX_LEASE)? as u32),
        None => Ok(0),
    }
}

fn read_name<'a>(record: &'a Record, policy: Option<&'a str>) -> Result<Option<&'a str>, Problem> {
    if let (Some(policy), Some(field)) = (policy, record.get("name"))
        && field.text() != policy
    {
        return Err(field.origin.problem(format!("this policy is already named {policy:?}")));
    }
    let name = policy.or(record.text("name"));
    if name.is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        return Err(record.origin.problem(format!("a name has at most {MAX_NAME_BYTES} bytes")));
    }
    Ok(name)
}

/// Refuses keys that conflict with `unlimited`. `requests_per_unit` and an invalid `unit` are allowed,
/// because envoyproxy/ratelimit accepts them.
fn refuse_beside_unlimited(record: &Record) -> Result<(), Problem> {
    let limit_keys = [
        "algorithm",
        "limit",
        "per",
        "burst",
        "max_delay",
        "charge",
        "cost",
        "budget",
        "by",
        "store",
        "lease",
        "overdraft",
    ];
    let mut keys = limit_keys.into_iter().chain(LimitFeatures::keys().map(|(key, _)| *key));
    let unit = record.get("unit").filter(|field| rate::names_a_unit(field));
    match unit.or_else(|| keys.find_map(|key| record.get(key))) {
        Some(field) => {
            Err(field.origin.problem(format!("`{}` cannot be used with `unlimited`", field.key)))
        }
        None => Ok(()),
    }
}

/// Reads the fixed cost of a call, which is 1 for a concurrency limit. Otherwise returns `None` if `cost` is
/// missing or is a price list.
fn read_fixed_cost(
    record: &Record,
    rate: &Rate,
    warnings: &mut Vec<Problem>,
) -> Result<Option<u64>, Problem> {
    let Some(field) = record.get("cost").filter(|field| field.records().next().is_none()) else {
        return Ok(rate.algorithm.has_permits().then_some(1));
    };
    let cost = field.number(0, MAX_LIMIT)?;
    if rate.limit > 0 && rate.algorithm.max_delay().is_none() && cost > rate.quota() {
        let cause = "`cost` is more than the whole budget, so every call is denied";
        warnings.push(record.origin.problem(cause));
    }
    Ok(Some(cost))
}

fn read_charge(
    record: &Record,
    algorithm: Algorithm,
    warnings: &mut Vec<Problem>,
) -> Result<Action, Problem> {
    let Some(field) = record.get("charge") else {
        return Ok(if algorithm.is_classic() {
            Action::ChargeAlways
        } else {
            Action::ChargeAdmitted
        });
    };
    let charge =
        field.choice(&[("admitted", Action::ChargeAdmitted), ("always", Action::ChargeAlways)])?;
    if charge == Action::ChargeAlways && algorithm.kind().drains() {
        let cause = "a bucket with `charge: always` admits nothing for as long as it is overloaded";
        warnings.push(field.origin.problem(cause));
    }
    Ok(charge)
}

fn read_replaces<'r>(
    record: &'r Record<'r>,
    own_name: Option<&str>,
) -> Result<Vec<&'r str>, Problem> {
    let read = |item: &'r Record<'r>| match item.text("name") {
        None => Err(item.origin.problem("an item of `replaces` needs a `name`")),
        name if name == own_name => Err(item.origin.problem("a limit cannot replace itself")),
        Some(name) => Ok(name),
    };
    record.records("replaces").map(read).collect()
}
