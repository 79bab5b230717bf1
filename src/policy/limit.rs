//! One limit of a rule, and how it is read.

use std::sync::Arc;

use super::{
    Calendar, Fair, PoolRules, Problem, block,
    node::{Field, Record},
    prices::Prices,
    rate,
    scope::BudgetScope,
};
use crate::{
    algorithm::{Action, Adaptive, Algorithm, Kind, MAX_LIMIT, Rate, Schedule},
    time::Micros,
};

const MAX_LEASE: u64 = 1_000_000;
const MAX_NAME_BYTES: usize = 256;

/// What a limit answers when the store cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureAnswer {
    Open,
    Closed,
    /// Decide in memory, on this replica's share of the limit.
    Local,
    Error,
}

impl FailureAnswer {
    pub const NAMES: [(&str, Self); 4] = [
        ("open", Self::Open),
        ("closed", Self::Closed),
        ("local", Self::Local),
        ("error", Self::Error),
    ];
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub name: Option<Arc<str>>,
    /// The name, or one made from the rule's keys, in characters that any header can carry.
    pub public_name: Arc<str>,
    pub rate: Rate,
    pub calendar: Option<Calendar>,
    /// The position of the entry whose value anchors the calendar.
    pub anchor_entry: Option<u8>,
    /// How long a reservation against it stays open.
    pub hold: Option<Micros>,
    /// The most that a replica takes ahead of need.
    pub lease: Option<u64>,
    pub block: Option<Arc<Schedule>>,
    pub pool: Option<Arc<PoolRules>>,
    /// With a descriptor's digest, names an operator's override of this limit.
    pub override_tag: u128,
    /// One of the two ways to charge.
    pub charge: Action,
    /// What every call pays, whatever it says.
    pub cost: Option<u64>,
    pub prices: Option<Arc<Prices>>,
    pub shadow: bool,
    pub on_store_failure: Option<FailureAnswer>,
    /// A position in the policy's `stores`. None for the default.
    pub store: Option<usize>,
    pub(super) scope: BudgetScope,
}

impl Limit {
    pub fn is_classic(&self) -> bool {
        self.rate.algorithm == Algorithm::Classic
    }

    /// Whether it is a shadow that applies beside live limits, and never in their place. A classic one
    /// displaces them, as it does in the Go service.
    pub fn is_added_shadow(&self) -> bool {
        self.shadow && !self.is_classic()
    }

    /// Whether it charges nothing, whatever a call says.
    pub fn is_free(&self) -> bool {
        self.cost == Some(0) || self.prices.as_ref().is_some_and(|prices| prices.are_all_zero())
    }

    pub fn is_named(&self, name: &str) -> bool {
        *self.public_name == *name || self.name.as_deref() == Some(name)
    }

    pub fn has_burst(&self) -> bool {
        matches!(self.rate.algorithm, Algorithm::TokenBucket { .. } | Algorithm::Gcra { .. })
    }

    pub fn fair(&self) -> Option<&Fair> {
        self.pool.as_ref()?.fair.as_ref()
    }

    pub fn adaptive(&self) -> Option<Adaptive> {
        self.pool.as_ref()?.adaptive
    }

    pub fn budget_name(&self) -> Option<&str> {
        self.scope.name.as_deref()
    }

    /// Whether its budget is neither named nor shared `by` some entries.
    pub fn has_plain_budget(&self) -> bool {
        self.scope.name.is_none() && self.scope.by.is_none()
    }

    /// This limit with an operator's numbers. An algorithm that has no burst ignores one.
    pub fn with_numbers(&self, limit: Option<u64>, burst: Option<u64>) -> Self {
        let algorithm = match (self.rate.algorithm, burst) {
            (Algorithm::TokenBucket { .. }, Some(_)) => Algorithm::TokenBucket { burst },
            (Algorithm::Gcra { .. }, Some(burst)) => Algorithm::Gcra { burst },
            (algorithm, _) => algorithm,
        };
        let rate = Rate { algorithm, limit: limit.unwrap_or(self.rate.limit), ..self.rate };
        Self { rate, ..self.clone() }
    }

