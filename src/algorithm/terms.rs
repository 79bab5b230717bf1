//! Reduces every algorithm to one question: is `used + need <= capacity`?

use super::{Algorithm, Kind, Rate};
use crate::time::{Micros, YEAR};

/// No count passes this, so that sums stay exact as Lua numbers.
const MAX_USED: u64 = 1_000_000_000_000_000;

/// A bucket or a log owes at most this many times its size, so that it recovers and its key expires.
const MAX_DEBT: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Charge if the call is allowed and the cost fits.
    ChargeAdmitted,
    /// Charge whatever the verdict.
    ChargeAlways,
    Refund,
    /// Charge if the call is allowed, and also if the cost does not fit.
    ChargeOverrun,
}

/// What one call asks of one limit.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub action: Action,
    pub cost: u64,
    /// What earlier parts of the same call ask of the same budget.
    pub ahead: u64,
    /// How long the caller can be kept in a queue.
    pub patience: Micros,
    pub shadow: bool,
}

/// A rate and a demand, reduced to the numbers that a meter needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Terms {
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
    /// If not 0, this amends the charge whose reading bore the mark: it goes to that charge's own
    /// window or entry. A new slot is given one, to be known by.
    pub mark: u64,
    /// For a calendar, two boundaries in a row: see [`Cycle`].
    pub edges: [Micros; 2],
}

/// How a budget's time is divided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cycle {
    pub period: Micros,
    edges: [Micros; 2],
}

impl Cycle {
    /// The first edge after `now` or, with none, the next multiple of the period.
    pub(super) fn window_end(&self, now: Micros) -> Micros {
        self.edges
            .into_iter()
            .find(|&edge| edge > now)
            .unwrap_or(now - now % self.period + self.period)
    }
}

impl Terms {
    /// Exact as Lua numbers, and too many for two open slots to share one.
    pub const SLOT_MARKS: std::ops::Range<u64> = 1..1 << 52;

    pub fn new(rate: &Rate, demand: Demand) -> Self {
        let (kind, capacity) = (rate.algorithm.kind(), rate.quota());
        let classic = rate.algorithm == Algorithm::Classic;
        // A read is denied when nothing is left, which is when a cost of 1 would be.
        let own_need = if classic { demand.cost } else { demand.cost.max(1) };
        let mut terms = Self {
            kind,
            action: demand.action,
            shadow: demand.shadow,
            queues: false,
            classic,
            period: rate.period,
            rate: rate.limit,
            capacity,
            slack: 0,
            mark: 0,
            edges: [0; 2],
            need: demand.ahead.saturating_add(own_need).min(MAX_USED),
            cost: demand.cost.min(MAX_USED),
            ceiling: match kind {
                Kind::FixedWindow | Kind::SlidingCounter | Kind::Concurrency => MAX_USED,
                Kind::Bucket | Kind::SlidingLog => {
                    (capacity + MAX_DEBT * capacity.max(rate.limit)).min(MAX_USED)
                }
            },
        };
        if let Algorithm::LeakyBucket { max_delay } = rate.algorithm
            && rate.limit > 0
        {
            // A queue judges the wait, not the cost, short of one that would block it for a year.
            let fits_in_a_year = demand.cost <= rate.drained_in(YEAR).0;
            (terms.capacity, terms.slack) = rate.drained_in(max_delay.min(demand.patience));
            terms.need = if fits_in_a_year { demand.ahead.min(MAX_USED) } else { MAX_USED };
            terms.ceiling = MAX_USED;
            terms.queues = true;
        }
        terms
    }

    /// All that amending a charge needs of its terms.
    pub fn of_past_charge(kind: Kind, period: Micros, rate: u64, ceiling: u64) -> Self {
        let read = Demand {
            action: Action::ChargeAdmitted,
            cost: 0,
            ahead: 0,
            patience: 0,
            shadow: false,
        };
        let window = Rate { algorithm: Algorithm::FixedWindow, limit: rate, period };
        Self { kind, ceiling, ..Self::new(&window, read) }
    }

    pub fn cycle(&self) -> Cycle {
        Cycle { period: self.period, edges: self.edges }
    }

    /// Takes back some of a charge made on these terms, unless it has stopped counting.
    pub fn giving_back(self, cost: u64, mark: u64) -> Self {
        Self { action: Action::Refund, cost: cost.min(MAX_USED), mark, ..self }
    }

    /// Adds to a charge made on these terms.
    pub fn topping_up(self, cost: u64, mark: u64) -> Self {
        Self { action: Action::ChargeAlways, cost: cost.min(MAX_USED), mark, ..self }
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

    /// Whether the check changes its budget even in a call that is denied or abandoned.
    pub fn is_unconditional(&self) -> bool {
        self.action != Action::ChargeAdmitted && self.cost > 0
    }
}
