//! Which alerts a window has had, and which are due.

use std::{fmt, sync::Arc};

use rust_decimal::Decimal;

/// A share of a limit, in hundredths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(pub u32);

/// In rising order.
pub type Shares = Arc<[Share]>;

const WHOLE: u128 = 10_000;
const MOST_OTHER_LIMITS: usize = 32;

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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Alerted {
    /// No share of `limit` up to this one is due.
    pub share: Share,
    limit: u64,
    grants: u64,
    pub is_exhausted: bool,
    /// The same for the window's other limits, oldest first, so that calls under two plans in turn cannot repeat an
    /// alert without end.
    others: Vec<(u64, Share)>,
}

impl Alerted {
    pub fn read(stored: &[u64]) -> Option<Self> {
        let (&[share, limit, grants, is_exhausted], rest) = stored.split_first_chunk()?;
        let (others, []) = rest.as_chunks() else { return None };
        let read_share = |share: u64| share.try_into().ok().map(Share);
        let other = |&[limit, share]: &[u64; 2]| Some((limit, read_share(share)?));
        Some(Self {
            share: read_share(share)?,
            limit,
            grants,
            is_exhausted: is_exhausted == 1,
            others: others.iter().map(other).collect::<Option<_>>()?,
        })
    }

    pub fn stored(&self) -> impl Iterator<Item = u64> {
        let others = self.others.iter().flat_map(|&(limit, share)| [limit, share.0.into()]);
        [self.share.0.into(), self.limit, self.grants, self.is_exhausted.into()]
            .into_iter()
            .chain(others)
    }

    /// Under another limit or after a top-up, the shares that `used` is now below can be passed again.
    pub fn under(&self, allowance: Allowance, used: u64) -> Self {
        let is_topped_up = allowance.limit == 0 && allowance.grants > self.grants;
        let has_had_any = self.share > Share(0) || !self.others.is_empty();
        if !has_had_any || allowance.limit == self.limit && !is_topped_up {
            return self.clone();
        }
        let mut next = self.clone();
        next.others.push((self.limit, self.share));
        let mut next =
            next.after(self.share.min(Share::reached_by(used, allowance.whole())), allowance);
        if let Some(position) = next.others.iter().position(|(limit, _)| *limit == next.limit) {
            next.share = next.share.max(next.others.remove(position).1);
        }
        next.others.drain(..next.others.len().saturating_sub(MOST_OTHER_LIMITS));
        next
    }

    pub fn after(&self, share: Share, allowance: Allowance) -> Self {
        let mut others = self.others.clone();
        // What was passed of the credit says nothing of the credit after a top-up.
        others.retain(|(limit, _)| *limit > 0 || allowance.grants == self.grants);
        Self { share, limit: allowance.limit, grants: allowance.grants, others, ..*self }
    }
}
