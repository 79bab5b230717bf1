//! Finds the amounts that a limit prices but that no call has given it, as when a trace misspells a column.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use crate::limiter::{Applied, Request};

/// Whether each priced amount has been given, by the limit's name and then the amount's.
#[derive(Default)]
pub struct GivenAmounts(BTreeMap<Arc<str>, BTreeMap<String, bool>>);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MissingAmounts {
    pub limit: String,
    pub names: Vec<String>,
    /// The limit has been given no amount at all, so it has charged nothing.
    pub is_all: bool,
}

impl GivenAmounts {
    pub fn add(&mut self, request: &Request, Applied { limit, .. }: &Applied) {
        let Some(prices) = &limit.features.prices else { return };
        let given = self.0.entry(limit.public_name.clone()).or_default();
        for name in prices.names() {
            let has_it = request.amounts.contains_key(name.as_bytes());
            match given.get_mut(name) {
                Some(is_given) => *is_given |= has_it,
                None => drop(given.insert(name.to_owned(), has_it)),
            }
        }
    }

    pub fn missing(self) -> Vec<MissingAmounts> {
        let of_limit = |(limit, given): (Arc<str>, BTreeMap<String, bool>)| {
            let is_all = given.values().all(|is_given| !is_given);
            let names = Vec::from_iter(
                given.into_iter().filter(|(_, is_given)| !is_given).map(|(name, _)| name),
            );
            (!names.is_empty()).then(|| MissingAmounts { limit: limit.to_string(), names, is_all })
        };
        self.0.into_iter().filter_map(of_limit).collect()
    }
}
