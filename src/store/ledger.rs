//! What a store keeps so that usage can be reported: whose each fixed window is, also after it ends.

pub mod charges;

use std::sync::Arc;

use async_trait::async_trait;

use self::charges::{ChargeQuery, ListedCharge};
use super::call::failure::Failure;
use crate::{features::calendars::Calendar, time::Micros};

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

#[derive(Clone, Copy)]
pub enum Windows {
    OpenAt(Micros),
    /// A window that ends at `by` is among them, and one that ends at `after` is not.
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
    /// The least share of its limit that a window has used and settled, in percent.
    pub above: f64,
    /// The end and the key of the last row of the page before.
    pub after: Option<(Micros, [u8; 16])>,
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
    /// The part of `used` that is still an estimate.
    pub reserved: u64,
}

#[async_trait]
pub trait Ledger: Send + Sync {
    /// How long it keeps a charge.
    fn charge_retention(&self) -> Micros;

    /// How long it keeps a window after its end.
    fn usage_retention(&self) -> Micros;

    /// In order of end, and then of key.
    async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, Failure>;

    /// Of one budget. The window may have nothing used, and may start after the moment.
    async fn first_window_ending_after(
        &self,
        key: [u8; 16],
        moment: Micros,
    ) -> Result<Option<UsageRow>, Failure>;

    /// In order of time, and then of id.
    async fn charges(&self, query: ChargeQuery) -> Result<Vec<ListedCharge>, Failure>;
}
