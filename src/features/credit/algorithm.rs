//! A budget's balances, and the arithmetic of spending and refunding them.

mod draws;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use smallvec::SmallVec;

pub use self::draws::Draws;
use self::draws::{Draw, Segment};
use crate::time::Micros;

/// The expiry of credit that has none. It is the largest time that a `bigint` holds.
pub const NEVER: Micros = i64::MAX as u64;
/// So many of the latest grants keep their entry when they are spent in full. A refund may yet revive one, and the
/// segments of later windows must then be split at its expiry.
const SPENT_KEPT: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Balances {
    /// How many grants the budget has had. They are numbered from 1.
    pub grants: u64,
    /// In the order of spending. An old grant that is spent in full has no entry, unless it has been taken back.
    all: Vec<Balance>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub grant: u64,
    /// Taking a grant back makes it expire at once.
    pub expires: Micros,
    pub unspent: u64,
    pub is_taken_back: bool,
}

/// A change to a window's usage.
#[derive(Clone, Copy)]
pub struct Change {
    pub before: u64,
    pub after: u64,
    /// When the call that makes the change, or that it corrects, was admitted.
    pub at: Micros,
    /// The limit that more usage counts against, or that a refund's call was admitted under.
    pub limit: u64,
}

impl Balances {
    /// Reads the stored form: `grants`, and then the four fields of each balance.
    pub fn read(stored: &[u64]) -> Option<Self> {
        let (&grants, rest) = stored.split_first()?;
        let (balances, []) = rest.as_chunks() else { return None };
        let balance = |&[grant, expires, unspent, is_taken_back]: &[u64; 4]| Balance {
            grant,
            expires,
            unspent,
            is_taken_back: is_taken_back == 1,
        };
        Some(Self { grants, all: balances.iter().map(balance).collect() })
    }

    pub fn stored(&self) -> impl Iterator<Item = u64> {
        let fields =
            |one: &Balance| [one.grant, one.expires, one.unspent, one.is_taken_back.into()];
        std::iter::once(self.grants).chain(self.all.iter().flat_map(fields))
    }

    /// How many grants need their entry.
    pub fn count(&self) -> usize {
        self.all.iter().filter(|one| one.is_needed()).count()
    }

    pub fn left(&self, now: Micros) -> u64 {
        self.all.iter().filter(|one| one.is_valid_at(now)).map(|one| one.unspent).sum()
    }

    /// Returns the new grant's number.
    pub fn give(&mut self, amount: u64, expires: Micros) -> u64 {
        self.grants += 1;
        self.entry(self.grants, expires).unspent = amount;
        self.grants
    }

    /// Ends a grant, and returns what was left of it.
    pub fn take_back(&mut self, grant: u64, expires: Micros, now: Micros) -> u64 {
        let balance = self.entry(grant, expires);
        let left = if balance.is_valid_at(now) { balance.unspent } else { 0 };
        (balance.expires, balance.is_taken_back) = (expires.min(now), true);
        self.all.sort_by_key(Balance::order);
        left
    }

    pub fn remove_where(&mut self, is_due: impl Fn(&Balance) -> bool) -> Vec<Balance> {
        self.all.extract_if(.., |balance| is_due(balance)).collect()
    }

    /// Spends or refunds for a change in a window's usage. Its call came before those of the `later` windows, which
    /// are oldest first, so they are paid for again with what it leaves.
    pub fn follow(&mut self, draws: &mut Draws, change: Change, later: &mut [&mut Draws]) {
        let expiries = self.all.iter().map(|balance| balance.expires);
        let first = match change.after.cmp(&change.before) {
            Ordering::Greater => draws.add(change, self.grants, expiries),
            Ordering::Less => draws.subtract(change),
            Ordering::Equal => return,
        };
        draws.pay_from_limit(first, change.after);
        let of_later = later.iter_mut().flat_map(|window| window.segments_from(0));
        let segments: SmallVec<[_; 4]> =
            draws.segments_from(first).iter_mut().chain(of_later).collect();
        for draw in segments.iter().flat_map(|segment| &segment.draws) {
            self.entry(draw.grant, draw.expires).unspent += draw.amount;
        }
        segments.into_iter().for_each(|segment| self.pay(segment));
        draws.remove_empty();
        let is_recent = |own: &Balance| own.expires < NEVER && own.grant + SPENT_KEPT > self.grants;
        self.all.retain(|own| own.is_needed() || is_recent(own));
    }

    /// Pays for a segment whose draws have been returned, from the grants that there were at its time. A grant that
    /// has been taken back pays no more than it did before.
    fn pay(&mut self, segment: &mut Segment) {
        let is_taken_back =
            |draw: &Draw| self.all.iter().any(|own| own.grant == draw.grant && own.is_taken_back);
        let mut usable: SmallVec<[_; 4]> = segment.draws.drain(..).filter(is_taken_back).collect();
        for &Balance { grant, expires, unspent, .. } in self
            .all
            .iter()
            .filter(|own| own.grant <= segment.grants && own.is_valid_at(segment.starts))
        {
            usable.push(Draw { grant, expires, amount: unspent });
        }
        usable.sort_by_key(|draw| (draw.expires, draw.grant));
        let mut rest = segment.beyond_limit();
        for draw in usable {
            let amount = rest.min(draw.amount);
            if amount > 0 {
                rest -= amount;
                self.entry(draw.grant, draw.expires).unspent -= amount;
                segment.draws.push(Draw { amount, ..draw });
            }
        }
    }

    /// Pays for the window's overrun, as far as its limit or the credit now allows.
    pub fn pay_overrun(&mut self, draws: &mut Draws, used: u64, limit: u64, now: Micros) {
        let overrun = draws.overrun();
        let before = used.saturating_sub(overrun);
        if overrun > 0 && (self.left(now) > 0 || before.saturating_sub(draws.credit_used()) < limit)
        {
            draws.remove_overrun();
            self.follow(draws, Change { before, after: used, at: now, limit }, &mut []);
        }
    }

    /// Finds a grant's balance, or adds an empty one.
    fn entry(&mut self, grant: u64, expires: Micros) -> &mut Balance {
        let position = self.all.iter().position(|balance| balance.grant == grant);
        let position = position.unwrap_or_else(|| {
            let empty = Balance { grant, expires, unspent: 0, is_taken_back: false };
            let position = self.all.partition_point(|other| other.order() < empty.order());
            self.all.insert(position, empty);
            position
        });
        &mut self.all[position]
    }
}

impl Balance {
    fn is_needed(&self) -> bool {
        self.unspent > 0 || self.is_taken_back
    }

    fn is_valid_at(&self, time: Micros) -> bool {
        time < self.expires && !self.is_taken_back
    }

    fn order(&self) -> (Micros, u64) {
        (self.expires, self.grant)
    }
}
