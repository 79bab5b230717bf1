//! Who may do what: callers on the gRPC and HTTP listeners, and the domains that bound an admin user.

mod callers;
mod connection;
mod domains;

use std::sync::Arc;

pub use self::{
    callers::{Callers, read_tokens},
    connection::{Access, ConnectionAccess},
    domains::Domains,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Right {
    Check,
    /// To settle or renew a reservation.
    Settle,
    Refund,
    /// To send a limit of its own with a descriptor.
    SetLimit,
}

impl Right {
    const ALL: [Self; 4] = [Self::Check, Self::Settle, Self::Refund, Self::SetLimit];

    pub fn name(self) -> &'static str {
        ["check", "settle", "refund", "set_limit"][self as usize]
    }
}

/// One item of the callers file, less whom it is for.
struct Grant {
    domains: Domains,
    may: Vec<Right>,
}

/// All that one caller may do.
pub struct Rights {
    /// The caller in words, for the log and for its refusal. It holds no token.
    pub caller: String,
    grants: Vec<Arc<Grant>>,
}

impl Rights {
    pub fn has(&self, right: Right, domain: &[u8]) -> bool {
        self.domains_for(right).any(|domains| domains.has(domain))
    }

    pub fn domains_for(&self, right: Right) -> impl Iterator<Item = &Domains> {
        self.grants
            .iter()
            .filter(move |grant| grant.may.contains(&right))
            .map(|grant| &grant.domains)
    }

    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }
}
