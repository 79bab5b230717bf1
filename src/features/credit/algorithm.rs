//! A budget's balances, and the arithmetic of spending and refunding them.

mod draws;

pub use self::draws::Draws;
use self::draws::Source;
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
        draws.add(Source::Limit, own, at, &span);
        let mut rest = amount - own;
        for balance in self.all.iter_mut().filter(|balance| balance.is_valid_at(at)) {
            let taken = rest.min(balance.unspent);
            (rest, balance.unspent) = (rest - taken, balance.unspent - taken);
            let source = Source::Grant { grant: balance.grant, expires: balance.expires };
            draws.add(source, taken, at, &span);
        }
        draws.add(Source::Overrun, rest, at, &span);
        self.all.retain(|balance| balance.unspent > 0 || balance.is_taken_back);
    }

    /// Undoes `amount` of the usage of a call that was admitted `at`.
    pub fn refund(&mut self, draws: &mut Draws, amount: u64, at: Micros) {
        let span = draws.span_between_expiries(self.expiries(), at);
        self.restore(draws.take(amount, at, span.end));
    }

    /// A call of an ended window came before those of the open one. If the credit that is left cannot pay
    /// `needed` for it, this takes the rest back from the `open` window, which is overrun instead. That window's
    /// refunds and top-ups can still pay for an overrun, and an ended window's could not.
    pub fn reclaim(&mut self, open: &mut Draws, needed: u64, at: Micros) {
        let is_usable = |source| match source {
            Source::Grant { grant, expires } => {
                at < expires && !self.all.iter().any(|own| own.grant == grant && own.is_taken_back)
            }
            Source::Limit | Source::Overrun => false,
        };
        let parts = open.give_up(needed.saturating_sub(self.left(at)), is_usable);
        self.restore(parts);
    }

    fn restore(&mut self, parts: Vec<(Source, u64)>) {
        for (source, returned) in parts {
            if let Source::Grant { grant, expires } = source {
                self.entry(grant, expires).unspent += returned;
            }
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
