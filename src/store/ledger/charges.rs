//! What a ledger lists of a call, so that a bill can be explained.

use std::ops::Range;

use crate::time::Micros;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChargeState {
    /// Its cost is an estimate. Once its hold has ended it is shown as `expired`.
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

/// One call's row for one budget, as the item that it comes with leaves it.
#[derive(Clone, Debug)]
pub struct Charge {
    /// With `at`, it tells the row from all others.
    pub id: i64,
    /// When the call was admitted. None for now.
    pub at: Option<Micros>,
    pub state: ChargeState,
    /// Below zero for a refund.
    pub cost: i64,
    /// From now, if it is reserved.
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
        /// Only an adjustment has one.
        reason: Option<String>,
    },
    /// The row is there, with this cost.
    Listed { cost: i64 },
}

impl Charge {
    pub fn new_id() -> i64 {
        fastrand::i64(1..)
    }

    /// A ledger denies the call of an adjustment that its window cannot take whole. Either way, the reading's
    /// `used` is that of the adjustment's window.
    pub fn is_adjustment(&self) -> bool {
        matches!(self.origin, Origin::New { reason: Some(_), .. })
    }

    /// By how much it changes the sum of its window's rows.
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
    /// It is reserved, and its hold has ended.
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
    /// The time and the id of the last row of the page before.
    pub after: Option<(Micros, i64)>,
    pub most: usize,
}

/// Its fields are as [`Charge`] and [`Origin`] describe them.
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
