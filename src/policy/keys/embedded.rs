//! The standard ways in which an IPv6 address carries an IPv4 address.
//!
//! The IPv4 address identifies the caller only if the caller cannot choose it, because a translator wrote it
//! or replies are tunnelled to it. ISATAP (RFC 5214) is therefore left out: it puts the address in the
//! interface identifier, which any host can set. An ISATAP host is identified by its IPv6 network.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::Ipv6Net;

const fn prefix([a, b, c, d, e, f]: [u16; 6], length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, d, e, f, 0, 0), length)
}

/// RFC 4291.
const MAPPED: Ipv6Net = prefix([0, 0, 0, 0, 0, 0xffff], 96);
const COMPATIBLE: Ipv6Net = prefix([0; 6], 96);
/// RFC 2765.
const TRANSLATED: Ipv6Net = prefix([0, 0, 0, 0, 0xffff, 0], 96);
/// RFC 6052.
const NAT64_WELL_KNOWN: Ipv6Net = prefix([0x64, 0xff9b, 0, 0, 0, 0], 96);
/// RFC 8215.
const NAT64_LOCAL_USE: Ipv6Net = prefix([0x64, 0xff9b, 1, 0, 0, 0], 48);
/// RFC 3056.
const SIX_TO_FOUR: Ipv6Net = prefix([0x2002, 0, 0, 0, 0, 0], 16);
/// RFC 4380.
const TEREDO: Ipv6Net = prefix([0x2001, 0, 0, 0, 0, 0], 32);

pub enum Embedded {
    Address(Ipv4Addr),
    /// A translated address whose IPv4 host cannot be determined for certain. The full IPv6 address
    /// identifies the caller.
    Host,
    /// A tunnel to an address that the tunnel's standard forbids. No real caller has such an address.
    Forbidden,
}

/// Extracts the embedded IPv4 address. Returns `None` for an ordinary IPv6 address or network.
pub fn embedded(network: Ipv6Net) -> Option<Embedded> {
    let bits = network.addr().to_bits();
    let last = Ipv4Addr::from_bits(bits as u32);
    let public = |address| is_public(address).then_some(Embedded::Address(address));
    let is_in = |prefix: Ipv6Net| prefix.contains(&network);
    if is_in(SIX_TO_FOUR) && network.prefix_len() >= 48 {
        // The holder of the IPv4 address chooses all the bits after it.
        public(Ipv4Addr::from_bits((bits >> 80) as u32)).or(Some(Embedded::Forbidden))
    } else if network.prefix_len() < 128 {
        None
    } else if is_in(TEREDO) {
        // The client's address is inverted. The client chooses the server, flags and port before it.
        public(!last).or(Some(Embedded::Forbidden))
    } else if is_in(NAT64_WELL_KNOWN) || is_in(NAT64_LOCAL_USE) {
        // With a prefix shorter than /96 the last three bytes are zero, and the address does not show the
        // prefix length. A private IPv4 address is a different host behind each translator.
        let is_at_end = is_in(NAT64_WELL_KNOWN) || bits & 0xff_ffff != 0;
        public(last).filter(|_| is_at_end).or(Some(Embedded::Host))
    } else {
        // `::` and `::1` are not IPv4 addresses.
        let is_compatible = is_in(COMPATIBLE) && last.octets()[0] != 0;
        (is_in(MAPPED) || is_in(TRANSLATED) || is_compatible).then_some(Embedded::Address(last))
    }
}

/// Whether the callers in this network are identified by their IPv4 addresses.
pub fn holds_ipv4_callers(network: Ipv6Net) -> bool {
    let prefixes = [MAPPED, TRANSLATED, NAT64_WELL_KNOWN, SIX_TO_FOUR, TEREDO];
    prefixes.iter().any(|prefix| prefix.contains(&network))
        || NAT64_LOCAL_USE.contains(&network) && network.prefix_len() == 96
}

fn is_public(address: Ipv4Addr) -> bool {
    // 0.0.0.0/8, carrier-grade NAT (100.64.0.0/10), and multicast and everything above it.
    let is_reserved = matches!(address.octets(), [0, ..] | [100, 64..=127, ..] | [224..=255, ..]);
    !(is_reserved || address.is_private() || address.is_loopback() || address.is_link_local())
}
