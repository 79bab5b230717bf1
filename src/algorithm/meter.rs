//! One budget's state, whichever algorithm keeps it.

use super::{
    Bucket, Cycle, FixedWindow, SlidingCounter, Terms, Wait, concurrency::Concurrency,
    sliding_log::SlidingLog,
};
use crate::time::{Micros, SECOND, YEAR};

/// Waits are cut to this, so that every moment stays exact as a Lua number.
pub(super) const MAX_WAIT: Micros = 100 * YEAR;

/// The numbers are part of every key in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    FixedWindow = 1,
    SlidingCounter = 2,
    Bucket = 3,
    SlidingLog = 4,
    Concurrency = 5,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::FixedWindow,
        Self::SlidingCounter,
        Self::Bucket,
        Self::SlidingLog,
        Self::Concurrency,
    ];

    /// Whether its state grows with its calls, and so is never copied about.
    pub fn is_large(self) -> bool {
        matches!(self, Self::SlidingLog | Self::Concurrency)
    }
}

/// What each algorithm supplies. All but `advance` expect a state already advanced to `now`.
pub(super) trait Gauge {
    /// Lets time pass. True if the result must be kept even when nothing is charged.
    fn advance(&mut self, cycle: Cycle, now: Micros) -> bool;
    fn used(&self, period: Micros, now: Micros) -> u64;
    fn charge(&mut self, amount: u64, terms: &Terms, now: Micros);
    /// Takes back the marked charge, or else the newest ones, as far as there are any.
    fn refund(&mut self, amount: u64, terms: &Terms);
    /// When no more than `level` will be in use. Asked only while more is.
    fn falls_to(&self, level: u64, period: Micros) -> Micros;
}

/// How a check went against state that is too large to bring back from the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub fits: bool,
    /// This and the two moments are as the call left them.
    pub used: u64,
    pub fits_at: Micros,
    pub full_at: Micros,
}

impl Gauge for Report {
    fn advance(&mut self, _: Cycle, _: Micros) -> bool {
        false
    }

    fn used(&self, _: Micros, _: Micros) -> u64 {
        self.used
    }

    fn charge(&mut self, _: u64, _: &Terms, _: Micros) {}

    fn refund(&mut self, _: u64, _: &Terms) {}

    fn falls_to(&self, level: u64, _: Micros) -> Micros {
        if level == 0 { self.full_at } else { self.fits_at }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    FixedWindow(FixedWindow),
    SlidingCounter(SlidingCounter),
    Bucket(Bucket),
    SlidingLog(SlidingLog),
    Concurrency(Box<Concurrency>),
    Reported(Report),
}

macro_rules! each_gauge {
    ($state:expr, $gauge:ident => $body:expr) => {
        match $state {
            State::FixedWindow($gauge) => $body,
            State::SlidingCounter($gauge) => $body,
            State::Bucket($gauge) => $body,
            State::SlidingLog($gauge) => $body,
            State::Concurrency($gauge) => $body,
            State::Reported($gauge) => $body,
        }
    };
}

impl State {
    pub fn untouched(kind: Kind) -> Self {
        match kind {
            Kind::FixedWindow => Self::FixedWindow(FixedWindow::default()),
            Kind::SlidingCounter => Self::SlidingCounter(SlidingCounter::default()),
            Kind::Bucket => Self::Bucket(Bucket::default()),
            Kind::SlidingLog => Self::SlidingLog(SlidingLog::default()),
            Kind::Concurrency => Self::Concurrency(Box::default()),
        }
    }
}

/// A state brought up to one moment, for the calls decided at that moment.
#[derive(Clone, Debug)]
pub struct Meter {
    pub state: State,
    /// Whether the state differs from the stored one by more than the passing of time.
    pub changed: bool,
    cycle: Cycle,
    now: Micros,
}

impl Meter {
    pub fn open(mut state: State, cycle: Cycle, now: Micros) -> Self {
        let changed = each_gauge!(&mut state, gauge => gauge.advance(cycle, now));
        Self { state, changed, cycle, now }
    }

    pub fn used(&self) -> u64 {
        each_gauge!(&self.state, gauge => gauge.used(self.cycle.period, self.now))
    }

