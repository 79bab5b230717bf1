//! Reads a limit's `fair` and `weight`, and names its tenants.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

use crate::policy::{
    BudgetKey, Owners, PolicySet, Problem, Record, SchemaField, Shape, Step,
    budget::{
        Identity,
        scope::{keys_of, positions_of},
    },
};

const MAX_WEIGHT: u64 = 1_000;

pub const KEYS: &[SchemaField] = &[("fair", Shape::Texts), ("weight", Shape::Text)];

#[derive(Clone, Debug)]
pub struct Fair {
    /// The keys that tell tenants apart, in order of name.
    pub keys: Box<[Box<str>]>,
    /// The same keys, by their positions in the rule.
    pub positions: Box<[u8]>,
    pub weight: u16,
}

pub fn read(record: &Record, path: &[Arc<Step>]) -> Result<Option<Arc<Fair>>, Problem> {
    let Some(field) = record.get("fair") else {
        let alone = record.get("weight").map(|field| field.origin.problem("`weight` needs `fair`"));
        return alone.map_or(Ok(None), Err);
    };
    let refuse = |cause: &str| Err(field.origin.problem(cause));
    let keys = keys_of(path);
    let mut positions = positions_of(field, &keys)?;
    if positions.is_empty() {
        return refuse("`fair` needs the keys that tell tenants apart, as in `fair: [tenant]`");
    }
    let is_owner =
        |key: &str| record.get("by").is_some_and(|by| by.texts().any(|listed| listed == key));
    if field.texts().all(is_owner) {
        return refuse(
            "`by` has every key of `fair`, so each tenant has a pool to itself: take them out of `by`",
        );
    }
    // Rules that share a pool may nest its keys in different orders.
    positions.sort_by_key(|&position| keys[usize::from(position)]);
    let weight = record.get("weight").map_or(Ok(1), |field| field.number(1, MAX_WEIGHT))?;
    Ok(Some(Arc::new(Fair {
        keys: positions.iter().map(|&position| keys[usize::from(position)].into()).collect(),
        positions: positions.into(),
        weight: weight as u16,
    })))
}

pub fn in_words(Fair { keys, weight, .. }: &Fair) -> String {
    format!("shared fairly by {}, at weight {weight}", keys.join(" and "))
}

/// Whether the limit's `fair` names this key. By default such a key does not divide the budget.
pub fn is_tenant_key(record: &Record, key: &str) -> bool {
    record.get("fair").is_some_and(|fair| fair.texts().any(|listed| listed == key))
}

/// A digest of the keys of `fair`, or 0 if there are none. It is part of the identity of a pool that has
/// no name, so it must not change.
pub fn pool_tag(record: &Record) -> u128 {
    let Some(fair) = record.get("fair") else { return 0 };
    let mut identity = Identity::new(b'p');
    BTreeSet::from_iter(fair.texts()).iter().for_each(|key| identity.text(key.as_bytes()));
    u128::from_le_bytes(identity.digest().0)
}

impl Owners<'_> {
    /// The key of a tenant's own meter in a pool.
    pub fn tenant_key(&self, fair: &Fair, pool: BudgetKey) -> BudgetKey {
        let mut identity = Identity::new(b't');
        identity.text(&pool.digest);
        self.describe_tenant(fair, |key, value| {
            identity.text(key);
            identity.text(value);
        });
        BudgetKey { digest: identity.digest().0, ..pool }
    }

    /// Calls `add` with each key and value that identifies the tenant within its pool.
    pub fn describe_tenant(&self, fair: &Fair, mut add: impl FnMut(&[u8], &[u8])) {
        self.for_each_part(Some(&fair.positions), |key, value, _| add(key, value));
    }
}

/// Warns of a likely mistake: a rule that sets one tenant's `weight` but leaves out the `budget` name, and so
/// gives that tenant a separate pool.
pub fn lint(policy: &PolicySet) -> Vec<Problem> {
    let pools = policy.rules.iter().flat_map(|rule| {
        rule.limits.iter().filter_map(move |limit| {
            let keys: Vec<_> = rule.path.iter().map(|step| &step.key).collect();
            let likeness =
                (&rule.domain, keys, &limit.features.fair.as_ref()?.keys, limit.rate.period);
            Some((likeness, limit.budget_name(), rule))
        })
    });
    let named: HashMap<_, _> =
        pools.clone().filter_map(|(likeness, name, _)| Some((likeness, name?))).collect();
    let warnings = pools.filter_map(|(likeness, budget, rule)| {
        let name = *named.get(&likeness).filter(|_| budget.is_none())?;
        let is_apart = rule.limits.iter().all(|limit| limit.budget_name() != Some(name));
        Some(rule.path.last().filter(|_| is_apart)?.origin.problem(format!(
            "this rule's `fair` limit has a pool of its own: to share the pool of the other rules, add `budget: {name}`"
        )))
    });
    warnings.collect()
}
