//! What a store keeps so that usage can be reported: whose each fixed window is, also after it ends.

use std::sync::Arc;

use async_trait::async_trait;

use super::failure::Failure;
use crate::{policy::Calendar, time::Micros};

/// Names a fixed window's budget for people.
#[derive(Debug, PartialEq)]
pub struct Label {
    pub domain: Arc<str>,
    pub name: Arc<str>,
    pub owner: String,
    /// Tells when a window began.
    pub calendar: Option<Calendar>,
    /// The part of the limit that grants have added.
    pub granted: u64,
    /// The item's limit may not be the one in force, as when it comes from a reservation.
    pub is_dated: bool,
}

/// The windows of a domain that were open at one moment.
#[derive(Clone)]
pub struct UsageQuery {
    pub domain: String,
    pub name: Option<String>,
    pub at: Micros,
    /// The least share of its limit that a window has used, in percent.
    pub above: f64,
    /// The key of the last row of the page before.
    pub after: Option<[u8; 16]>,
    pub most: usize,
}

pub struct UsageRow {
    pub key: [u8; 16],
    pub name: String,
    pub owner: String,
    pub starts: Micros,
    pub ends: Micros,
    pub used: u64,
    pub limit: u64,
}

#[async_trait]
pub trait Ledger: Send + Sync {
    /// How long it keeps a charge.
    fn charge_retention(&self) -> Micros;

    /// In order of key.
    async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, Failure>;
}
