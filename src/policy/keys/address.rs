//! `type: address`: normalizes an IP address to the network that identifies the caller.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::embedded::{Embedded, embedded};
use crate::policy::{Problem, yaml::node::Record};

/// The caller name that all invalid addresses share.
pub const UNKNOWN: &str = "unknown";
/// The address that rules see for an invalid one, so that `cidr: 0.0.0.0/0` limits it.
const UNSPECIFIED: &str = "0.0.0.0";
const MAX_HOPS: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressType {
    v4: u8,
    v6: u8,
    hops: u8,
}

impl AddressType {
    pub const USUAL: Self = Self { v4: 32, v6: 64, hops: 1 };

    pub(super) fn read(record: &Record) -> Result<Self, Problem> {
        let number = |key, default, least, most| {
            let Some(field) = record.get(key) else { return Ok(default) };
            let number =
                field.text().trim().parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| field.invalid(&format!("must be from {least} to {most}")))
        };
        Ok(Self {
            v4: number("v4", Self::USUAL.v4, 0, 32)?,
            v6: number("v6", Self::USUAL.v6, 0, 128)?,
            hops: number("hops", Self::USUAL.hops, 1, MAX_HOPS)?,
        })
    }

    /// Returns the prefix length that identifies a caller in this network's address family.
    pub(super) fn prefix_for(self, network: IpNet) -> u8 {
        if network.addr().is_ipv4() { self.v4 } else { self.v6 }
    }

    /// Returns the caller's network and, if it differs, the full address. Returns `None` for a plain IPv4
    /// address that needs no change.
    pub(in crate::policy) fn normalize(self, value: &[u8]) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
        // Rust parses an IPv4 address only in its canonical form, so one that parses needs no change.
        if self.v4 == 32 && str::from_utf8(value).is_ok_and(|text| text.parse::<Ipv4Addr>().is_ok())
        {
            return None;
        }
        let Some((owner, whole)) = self.identify(value) else {
            return Some((UNKNOWN.into(), Some(UNSPECIFIED.into())));
        };
        Some((spell(owner), (owner != whole).then(|| spell(whole))))
    }

    /// Returns the caller in an `X-Forwarded-For` list: its network if `as_network`, or else its full
    /// address.
    pub fn caller(self, list: &[u8], as_network: bool) -> Vec<u8> {
        let name = |(owner, whole)| spell(if as_network { owner } else { whole });
        self.identify(list).map_or_else(|| UNKNOWN.into(), name)
    }

    /// Picks the caller from a comma-separated list, and returns its network and its full address.
    fn identify(self, list: &[u8]) -> Option<(IpNet, IpNet)> {
        // A list shorter than `hops` went through fewer proxies, so its first item is the client.
        let item = list.rsplit(|&byte| byte == b',').take(self.hops.into()).last()?;
        let mut whole = read_network(item)?;
        if let IpNet::V6(network) = whole {
            match embedded(network) {
                Some(Embedded::Address(address)) => whole = IpAddr::V4(address).into(),
                Some(Embedded::Host) => return Some((whole, whole)),
                Some(Embedded::Forbidden) => return None,
                None => {}
            }
        }
        let length = self.prefix_for(whole).min(whole.prefix_len());
        Some((IpNet::new_assert(whole.addr(), length).trunc(), whole))
    }
}

fn spell(network: IpNet) -> Vec<u8> {
    let is_host = network.prefix_len() == network.max_prefix_len();
    if is_host { network.addr().to_string() } else { network.to_string() }.into()
}

/// Parses an address, ignoring any port, brackets and zone. Also parses a network, as Envoy's
/// `masked_remote_address` sends.
pub fn read_network(value: &[u8]) -> Option<IpNet> {
    let text = str::from_utf8(value).ok()?.trim();
    if text.contains('/')
        && let Ok(network) = text.parse::<IpNet>()
    {
        return Some(network.trunc());
    }
    let host = match (text.strip_prefix('['), text.split_once(':')) {
        (Some(bracketed), _) => bracketed.split_once(']')?.0,
        (None, Some((host, port))) if !port.contains(':') => host,
        _ => text,
    };
    let address: IpAddr = host.split('%').next()?.parse().ok()?;
    Some(address.to_canonical().into())
}
