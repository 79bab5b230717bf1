//! Builds [`Params`] from a limit's rate and what a call asks of it.

use super::{
    kind::Kind,
    params::{Action, Boundaries, MAX_USED, Params},
    rate::{Algorithm, Rate},
};
use crate::time::{Micros, YEAR};

/// For meters that cap debt, the cap as a multiple of the budget's size.
const MAX_DEBT: u64 = 10;

/// What one call asks of one limit.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub action: Action,
    pub cost: u64,
    /// The cost that earlier checks in the same call ask of the same budget.
    pub ahead: u64,
    /// How long the caller can be kept in a queue.
    pub max_wait: Micros,
    pub shadow: bool,
}

impl Params {
    pub fn new(rate: &Rate, demand: Demand) -> Self {
        let kind = rate.algorithm.kind();
        let capacity = rate.quota();
        let classic = rate.algorithm == Algorithm::Classic;
        // A read (cost 0) is denied when nothing is left, so it needs as much room as a cost of 1.
        let own_need = if classic { demand.cost } else { demand.cost.max(1) };
        let mut params = Self {
            kind,
            action: demand.action,
            shadow: demand.shadow,
            queues: false,
            classic,
            period: rate.period,
            rate: rate.limit,
            capacity,
            slack: 0,
            charge_position: None,
            boundaries: Boundaries::default(),
            need: demand.ahead.saturating_add(own_need).min(MAX_USED),
            cost: demand.cost.min(MAX_USED),
            ceiling: match kind.caps_debt() {
                true => (capacity + MAX_DEBT * capacity.max(rate.limit)).min(MAX_USED),
                false => MAX_USED,
            },
        };
        if let Algorithm::LeakyBucket { max_delay } = rate.algorithm
            && rate.limit > 0
        {
            // A queue admits a call based on its wait, not its cost. The exception is a cost that would block
            // the queue for over a year, which never fits.
            let fits_in_a_year = demand.cost <= rate.drained_in(YEAR).whole;
            let queue = rate.drained_in(max_delay.min(demand.max_wait));
            params.capacity = queue.whole;
            params.slack = queue.fraction;
            params.need = if fits_in_a_year { demand.ahead.min(MAX_USED) } else { MAX_USED };
            params.ceiling = MAX_USED;
            params.queues = true;
        }
        params
    }

    /// Returns parameters that charge nothing and give the result `fits`, whatever the budget's state.
    pub fn with_fixed_result(self, fits: bool) -> Self {
        let capacity = if fits { MAX_USED } else { 0 };
        let blank = Self::of_past_charge(Kind::FixedWindow, self.period, capacity, 0);
        Self { shadow: self.shadow, capacity, ..blank }
    }

    /// Builds the minimal parameters needed to correct an earlier charge.
    pub fn of_past_charge(kind: Kind, period: Micros, rate: u64, ceiling: u64) -> Self {
        let read = Demand {
            action: Action::ChargeAdmitted,
            cost: 0,
            ahead: 0,
            max_wait: 0,
            shadow: false,
        };
        let window = Rate { algorithm: Algorithm::FixedWindow, limit: rate, period };
        Self { kind, ceiling, ..Self::new(&window, read) }
    }
}
