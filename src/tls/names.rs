//! The names in a client's certificate, and the patterns that pick them.

use std::net::IpAddr;

use rustls::pki_types::CertificateDer;
use x509_cert::{
    Certificate,
    der::Decode,
    ext::pkix::{SubjectAltName, name::GeneralName},
};

use crate::wildcard;

/// A certificate's `subjectAltName`s.
#[derive(Default)]
pub struct PeerNames {
    uris: Vec<String>,
    /// In lower case.
    hosts: Vec<String>,
    addresses: Vec<IpAddr>,
}

impl PeerNames {
    pub fn of(leaf: &CertificateDer) -> Self {
        let leaf = Certificate::from_der(leaf).ok();
        let given = leaf.and_then(|leaf| leaf.tbs_certificate.get::<SubjectAltName>().ok()?);
        let mut names = Self::default();
        for name in given.into_iter().flat_map(|(_, names)| names.0) {
            match name {
                GeneralName::UniformResourceIdentifier(uri) => names.uris.push(uri.to_string()),
                GeneralName::DnsName(host) => names.hosts.push(host.as_str().to_ascii_lowercase()),
                GeneralName::IpAddress(bytes) => {
                    let v4 = <[u8; 4]>::try_from(bytes.as_bytes()).map(IpAddr::from);
                    names
                        .addresses
                        .extend(v4.or(<[u8; 16]>::try_from(bytes.as_bytes()).map(IpAddr::from)));
                }
                _ => {}
            }
        }
        names
    }

    /// Whether any name matches. A `*` stands for any text, but a URI never matches a pattern for a host.
    pub fn matches(&self, pattern: &str) -> bool {
        if let Ok(address) = pattern.parse() {
            return self.addresses.contains(&address);
        }
        if pattern == "*" || pattern.contains(':') {
            let is_any = pattern == "*" && self.first().is_some();
            return is_any
                || self.uris.iter().any(|uri| wildcard::matches(pattern, uri.as_bytes()));
        }
        let pattern = pattern.to_ascii_lowercase();
        // A certificate for `*.example.com` is one for each host directly under that name.
        let covering = pattern.split_once('.').map(|(_, parent)| format!("*.{parent}"));
        self.hosts.iter().any(|host| {
            wildcard::matches(&pattern, host.as_bytes()) || Some(host) == covering.as_ref()
        })
    }

    pub fn first(&self) -> Option<String> {
        let text = self.uris.iter().chain(&self.hosts).next().cloned();
        text.or_else(|| self.addresses.first().map(IpAddr::to_string))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_only_names_of_its_own_kind() {
        let names = PeerNames {
            uris: vec!["spiffe://mesh/ns/orders/sa/x.billing.svc".into()],
            hosts: vec!["api.orders.svc".into(), "*.edge.svc".into()],
            addresses: vec!["::1".parse().unwrap()],
        };
        for pattern in [
            "*",
            "spiffe://mesh/ns/orders/*",
            "spiffe://mesh/*/sa/*",
            "*.Orders.svc",
            "a.edge.svc",
            "0::1",
        ] {
            assert!(names.matches(pattern), "{pattern}");
        }
        for pattern in [
            "spiffe://mesh/ns/order/*",
            "spiffe://mesh/ns/orders",
            "*.billing.svc",
            "orders.svc",
            "a.b.edge.svc",
            "::2",
        ] {
            assert!(!names.matches(pattern), "{pattern}");
        }
        assert!(!PeerNames::default().matches("*"));
    }
}