    /// This limit with a caller's numbers. A calendar stays if the period is its usual one.
    pub fn with_rate(&self, limit: u64, period: Micros) -> Self {
        let has_no_period = self.rate.algorithm.kind() == Kind::Concurrency;
        if has_no_period || period == self.rate.period {
            return Self { rate: Rate { limit, ..self.rate }, ..self.clone() };
        }
        let rate = Rate { limit, period, ..self.rate };
        Self { rate, calendar: None, scope: self.scope.at_rate(&rate, self.shadow), ..self.clone() }
    }

    /// What a caller's override becomes when there is no algorithm to give it to.
    pub fn bare(rate: Rate) -> Self {
        Self {
            name: None,
            public_name: "override".into(),
            rate,
            calendar: None,
            anchor_entry: None,
            hold: None,
            lease: None,
            block: None,
            pool: None,
            override_tag: 0,
            charge: Action::ChargeAlways,
            cost: None,
            prices: None,
            shadow: false,
            on_store_failure: None,
            store: None,
            scope: BudgetScope::bare(&rate),
        }
    }
}

/// A limit as written, before it is tied to a rule.
#[derive(Clone)]
pub(super) struct LimitSpec<'r> {
    pub record: &'r Record<'r>,
    pub name: Option<Arc<str>>,
    /// None if `unlimited`.
    pub rate: Option<Rate>,
    pub calendar: Option<Calendar>,
    pub hold: Option<Micros>,
    pub lease: Option<u64>,
    pub block: Option<Arc<Schedule>>,
    pub charge: Action,
    pub cost: Option<u64>,
    pub prices: Option<Arc<Prices>>,
    pub shadow: bool,
    pub on_store_failure: Option<FailureAnswer>,
    pub replaces: Vec<&'r str>,
}

impl<'r> LimitSpec<'r> {
    /// `policy` is the name under which the limit stands in `policies`, if it does.
    pub fn read(
        record: &'r Record<'r>,
        policy: Option<&str>,
        warnings: &mut Vec<Problem>,
    ) -> Result<Self, Problem> {
        if let (Some(policy), Some(field)) = (policy, record.get("name"))
            && field.text() != policy
        {
            return Err(field.origin.problem(format!("this policy is already named {policy:?}")));
        }
        let name = policy.or(record.text("name"));
        if name.is_some_and(|name| name.len() > MAX_NAME_BYTES) {
            return Err(record
                .origin
                .problem(format!("a name has at most {MAX_NAME_BYTES} bytes")));
        }
        let calendar = Calendar::read(record)?;
        let rate = match record.flag("unlimited")? {
            true => refuse_numbers(record).map(|()| None)?,
            false => Some(rate::read(record, calendar.as_ref(), warnings)?),
        };
        let prices = record.records("cost").next().map(Prices::read).transpose()?;
        if prices.is_some() && record.get("algorithm").is_none() {
            return Err(record.origin.problem("a price list needs `algorithm`"));
        }
        let cost = record.get("cost").filter(|_| prices.is_none());
        let cost = cost.map(|field| field.number(0, MAX_LIMIT)).transpose()?;
        let queues = |rate: &Rate| matches!(rate.algorithm, Algorithm::LeakyBucket { .. });
        if rate
            .filter(|rate| rate.limit > 0 && !queues(rate))
            .zip(cost)
            .is_some_and(|(rate, cost)| cost > rate.quota())
        {
            warnings.push(
                record
                    .origin
                    .problem("`cost` is more than the whole budget, so every call is denied"),
            );
        }
        let takes_a_permit = rate.is_some_and(|rate| rate.algorithm == Algorithm::Concurrency);
        let choose_answer = |field: &Field| field.choice(&FailureAnswer::NAMES);
        // A service that needs an adaptive limit needs it most when all else is failing too.
        let usual_answer = record.get("adaptive").map(|_| FailureAnswer::Local);
        let charge =
            rate.map_or(Ok(Action::ChargeAdmitted), |r| read_charge(record, &r, warnings))?;
        Ok(Self {
            record,
            name: name.map(Arc::from),
            rate,
            calendar,
            hold: rate::read_hold(record)?,
            lease: read_lease(record, rate, charge)?,
            block: block::read(record, rate, warnings)?,
            charge,
            cost: cost.or(takes_a_permit.then_some(1)),
            prices: prices.map(Arc::new),
            shadow: record.flag("shadow_mode")?,
            on_store_failure: record
                .get("on_store_failure")
                .map(choose_answer)
                .transpose()?
                .or(usual_answer),
            replaces: read_replaces(record, name)?,
        })
    }
}

