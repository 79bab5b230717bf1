//! The interface for usage reports. A store with a ledger keeps each fixed window's owner and usage, even
//! after the window has ended.

pub mod charges;

use std::sync::Arc;

use async_trait::async_trait;

use self::charges::{ChargeQuery, ListedCharge};
use super::call::failure::Failure;
use crate::{
    features::{calendars::Calendar, notify::Shares},
    time::Micros,
};

/// The human-readable names of a fixed window's budget, and other facts that the reports need.
#[derive(Debug, PartialEq)]
pub struct Label {
    pub domain: Arc<str>,
    pub name: Arc<str>,
    pub owner: String,
    /// Used to work out when a window began.
    pub calendar: Option<Calendar>,
    /// The part of the limit that grants add now. None if that is not known, as in a reservation.
    pub granted: Option<u64>,
    /// The item's limit may be out of date, as in a reservation, so it must not replace the reported one.
    pub may_be_stale: bool,
    /// The key of the override in force, and the limit without it if that is known.
    pub overridden: Option<([u8; 16], Option<u64>)>,
    /// An override has set the limit to 0, so credit admits nothing.
    pub is_suspended: bool,
    /// False if the item's cost is not a caller's usage, as for a denied call or a lease.
    pub spends_credit: bool,
    pub notify: Option<Shares>,
}

#[derive(Clone, Copy)]
pub enum Windows {
    OpenAt(Micros),
    /// The windows that end in this range, which excludes `after` and includes `by`.
    Ended {
        after: Micros,
        by: Micros,
    },
}

#[derive(Clone)]
pub struct UsageQuery {
    pub domain: String,
    pub name: Option<String>,
    pub windows: Windows,
    /// Only windows whose settled usage is at least this percentage of their limit are listed. A limit of 0
    /// is replaced by the credit that the window has spent and that is left.
    pub above: f64,
    /// The window end and the key of the previous page's last row.
    pub after: Option<(Micros, [u8; 16])>,
    pub most: usize,
    /// The key by whose values each window is split.
    pub by: Option<String>,
}

pub struct UsageRow {
    pub key: [u8; 16],
    pub name: String,
    pub owner: String,
    pub starts: Micros,
    pub ends: Micros,
    pub used: u64,
    pub limit: u64,
    /// The part of `used` that is still an estimate.
    pub reserved: u64,
    /// The part of `used` that credit has paid for.
    pub credit_used: u64,
    /// The credit that the budget has left now.
    pub credit: u64,
    /// What the charges of the query's `by` values add up to, largest first.
    pub parts: Vec<UsagePart>,
}

#[derive(serde::Deserialize)]
pub struct UsagePart {
    pub value: String,
    pub used: i64,
    pub reserved: i64,
}

#[async_trait]
pub trait Ledger: Send + Sync {
    /// How long a charge is kept.
    fn charge_retention(&self) -> Micros;

    /// How long a window is kept after its end.
    fn usage_retention(&self) -> Micros;

    /// Returns a page of windows, ordered by end and then by key.
    async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, Failure>;

    /// Returns a budget's first window that ends after `time`. It may be unused, and may start after `time`.
    async fn first_window_ending_after(
        &self,
        key: [u8; 16],
        time: Micros,
    ) -> Result<Option<UsageRow>, Failure>;

    /// Returns a page of charges, ordered by time and then by id.
    async fn charges(&self, query: ChargeQuery) -> Result<Vec<ListedCharge>, Failure>;
}
