//! Lists the prices that differ between two policies.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use jiff::Timestamp;

use crate::{
    features::pricing::list::Prices,
    policy::{PolicySet, digest},
    time::Micros,
};

/// Returns a line for each price that is new, changed or gone.
pub fn changed_prices(old: &PolicySet, new: &PolicySet) -> Vec<String> {
    let is_secret = |domain: &str, key: &str| {
        [old, new].iter().any(|policy| policy.secrets_of(domain).covers(key.as_bytes()))
    };
    let (old, new) = (all_prices(old, is_secret), all_prices(new, is_secret));
    let places: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let describe = |place: &String| {
        let [was, is] = [&old, &new].map(|all| all.get(place).map(ToString::to_string));
        match (was, is) {
            (Some(was), Some(is)) if was != is => {
                Some(format!("changed price: {place}: {is}; it was {was}"))
            }
            (None, Some(is)) => Some(format!("new price: {place}: {is}")),
            (Some(was), None) => Some(format!("removed price: {place}: {was}")),
            _ => None,
        }
    };
    places.into_iter().filter_map(describe).collect()
}

/// Each price list that some limit uses, by where it applies.
fn all_prices(
    policy: &PolicySet,
    is_secret: impl Fn(&str, &str) -> bool,
) -> BTreeMap<String, &Prices> {
    let (mut all, mut tables_seen) = (BTreeMap::new(), HashSet::default());
    for (rule, limit) in
        policy.rules.iter().flat_map(|rule| rule.limits.iter().map(move |limit| (rule, limit)))
    {
        let Some(table) = limit.features.price_table.as_ref().map(|used| &used.table) else {
            let place = || {
                let steps =
                    rule.path.iter().map(|step| step.shown(is_secret(&rule.domain, &step.key)));
                format!(
                    "{}: {}: {}",
                    rule.domain,
                    Vec::from_iter(steps).join(","),
                    limit.public_name
                )
            };
            all.extend(limit.features.prices.as_deref().map(|prices| (place(), prices)));
            continue;
        };
        if !tables_seen.insert((&rule.domain, &table.name)) {
            continue;
        }
        for (value, history) in &table.rows {
            let entry = match &**value {
                [] => format!("any other {}", table.key),
                _ if is_secret(&rule.domain, &table.key) => {
                    format!("{}={}", table.key, digest(value))
                }
                _ => format!("{}={}", table.key, String::from_utf8_lossy(value)),
            };
            let place = |from| format!("{}: {}: {entry}{}", rule.domain, table.name, since(from));
            all.extend(history.iter().map(|(&from, prices)| (place(from), &**prices)));
        }
    }
    all
}

fn since(from: Micros) -> String {
    let time = Timestamp::from_microsecond(from as i64).ok().filter(|_| from > 0);
    time.map(|time| format!(" from {time}")).unwrap_or_default()
}