    /// When the budget is full again, and its state can be forgotten.
    pub fn full_at(&self) -> Micros {
        if self.used() == 0 {
            return self.now;
        }
        each_gauge!(&self.state, gauge => gauge.falls_to(0, self.cycle.period))
    }

    pub(super) fn judge(&mut self, terms: &Terms) -> bool {
        match &mut self.state {
            State::Reported(report) => return report.fits,
            State::Bucket(bucket) => self.changed |= bucket.quicken(terms.rate),
            _ => {}
        }
        self.has_room(terms)
    }

    pub(super) fn charge(&mut self, terms: &Terms) {
        let amount = terms.cost.min(terms.ceiling.saturating_sub(self.used()));
        if amount > 0 {
            each_gauge!(&mut self.state, gauge => gauge.charge(amount, terms, self.now));
            self.changed = true;
        }
    }

    pub(super) fn refund(&mut self, terms: &Terms) {
        if terms.cost > 0 && self.used() > 0 {
            each_gauge!(&mut self.state, gauge => gauge.refund(terms.cost, terms));
            self.changed = true;
        }
    }

    /// Names the window, the entry or the slot that took the latest charge.
    pub(super) fn mark(&self, terms: &Terms) -> u64 {
        match &self.state {
            _ if terms.kind == Kind::Concurrency => terms.mark,
            State::FixedWindow(FixedWindow { end, .. })
            | State::SlidingCounter(SlidingCounter { end, .. }) => *end,
            State::Bucket(_) => 0,
            _ => self.full_at(),
        }
    }

    /// How long this copy of a state can go on answering a check as the store would, if nothing
    /// else touches the budget and its charges reach the store within a second.
    pub fn stands_in_for(&self, terms: &Terms) -> Micros {
        match &self.state {
            State::Reported(_) if terms.is_unconditional() => 0,
            State::Reported(report) if !report.fits && report.fits_at > self.now => {
                self.until(report.fits_at)
            }
            State::FixedWindow(_) | State::SlidingCounter(_) if terms.is_unconditional() => {
                self.until(self.mark(terms))
            }
            // A late charge is as good as a timely one only if the bucket has not filled meanwhile.
            State::Bucket(_) if terms.is_unconditional() => {
                self.until(self.full_at()).saturating_sub(SECOND)
            }
            _ => MAX_WAIT,
        }
    }

    pub fn later(&self, elapsed: Micros) -> Self {
        Self::open(self.state.clone(), self.cycle, self.now + elapsed)
    }

    /// How long a call that joins the queue now is held.
    pub(super) fn delay(&self, terms: &Terms) -> Micros {
        match &self.state {
            State::Bucket(bucket) if terms.queues => bucket.delay(terms),
            _ => 0,
        }
    }

    /// How many calls of cost 1 would fit now.
    pub(super) fn remaining(&self, terms: &Terms) -> u64 {
        (self.capacity(terms) + u64::from(terms.queues)).saturating_sub(self.used())
    }

    pub(super) fn retry(&self, terms: &Terms) -> Wait {
        if self.has_room(terms) {
            return Wait::NONE;
        }
        let Some(level) = terms.level() else { return Wait::Never };
        if terms.kind == Kind::Concurrency {
            // Nobody knows when a slot will be settled.
            return Wait::For(SECOND);
        }
        Wait::For(self.until(match &self.state {
            State::Bucket(bucket) => bucket.drains_to(level, terms.slack, self.cycle.period),
            state => each_gauge!(state, gauge => gauge.falls_to(level, self.cycle.period)),
        }))
    }

    pub(super) fn reset(&self, terms: &Terms) -> Micros {
        self.until(match &self.state {
            State::FixedWindow(window) if terms.classic => window.end,
            _ => self.full_at(),
        })
    }

    fn has_room(&self, terms: &Terms) -> bool {
        self.used() + terms.need <= self.capacity(terms)
    }

    /// A bucket's fraction and a queue's may add up to one more unit.
    fn capacity(&self, terms: &Terms) -> u64 {
        match &self.state {
            State::Bucket(bucket) if bucket.credit + terms.slack >= self.cycle.period => {
                terms.capacity + 1
            }
            _ => terms.capacity,
        }
    }

    fn until(&self, moment: Micros) -> Micros {
        moment.saturating_sub(self.now).min(MAX_WAIT)
    }
}
