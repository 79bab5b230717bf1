//! What a ledger lists of a call, so that a bill can be explained.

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

    /// By how much it changes the sum of its window's rows.
    pub(super) fn change(&self) -> i64 {
        match self.origin {
            Origin::New { .. } => self.cost,
            Origin::Listed { cost } => self.cost - cost,
        }
    }
}
