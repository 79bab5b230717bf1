//! The parameters of a check. Every algorithm reduces to the test `used + need <= capacity`.

use super::kind::Kind;
use crate::time::Micros;

/// The upper bound on any count, so that sums stay exact as Lua numbers.
pub const MAX_USED: u64 = 1_000_000_000_000_000;

/// What a check does to its budget. The Lua scripts use the same numbers.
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

/// Where in a budget a charge was recorded, so that a correction applies only to that charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChargePosition {
    /// The window that ends at this time.
    Window(Micros),
    /// The sliding log entry that expires at this time.
    Entry(Micros),
    /// The concurrency permit with this id.
    Permit(u64),
    /// The price that the tenant of a `fair` bucket paid for the charge.
    Price(u64),
}

impl ChargePosition {
    /// Picks a random permit id. The range is small enough to be exact as a Lua number, and large enough that
    /// open permits do not collide in practice.
    pub fn new_permit() -> Self {
        Self::Permit(fastrand::u64(1..1 << 52))
    }

    /// Encodes a position as a number, with 0 for `None`. [`Kind::charge_position`] decodes it.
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
    /// A shadow check is evaluated and charged as usual, but never denies the call.
    pub shadow: bool,
    /// Whether an admitted call waits for the calls ahead of it to drain, as in a leaky bucket.
    pub queues: bool,
    /// A classic limit reports the end of its window as its reset time, even if nothing has been used.
    pub classic: bool,
    pub period: Micros,
    pub rate: u64,
    pub capacity: u64,
    /// Extra capacity of `slack / period` of a unit. It is zero except for a queue.
    pub slack: u64,
    /// The room that must be free for the call to fit.
    pub need: u64,
    pub cost: u64,
    /// Charges never raise usage above this.
    pub ceiling: u64,
    /// The earlier charge that this check corrects, or the id of the permit that it takes.
    pub charge_position: Option<ChargePosition>,
    pub boundaries: Boundaries,
}

/// Two consecutive calendar boundaries near the present. The current window ends at one of them, even if the
/// store's clock differs from the replica's. Both are zero if the limit has no calendar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Boundaries {
    pub first: Micros,
    pub second: Micros,
}

/// How time is divided into windows for a budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cycle {
    pub period: Micros,
    boundaries: Boundaries,
}

impl Cycle {
    /// Returns the first calendar boundary after `now` or, if there is none, the next multiple of the period.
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

    /// Turns these parameters into a refund of the charge at `charge_position`. The refund does nothing if
    /// that charge has expired.
    pub fn as_refund(self, cost: u64) -> Self {
        Self { action: Action::Refund, cost: cost.min(MAX_USED), ..self }
    }

    /// Turns these parameters into an extra charge at `charge_position`.
    pub fn as_extra_charge(self, cost: u64) -> Self {
        Self { action: Action::ChargeAlways, cost: cost.min(MAX_USED), ..self }
    }

    pub fn add_cost(&mut self, more: u64) {
        self.cost = self.cost.saturating_add(more).min(MAX_USED);
    }

    pub fn at_position(self, charge_position: Option<ChargePosition>) -> Self {
        Self { charge_position, ..self }
    }

    /// Returns one replica's share of the limit. It is rounded down, but only a queue's capacity can be
    /// rounded to zero.
    pub fn shared_by(self, replicas: u64) -> Self {
        let share = |whole: u64| (whole / replicas).max(whole.min(1));
        let capacity = if self.queues { self.capacity / replicas } else { share(self.capacity) };
        Self { rate: share(self.rate), capacity, slack: self.slack / replicas, ..self }
    }

    /// Returns the highest usage at which the call fits, or `None` if it can never fit.
    pub(super) fn level(&self) -> Option<u64> {
        self.capacity.checked_sub(self.need)
    }

    /// Whether the cost is above zero and would fit in an unused budget.
    pub fn is_affordable(&self) -> bool {
        self.cost > 0 && self.level().is_some()
    }

    /// Whether the check applies to the window that ends at `end`. A check with no charge position applies to
    /// any window.
    pub(super) fn applies_to_window(&self, end: Micros) -> bool {
        self.charge_position
            .is_none_or(|charge_position| charge_position == ChargePosition::Window(end))
    }

    /// Whether the check changes its budget even in a call that is denied or abandoned.
    pub fn is_unconditional(&self) -> bool {
        self.action != Action::ChargeAdmitted && self.cost > 0
    }
}
