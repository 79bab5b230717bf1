//! Picks values that together reach every combination of branches that two levels have for one key.

mod search;

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet, IpSub};

use super::samples::sample_values;
use crate::policy::{Pattern, Step};

pub struct Representatives {
    pub values: Vec<Vec<u8>>,
    /// False if the patterns are too complex to search in full.
    pub is_complete: bool,
}

/// Takes the steps that each level has for the key, in file order.
pub fn representatives(levels: &[Vec<&Step>; 2]) -> Representatives {
    let steps = || levels.iter().flatten().copied();
    let mut values = Vec::from_iter(steps().flat_map(sample_values));
    for step in steps() {
        if let Pattern::Cidr(network, _) = &step.pattern {
            values.extend(neighbours(network).map(|address| address.to_string().into_bytes()));
        }
    }
    let [one, other] = levels.each_ref().map(|steps| {
        let general = steps
            .iter()
            .filter(|step| !matches!(step.pattern, Pattern::Exact(_) | Pattern::Cidr(..)));
        Vec::from_iter(general.map(|step| (step.unredacted(), step.key_type)))
    });
    let is_pattern = |step: &&Step| {
        matches!(step.pattern, Pattern::Wildcard(_) | Pattern::Regex(..)) && !step.key.contains('*')
    };
    // If the patterns have not changed, each value takes the same one in both levels, and a sample of each is enough.
    if one == other || !steps().any(|step| is_pattern(&step)) {
        return Representatives { values, is_complete: true };
    }
    let patterns = levels.each_ref().map(|steps| {
        Vec::from_iter(steps.iter().copied().filter(is_pattern).filter_map(Step::parsed))
    });
    let exact = steps().filter(|step| matches!(step.pattern, Pattern::Exact(_)));
    let exact = exact.map(|step| step.pattern_text().as_bytes()).collect();
    let is_complete = search::add_values(&patterns, &exact, &mut values).is_some();
    Representatives { values, is_complete }
}

/// Returns the addresses just below and just above a network.
fn neighbours(network: &IpNet) -> [IpAddr; 2] {
    match network {
        IpNet::V4(own) => {
            [own.network().saturating_sub(1), own.broadcast().saturating_add(1)].map(Into::into)
        }
        IpNet::V6(own) => {
            [own.network().saturating_sub(1), own.broadcast().saturating_add(1)].map(Into::into)
        }
    }
}
