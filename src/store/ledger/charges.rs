//! The rows in which a ledger lists each call's charges, so that a bill can be explained.

use std::ops::Range;

use crate::time::Micros;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChargeState {
    /// The cost is an estimate. Once its hold has ended, the charge is shown as `expired`.
    Reserved,
    Settled,
    /// The call was refused or its caller left, so it costs nothing.
    Void,
}

impl ChargeState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::Settled => "settled",
            Self::Void => "void",
        }
    }
}

/// One call's row for one budget, as it should be once the accompanying item has been applied.
#[derive(Clone, Debug)]
pub struct Charge {
    /// Together with `at`, this identifies the row.
    pub id: i64,
    /// When the call was admitted. `None` means the store's current time.
    pub at: Option<Micros>,
    pub state: ChargeState,
    /// Negative for a refund.
    pub cost: i64,
    /// For a reserved charge, how long from now it is held.
    pub hold: Micros,
    /// A JSON object of names and numbers.
    pub amounts: String,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub enum Origin {
    New {
        /// A JSON array of keys and values.
        entries: String,
        request_id: Option<String>,
        /// Only an adjustment has a reason.
        reason: Option<String>,
    },
    /// The row already exists, with this cost.
    Listed { cost: i64 },
}

impl Charge {
    pub fn new_id() -> i64 {
        fastrand::i64(1..)
    }

    /// A ledger denies an adjustment that its window cannot take in full. Whether or not it is denied, the
    /// reading's `used` is that of the adjusted window.
    pub fn is_adjustment(&self) -> bool {
        matches!(self.origin, Origin::New { reason: Some(_), .. })
    }

    /// How much this changes the sum of its window's rows.
    pub fn change(&self) -> i64 {
        match self.origin {
            Origin::New { .. } => self.cost,
            Origin::Listed { cost } => self.cost - cost,
        }
    }
}

/// A charge's state at the time of a listing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListedState {
    Reserved,
    /// The charge is still reserved, but its hold has ended.
    Expired,
    Settled,
    Void,
}

impl ListedState {
    pub const ALL: [Self; 4] = [Self::Reserved, Self::Expired, Self::Settled, Self::Void];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::Expired => "expired",
            Self::Settled => "settled",
            Self::Void => "void",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }
}

#[derive(Clone)]
pub struct ChargeQuery {
    pub domain: String,
    pub name: Option<String>,
    pub owner: Option<String>,
    pub state: Option<ListedState>,
    pub times: Range<Micros>,
    /// The time and the id of the previous page's last row.
    pub after: Option<(Micros, i64)>,
    pub most: usize,
    /// Lists the last rows instead of the first, newest first. It needs an `owner`.
    pub is_newest_first: bool,
}

/// A row of a listing. [`Charge`] and [`Origin`] describe the fields.
#[derive(Debug)]
pub struct ListedCharge {
    pub at: Micros,
    pub id: i64,
    pub name: String,
    pub owner: String,
    pub entries: String,
    pub request_id: Option<String>,
    pub amounts: String,
    pub cost: i64,
    pub state: ListedState,
    pub window_end: Micros,
    pub reason: Option<String>,
}
