//! Which alerts a window has had, and which are due.

use std::{fmt, sync::Arc};

use rust_decimal::Decimal;

/// A share of a limit, in hundredths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(pub u32);

/// In rising order.
pub type Shares = Arc<[Share]>;

const WHOLE: u128 = 10_000;

impl Share {
    /// Returns the least usage that reaches this share of `whole`.
    pub fn of(self, whole: u64) -> u64 {
        (u128::from(whole) * u128::from(self.0)).div_ceil(WHOLE) as u64
    }

    fn reached_by(used: u64, whole: u64) -> Self {
        Self((u128::from(used) * WHOLE / u128::from(whole.max(1))).try_into().unwrap_or(u32::MAX))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", Decimal::new(self.0.into(), 2).normalize())
    }
}

/// What a window may use.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub limit: u64,
    /// The credit that the window has spent, and that which is left.
    pub credit: u64,
    /// How many grants of credit the budget has had.
    pub grants: u64,
}

impl Allowance {
    /// What the shares are shares of. A prepaid budget has only its credit.
    pub fn whole(&self) -> u64 {
        if self.limit > 0 { self.limit } else { self.credit }
    }
}

/// The alerts that one window has had.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Alerted {
    /// No share up to this one is due.
    pub share: Share,
    /// The highest limit so far, so that calls under two plans in turn cannot repeat an alert without end.
    limit: u64,
    grants: u64,
    pub is_exhausted: bool,
}

impl Alerted {
    pub fn read(stored: &[u64]) -> Option<Self> {
        let &[share, limit, grants, is_exhausted] = stored else { return None };
        Some(Self {
            share: Share(share.try_into().ok()?),
            limit,
            grants,
            is_exhausted: is_exhausted == 1,
        })
    }

    pub fn stored(&self) -> [u64; 4] {
        [self.share.0.into(), self.limit, self.grants, self.is_exhausted.into()]
    }

    /// After an upgrade or a top-up, the shares that `used` is now below can be passed again.
    pub fn under(self, allowance: Allowance, used: u64) -> Self {
        let has_grown = match allowance.limit {
            0 => allowance.grants > self.grants,
            limit => limit > self.limit,
        };
        match has_grown && self.share > Share(0) {
            true => {
                self.after(self.share.min(Share::reached_by(used, allowance.whole())), allowance)
            }
            false => self,
        }
    }

    pub fn after(self, share: Share, allowance: Allowance) -> Self {
        Self { share, limit: self.limit.max(allowance.limit), grants: allowance.grants, ..self }
    }
}
