//! Picks values that together reach every combination of branches that two levels have for one key.

mod search;

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet, IpSub};

use super::{pattern_set::parse_regex, samples::sample_values};
use crate::policy::{Pattern, Step, keys::KeyType};

pub struct Representatives {
    pub values: Vec<Vec<u8>>,
    /// False if the patterns are too complex to search in full.
    pub is_complete: bool,
}

/// The usual spellings of an IPv4 and an IPv6 address.
const ADDRESSES: [&str; 2] = [
    r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}",
    r"[1-9a-f][0-9a-f]{3}(:[1-9a-f][0-9a-f]{0,3}){0,4}::1",
];

/// Takes the steps that each level has for the key, in file order.
pub fn representatives(levels: &[Vec<&Step>; 2]) -> Representatives {
    let steps = || levels.iter().flatten().copied();
    let mut values = Vec::from_iter(steps().flat_map(sample_values));
    for step in steps() {
        if let Pattern::Cidr(network, _) = &step.pattern {
            values.extend(neighbours(network).map(|address| address.to_string().into_bytes()));
            // A network also matches this spelling, and a wildcard that takes its place may not.
            values.extend(
                network.addr().is_ipv4().then(|| format!("::ffff:{}", network.addr()).into()),
            );
        }
    }
    let is_address = steps().any(|step| {
        matches!(step.pattern, Pattern::Cidr(..))
            || matches!(step.key_type, Some(KeyType::Address(_)))
    });
    let addresses = ["192.0.2.1", "2001:db8::1"].into_iter().filter(|_| is_address);
    values.extend(addresses.chain([""]).map(Vec::from));

    let [one, other] = levels.each_ref().map(|steps| {
        let general = steps
            .iter()
            .filter(|step| !matches!(step.pattern, Pattern::Exact(_) | Pattern::Cidr(..)));
        Vec::from_iter(general.map(|step| (step.unredacted(), step.key_type)))
    });
    let is_pattern = |step: &&Step| {
        matches!(step.pattern, Pattern::Wildcard(_) | Pattern::Regex(..)) && !step.key.contains('*')
    };
    // If the patterns have not changed, each value takes the same one in both levels, and a sample of each is
    // enough. But a sample is seldom an address.
    let has_changed = one != other;
    if !(has_changed || is_address) || !steps().any(|step| is_pattern(&step)) {
        return Representatives { values, is_complete: true };
    }
    let [one, other] = levels.each_ref().map(|steps| {
        Vec::from_iter(steps.iter().copied().filter(is_pattern).filter_map(Step::parsed))
    });
    let addresses = ADDRESSES.into_iter().filter(|_| is_address).flat_map(parse_regex).collect();
    let exact = steps().filter(|step| matches!(step.pattern, Pattern::Exact(_)));
    let exact = exact.map(|step| step.pattern_text().as_bytes()).collect();
    let is_complete = search::add_values(&[one, other, addresses], &exact, &mut values).is_some();
    Representatives { values, is_complete: is_complete || !has_changed }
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