/// envoyproxy/ratelimit lets `requests_per_unit`, and a `unit` that is none, stand beside `unlimited`.
fn refuse_numbers(record: &Record) -> Result<(), Problem> {
    let keys = [
        "algorithm",
        "limit",
        "per",
        "burst",
        "max_delay",
        "charge",
        "cost",
        "budget",
        "by",
        "calendar",
        "hold",
        "store",
        "fair",
        "weight",
        "adaptive",
    ];
    let unit = record.get("unit").filter(|field| rate::names_a_unit(field));
    match unit.or_else(|| keys.iter().find_map(|key| record.get(key))) {
        Some(field) => {
            Err(field.origin.problem(format!("`{}` does not fit `unlimited`", field.key)))
        }
        None => Ok(()),
    }
}

fn read_charge(
    record: &Record,
    rate: &Rate,
    warnings: &mut Vec<Problem>,
) -> Result<Action, Problem> {
    let Some(field) = record.get("charge") else {
        let classic = rate.algorithm == Algorithm::Classic;
        return Ok(if classic { Action::ChargeAlways } else { Action::ChargeAdmitted });
    };
    let charge =
        field.choice(&[("admitted", Action::ChargeAdmitted), ("always", Action::ChargeAlways)])?;
    match (charge, rate.algorithm) {
        (Action::ChargeAlways, Algorithm::LeakyBucket { .. }) => {
            return Err(field.origin.problem(
                "`charge: always` does not fit leaky_bucket, where a denied call takes no turn: \
                 use token_bucket",
            ));
        }
        (Action::ChargeAlways, algorithm) if algorithm.kind() == Kind::Bucket => {
            warnings.push(field.origin.problem(
                "a bucket with `charge: always` admits nothing for as long as it is overloaded",
            ));
        }
        _ => {}
    }
    Ok(charge)
}

fn read_lease(record: &Record, rate: Option<Rate>, charge: Action) -> Result<Option<u64>, Problem> {
    let Some(field) = record.get("lease") else { return Ok(None) };
    let algorithm = rate.map(|rate| rate.algorithm);
    if !matches!(
        algorithm,
        Some(Algorithm::FixedWindow | Algorithm::TokenBucket { .. } | Algorithm::Gcra { .. })
    ) {
        return Err(field
            .origin
            .problem("`lease` needs `algorithm`: fixed_window, token_bucket or gcra"));
    }
    if charge == Action::ChargeAlways || record.get("hold").is_some() {
        return Err(field.origin.problem("`lease` fits neither `hold` nor `charge: always`"));
    }
    field.number(1, MAX_LEASE).map(Some)
}

fn read_replaces<'r>(record: &'r Record<'r>, own: Option<&str>) -> Result<Vec<&'r str>, Problem> {
    let read = |item: &'r Record<'r>| match item.text("name") {
        None => Err(item.origin.problem("an item of `replaces` needs a `name`")),
        name if name == own => Err(item.origin.problem("a limit cannot replace itself")),
        Some(name) => Ok(name),
    };
    record.records("replaces").map(read).collect()
}
