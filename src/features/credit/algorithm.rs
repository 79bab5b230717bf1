//! A budget's balances, and the arithmetic of spending and refunding them.

mod draws;

use self::draws::{Draw, Source};
pub use self::draws::{Draws, Refund};
use crate::time::Micros;

/// The expiry of credit that has none. It is the largest time that a `bigint` holds.
pub const NEVER: Micros = i64::MAX as u64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Balances {
    /// How many grants the budget has had. They are numbered from 1.
    pub grants: u64,
    /// In the order of spending. A grant that is spent in full has no entry, unless it has been taken back.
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

/// A window, as a change to its usage finds it.
#[derive(Clone, Copy)]
pub struct Usage {
    pub used: u64,
    pub limit: u64,
}

impl Usage {
    /// What is left of the window's own limit.
    pub fn room(self, draws: &Draws) -> u64 {
        self.limit.saturating_sub(draws.own_part_of(self.used))
    }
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

    pub fn count(&self) -> usize {
        self.all.len()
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

    /// Pays for `amount` more usage by a call that was admitted `at`: first from the window's own limit, and
    /// then from the credit that had not expired by then.
    pub fn spend(&mut self, draws: &mut Draws, usage: Usage, amount: u64, at: Micros) {
        let span = draws.span_between_expiries(self.expiries(), at);
        let own = amount.min(usage.room(draws));
        draws.add(Draw { source: Source::Limit, amount: own, at, limit: 0 }, &span);
        let beyond_limit = |source, amount| Draw { source, amount, at, limit: usage.limit };
        let mut rest = amount - own;
        for balance in self.all.iter_mut().filter(|balance| balance.is_valid_at(at)) {
            let taken = rest.min(balance.unspent);
            (rest, balance.unspent) = (rest - taken, balance.unspent - taken);
            let source = Source::Grant { grant: balance.grant, expires: balance.expires };
            draws.add(beyond_limit(source, taken), &span);
        }
        draws.add(beyond_limit(Source::Overrun, rest), &span);
        self.all.retain(|balance| balance.unspent > 0 || balance.is_taken_back);
    }

    /// Undoes some of a window's usage. The `later` windows, oldest first, would have spent the credit that comes
    /// back ahead of any that lasts longer, so their draws are moved to it.
    pub fn refund(&mut self, draws: &mut Draws, refund: Refund, later: &mut [&mut Draws]) {
        let span = draws.span_between_expiries(self.expiries(), refund.at);
        let mut freed = draws.take(refund, span.end);
        while let Some((source, mut amount)) = freed.pop() {
            for window in later.iter_mut() {
                let comes_after = |draw: &Draw| {
                    draw.source.order() > source.order() && self.could_pay(source, draw.at)
                };
                let parts = window.move_to(source, amount, comes_after);
                amount -= parts.iter().map(|(_, part)| part).sum::<u64>();
                freed.extend(parts);
            }
            self.restore(source, amount);
        }
    }

    /// A call of an ended window came before those of the `later` ones. If the credit that is left cannot pay
    /// `needed` for it, this takes the rest back from the latest of them, which are overrun instead. Their refunds
    /// can still pay for an overrun, and so can a top-up in the open window.
    pub fn reclaim(&mut self, later: &mut [&mut Draws], needed: u64, at: Micros) {
        for window in later.iter_mut().rev() {
            let lacking = needed.saturating_sub(self.left(at));
            let is_usable = |draw: &Draw| self.could_pay(draw.source, at);
            for (source, amount) in window.move_to(Source::Overrun, lacking, is_usable) {
                self.restore(source, amount);
            }
        }
    }

    /// Whether the source is a grant that a call admitted `at` may draw on.
    fn could_pay(&self, source: Source, at: Micros) -> bool {
        let Source::Grant { grant, expires } = source else { return false };
        at < expires && !self.all.iter().any(|own| own.grant == grant && own.is_taken_back)
    }

    fn restore(&mut self, source: Source, amount: u64) {
        if let (Source::Grant { grant, expires }, 1..) = (source, amount) {
            self.entry(grant, expires).unspent += amount;
        }
    }

    /// Pays for the window's overrun, as far as its limit or the credit now allows.
    pub fn pay_overrun(&mut self, draws: &mut Draws, usage: Usage, now: Micros) {
        let overrun = draws.overrun();
        let used = usage.used.saturating_sub(overrun);
        if overrun > 0 && (self.left(now) > 0 || draws.own_part_of(used) < usage.limit) {
            draws.remove_overrun();
            self.spend(draws, Usage { used, ..usage }, overrun, now);
        }
    }

    fn expiries(&self) -> impl Iterator<Item = Micros> {
        self.all.iter().map(|balance| balance.expires)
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
    fn is_valid_at(&self, time: Micros) -> bool {
        time < self.expires && !self.is_taken_back
    }

    fn order(&self) -> (Micros, u64) {
        (self.expires, self.grant)
    }
}
