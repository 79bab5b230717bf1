//! One budget at one point in time, with the same interface for every algorithm.

use super::{
    any_state::AnyState,
    credit_room::CreditRoom,
    params::{ChargePosition, Cycle, Params},
    proration::Proration,
    state::{Charges, MAX_WAIT},
};
use crate::time::{Micros, SECOND};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    For(Micros),
    /// The cost is more than the whole budget.
    Never,
}

impl Wait {
    pub const NONE: Self = Self::For(0);
    /// The wait that is reported when the real one cannot be known.
    pub const UNKNOWN: Self = Self::For(SECOND);
}

/// A budget's state, advanced to the time at which calls are being decided.
#[derive(Clone, Debug)]
pub struct Meter {
    pub state: AnyState,
    /// Whether the state differs from the stored one by more than the passing of time.
    pub changed: bool,
    /// Set by the store if a change of billing date has shortened the current window.
    pub proration: Option<Box<Proration>>,
    /// Set by the store if the budget has ever had credit.
    pub credit: Option<Box<CreditRoom>>,
    cycle: Cycle,
    now: Micros,
}

impl Meter {
    pub fn open(mut state: AnyState, cycle: Cycle, now: Micros) -> Self {
        let changed = state.with_mut(|state| state.advance(cycle, now));
        Self { state, changed, proration: None, credit: None, cycle, now }
    }

    pub fn later(&self, elapsed: Micros) -> Self {
        let mut later = Self::open(self.state.clone(), self.cycle, self.now + elapsed);
        if later.window_end() == self.window_end() {
            (later.proration, later.credit) = (self.proration.clone(), self.credit.clone());
        } else {
            later.credit = self.credit.as_ref().map(|credit| credit.in_next_window().into());
        }
        later
    }

    pub fn time(&self) -> Micros {
        self.now
    }

    /// Predicts a check's wait after `elapsed` has passed and `more` has been charged. Returns `None` if the
    /// check may fit then. Charges by other callers can only make the real wait longer.
    pub fn predict_wait(&self, params: &Params, elapsed: Micros, more: u64) -> Option<Wait> {
        let mut later = self.later(elapsed);
        let AnyState::Reported(report) = &self.state else {
            later.charge(&params.at_position(None).as_extra_charge(more));
            return (!later.judge(params)).then(|| later.retry(params));
        };
        let Some(level) = params.level() else { return Some(Wait::Never) };
        let fits_at = if params.kind.has_permits() { self.now + SECOND } else { report.fits_at };
        if report.used > level && later.now < fits_at {
            return Some(Wait::For(later.until(fits_at)));
        }
        (more > 0 && report.used.saturating_add(more) > level).then_some(Wait::UNKNOWN)
    }

    pub fn used(&self) -> u64 {
        self.state.with(|state| state.used(self.cycle.period, self.now))
    }

    /// Returns the time at which the budget is full again and its state can be dropped.
    pub fn full_at(&self) -> Micros {
        if self.used() == 0 {
            return self.now;
        }
        self.state.with(|state| state.falls_to(0, self.cycle.period))
    }

    /// Returns the number of permits that expired when [`Self::open`] advanced the state.
    pub fn expired_permits(&self) -> u64 {
        match &self.state {
            AnyState::Concurrency(permits) => permits.expired(),
            _ => 0,
        }
    }

    /// Whether the check fits. Unlike [`Self::judge`], this does not change the state.
    pub fn would_fit(&self, params: &Params) -> bool {
        match &self.state {
            AnyState::Reported(report) => report.fits,
            _ => self.has_room(params),
        }
    }

    pub(super) fn judge(&mut self, params: &Params) -> bool {
        if let AnyState::Reported(report) = &self.state {
            return report.fits;
        }
        self.changed |= self.state.with_mut(|state| state.prepare(params));
        self.has_room(params)
    }

    pub(super) fn charge(&mut self, params: &Params) {
        let amount = params.cost.min(params.ceiling.saturating_sub(self.used()));
        if amount > 0 {
            self.state.with_mut(|state| state.charge(amount, params, self.now));
            self.changed = true;
        }
    }

    pub(super) fn refund(&mut self, params: &Params) {
        if params.cost > 0 && self.used() > 0 {
            self.state.with_mut(|state| state.refund(params.cost, params));
            self.changed = true;
        }
    }

    /// Returns the position of the latest charge.
    pub(super) fn charge_position(&self, params: &Params) -> Option<ChargePosition> {
        match params.kind.charges() {
            Charges::Merged => None,
            Charges::ByWindow => self.window_end().map(ChargePosition::Window),
            Charges::ByEntry => Some(ChargePosition::Entry(self.full_at())),
            Charges::ByPermit => params.charge_position,
        }
    }

    /// Returns how long this copy of the state will answer the check as the store would. It assumes that
    /// nothing else changes the budget, and that charges made to the copy reach the store within a second.
    pub fn valid_for(&self, params: &Params) -> Micros {
        match (&self.state, self.window_end()) {
            (AnyState::Reported(_), _) if params.is_unconditional() => 0,
            (AnyState::Reported(report), _) if !report.fits && report.fits_at > self.now => {
                self.until(report.fits_at)
            }
            _ if !params.is_unconditional() => MAX_WAIT,
            (_, Some(end)) => self.until(end),
            // A delayed charge has the same effect only if the budget has not become full in between.
            (_, None) => self.until(self.full_at()).saturating_sub(SECOND),
        }
    }

    /// Returns how long a call that joins the queue now must wait.
    pub(super) fn delay(&self, params: &Params) -> Micros {
        if params.queues { self.state.with(|state| state.delay(params)) } else { 0 }
    }

    /// Returns how many calls of cost 1 would fit now.
    pub fn remaining(&self, params: &Params) -> u64 {
        (self.capacity(params) + u64::from(params.queues)).saturating_sub(self.used())
    }

    pub fn credit_left(&self) -> u64 {
        self.credit.as_ref().map_or(0, |credit| credit.left)
    }

    pub fn retry(&self, params: &Params) -> Wait {
        let level = match &self.credit {
            Some(credit) => {
                credit.in_next_window().capacity(params.capacity).checked_sub(params.need)
            }
            None => params.level(),
        };
        match level {
            _ if self.has_room(params) => Wait::NONE,
            None => Wait::Never,
            // A permit can be released at any time.
            Some(_) if params.kind.has_permits() => Wait::UNKNOWN,
            Some(level) => {
                Wait::For(self.until(self.state.with(|state| state.fits_at(level, params))))
            }
        }
    }

    pub(super) fn reset(&self, params: &Params) -> Micros {
        let window_end = self.window_end().filter(|_| params.classic);
        self.until(window_end.unwrap_or_else(|| self.full_at()))
    }

    pub fn window_end(&self) -> Option<Micros> {
        self.state.with(|state| state.window_end())
    }

    /// Returns the reduced limit if the current window has been shortened.
    pub fn prorated_limit(&self, params: &Params) -> Option<u64> {
        self.proration.as_ref().map(|proration| proration.of(params.capacity))
    }

    fn has_room(&self, params: &Params) -> bool {
        self.used() + params.need <= self.capacity(params)
    }

    fn capacity(&self, params: &Params) -> u64 {
        let limit = self.prorated_limit(params);
        let limit = limit.unwrap_or_else(|| self.state.with(|state| state.capacity(params)));
        self.credit.as_ref().map_or(limit, |credit| credit.capacity(limit))
    }

    fn until(&self, time: Micros) -> Micros {
        time.saturating_sub(self.now).min(MAX_WAIT)
    }
}
