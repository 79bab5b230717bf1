//! What a check asks of a meter. Every algorithm comes down to: is `used + need <= capacity`?

use super::kind::Kind;
use crate::time::Micros;

/// No count passes this, so that sums stay exact as Lua numbers.
pub const MAX_USED: u64 = 1_000_000_000_000_000;

/// The numbers are what Redis's script knows them by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Charge if the call is allowed and the cost fits.
    ChargeAdmitted = 0,
    /// Charge whatever the verdict.
    ChargeAlways = 1,
    Refund = 2,
    /// Charge if the call is allowed, and also if the cost does not fit.
    ChargeOverrun = 3,
}

impl Action {
    /// Whether a check is charged, given the call's verdict and whether its own cost fits.
    pub fn charges(self, allowed: bool, fits: bool) -> bool {
        match self {
            Self::ChargeAdmitted => allowed && fits,
            Self::ChargeAlways => true,
            Self::ChargeOverrun => allowed || !fits,
            Self::Refund => false,
        }
    }
}

/// Where in a budget a charge went, so that it can be amended there and nowhere else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChargePosition {
    /// The window that ends at this moment.
    Window(Micros),
    /// The log's entry that stops counting at this moment.
    Entry(Micros),
    /// The concurrency permit with this id.
    Permit(u64),
    /// A fair bucket, whose tenant paid this price.
    Price(u64),
}

impl ChargePosition {
    /// Exact as a Lua number, and one of too many for two open permits to share it.
    pub fn new_permit() -> Self {
        Self::Permit(fastrand::u64(1..1 << 52))
    }

    /// As Redis has it, where 0 stands for none. [`Kind::charge_position`] reads it back.
    pub fn number(charge_position: Option<Self>) -> u64 {
        match charge_position {
            Some(
                Self::Window(number)
                | Self::Entry(number)
                | Self::Permit(number)
                | Self::Price(number),
            ) => number,
            None => 0,
        }
    }
}

/// A rate and a demand, reduced to the numbers that a meter needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Params {
    pub kind: Kind,
    pub action: Action,
    /// Judged and charged as usual, but never denies the call.
    pub shadow: bool,
    /// An admitted call waits for what is ahead of it to drain.
    pub queues: bool,
    /// The budget resets with its window even if it is untouched.
    pub classic: bool,
    pub period: Micros,
    pub rate: u64,
    pub capacity: u64,
    /// A fraction of a unit over `capacity`, in parts of `period`. Only a queue has one.
    pub slack: u64,
    /// The room that must be free for the call to fit.
    pub need: u64,
    pub cost: u64,
    /// Charges stop here.
    pub ceiling: u64,
    /// The earlier charge that this amends, or the id of the permit that it takes.
    pub charge_position: Option<ChargePosition>,
    pub boundaries: Boundaries,
}

/// Two boundaries of a calendar in a row, near enough to now that the current window ends at one of
/// them whichever clock is asked. Zero for windows that follow no calendar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Boundaries {
    pub first: Micros,
    pub second: Micros,
}

/// How a budget's time is divided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cycle {
    pub period: Micros,
    boundaries: Boundaries,
}

impl Cycle {
    /// The first edge after `now` or, with none, the next multiple of the period.
    pub fn window_end(&self, now: Micros) -> Micros {
        let boundary = [self.boundaries.first, self.boundaries.second]
            .into_iter()
            .find(|&boundary| boundary > now);
        boundary.unwrap_or(now - now % self.period + self.period)
    }
}

impl Params {
    pub fn cycle(&self) -> Cycle {
        Cycle { period: self.period, boundaries: self.boundaries }
    }

    /// Takes back some of the marked charge, unless it has stopped counting.
    pub fn as_refund(self, cost: u64) -> Self {
        Self { action: Action::Refund, cost: cost.min(MAX_USED), ..self }
    }

    /// Adds to the marked charge.
    pub fn as_extra_charge(self, cost: u64) -> Self {
        Self { action: Action::ChargeAlways, cost: cost.min(MAX_USED), ..self }
    }

    pub fn add_cost(&mut self, more: u64) {
        self.cost = self.cost.saturating_add(more).min(MAX_USED);
    }

    pub fn at_position(self, charge_position: Option<ChargePosition>) -> Self {
        Self { charge_position, ..self }
    }

    /// One replica's share, rounded down but not to nothing.
    pub fn shared_by(self, replicas: u64) -> Self {
        let share = |whole: u64| (whole / replicas).max(whole.min(1));
        let capacity = if self.queues { self.capacity / replicas } else { share(self.capacity) };
        Self { rate: share(self.rate), capacity, slack: self.slack / replicas, ..self }
    }

    /// The most that may be in use for the call to fit, if it ever can.
    pub(super) fn level(&self) -> Option<u64> {
        self.capacity.checked_sub(self.need)
    }

    /// Whether it asks for something, and would fit in a budget that was not spent.
    pub fn is_affordable(&self) -> bool {
        self.cost > 0 && self.level().is_some()
    }

    /// Whether it applies to the window that ends then: it names that one, or none.
    pub(super) fn reaches_window(&self, end: Micros) -> bool {
        self.charge_position
            .is_none_or(|charge_position| charge_position == ChargePosition::Window(end))
    }

    /// Whether the check changes its budget even in a call that is denied or abandoned.
    pub fn is_unconditional(&self) -> bool {
        self.action != Action::ChargeAdmitted && self.cost > 0
    }
}
