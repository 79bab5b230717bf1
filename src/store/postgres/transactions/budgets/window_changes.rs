//! Tells credit and budget alerts what each call has done to its fixed windows.

use smallvec::{SmallVec, smallvec};

use super::Budgets;
use crate::{
    algorithm::{Action, MAX_USED, Readings},
    features::{
        credit::{Change, CreditChange, CreditRefusal, CreditResult, postgres::Grants},
        notify::postgres::Cause as AlertCause,
    },
    store::{
        Call, Cause, Charge, ChargeState, Failure, Item,
        postgres::transactions::{ended_windows::WindowId, window::target_window_end},
    },
};

type PerItem<T> = SmallVec<[T; 4]>;

#[derive(Clone, Copy)]
pub struct WindowChange {
    pub window: WindowId,
    /// The window's usage before and after the change.
    pub before: u64,
    pub after: u64,
    /// The window's own limit.
    pub limit: u64,
}

impl Budgets<'_> {
    /// Whether any of the call's budgets has credit or `notify`.
    pub(super) fn is_followed(&self, call: &Call) -> bool {
        call.items.iter().any(|item| {
            self.credits.has(&item.key.digest)
                || item.place.label.as_ref().is_some_and(|label| label.notify.is_some())
        })
    }

    /// Gives the meters of a call the room that their credit adds. `positions` has each item's meter.
    pub(super) fn add_credit(&mut self, call: &Call, positions: &[usize]) {
        for &position in positions {
            let is_suspended = call.items.iter().zip(positions).any(|(item, &at)| {
                at == position
                    && item
                        .place
                        .label
                        .as_ref()
                        .is_some_and(|label| label.is_suspended || !label.spends_credit)
            });
            self.pay_overrun(position);
            let used = self.meters[position].used();
            let room = |window| self.credits.room(window, used, is_suspended);
            self.meters[position].credit = self.open_window(position).and_then(room).map(Box::new);
        }
    }

    /// Follows a call that has been decided, and brings its readings up to date. `before` and `corrected` are
    /// as for [`Self::list_charges`].
    pub(super) fn follow(
        &mut self,
        call: &Call,
        readings: &mut Readings,
        positions: &[usize],
        before: &[u64],
        corrected: &[i64],
    ) {
        let mut charges: PerItem<_> = smallvec![None; call.items.len()];
        for (write, indices) in call.records() {
            indices
                .iter()
                .zip(&write.charges)
                .for_each(|(&at, charge)| charges[at] = charge.as_ref());
        }
        let ended: PerItem<_> = call
            .items
            .iter()
            .zip(positions)
            .map(|(item, &at)| self.ended_window(item, at))
            .collect();
        // How far each item's open window has been followed.
        let mut followed = PerItem::from(before);
        for (index, item) in call.items.iter().enumerate() {
            let (position, charge) = (positions[index], charges[index]);
            let later = || (index + 1..call.items.len()).filter(|&at| positions[at] == position);
            let admitted_at = charge.and_then(|charge| charge.at);
            let label = item.place.label.as_ref();
            // `limit` is the window's, and `given` is the item's own.
            let (window, limit, given, [before, after]) =
                match (ended[index], self.open_window(position)) {
                    (Some(window), _) => {
                        let later =
                            later().filter(|&at| ended[at] == Some(window)).map(|at| corrected[at]);
                        let after =
                            self.ended.used(window).saturating_add_signed(-later.sum::<i64>());
                        let before = after.saturating_add_signed(-corrected[index]);
                        let limit = self.ended.allowance(window);
                        // A window that follows a billing date may have been prorated, which the item's limit is not.
                        let calendar = label.and_then(|label| label.calendar.as_ref());
                        let is_dated =
                            limit > 0 && calendar.is_some_and(|own| own.anchor().is_some());
                        let given = if is_dated { limit } else { item.params().capacity };
                        (window, limit, given, [before, after])
                    }
                    (None, Some(window)) => {
                        // The last of the open window's items takes whatever the others have left of its change.
                        let (start, end) = (followed[index], self.meters[position].used());
                        let own_cost = if readings[index].charged { item.params().cost } else { 0 };
                        let is_last = later().all(|at| ended[at].is_some());
                        let after =
                            if is_last { end } else { (start + own_cost).min(end).max(start) };
                        later().for_each(|at| followed[at] = after);
                        let given = self.meters[position].prorated_limit(item.params());
                        let given = given.unwrap_or(item.params().capacity);
                        let is_stale = label.is_none_or(|label| label.may_be_stale);
                        let limit =
                            if is_stale { self.rows[position].window.allowance } else { given };
                        (window, limit, given, [start, after])
                    }
                    (None, None) => continue,
                };
            let before_credit = match admitted_at {
                _ if label.is_some_and(|label| !label.spends_credit) => MAX_USED,
                // A downgrade or a suspension does not take away the limit that a call was admitted under.
                Some(_) if after > before => given.max(limit),
                Some(_) => given,
                None => limit,
            };
            let at = admitted_at.unwrap_or(self.now).min(window.1 - 1);
            let comes_first =
                after < before || charge.is_some_and(|charge| !charge.is_adjustment());
            self.credits.follow(
                window,
                Change { before, after, at, limit: before_credit },
                comes_first,
            );
            let change = WindowChange { window, before, after, limit };
            let cause = AlertCause {
                may_pass_share: self.rows[position].window.is_changed
                    || changes_settled_usage(item, readings[index].charged, charge),
                is_denied: item.features.alerts_on_denial() && !readings[index].fits,
            };
            self.follow_alerts(item, position, change, cause);
            if ended[index].is_some() {
                self.follow_prepaid_alerts(item, position);
            }
        }
        self.add_credit(call, positions);
        for ((item, reading), &position) in call.items.iter().zip(readings).zip(positions) {
            let meter = &self.meters[position];
            (reading.remaining, reading.credit) =
                (meter.remaining(item.params()), meter.credit_left());
        }
    }

    fn follow_alerts(
        &mut self,
        item: &Item,
        position: usize,
        change: WindowChange,
        cause: AlertCause,
    ) {
        let is_suspended = self.rows[position].window.is_suspended()
            && self.open_window(position) == Some(change.window);
        let label = item.place.label.as_ref().filter(|label| !label.is_suspended && !is_suspended);
        let Some(shares) = label.and_then(|label| label.notify.as_ref()) else { return };
        if cause.is_denied && !self.alerts.is_exhausted(change.window) {
            // The event needs the window's row, even if nothing has been used.
            (self.rows[position].is_only_read, self.meters[position].changed) = (false, true);
        }
        self.alerts.follow(shares, change, cause);
    }

    /// The open window of a prepaid budget is measured against credit, which a change to an ended window can use up.
    fn follow_prepaid_alerts(&mut self, item: &Item, position: usize) {
        let (limit, used) = (self.rows[position].window.allowance, self.meters[position].used());
        if let Some(window) = self.open_window(position).filter(|_| limit == 0 && used > 0) {
            let change = WindowChange { window, before: used, after: used, limit };
            let cause = AlertCause { may_pass_share: true, is_denied: false };
            self.follow_alerts(item, position, change, cause);
        }
    }

    /// Returns the credit that an open window has spent, and lets it have its alerts again.
    pub(super) fn follow_reset(&mut self, position: usize) {
        let Some(window) = self.open_window(position) else { return };
        let before = self.meters[position].used();
        self.credits.follow(window, Change { before, after: 0, at: self.now, limit: 0 }, false);
        self.alerts.reset(window);
    }

    pub fn change_credit(
        &mut self,
        change: &CreditChange,
        grants: &mut Grants,
    ) -> Result<Result<CreditResult, CreditRefusal>, Failure> {
        let position = self.open(&change.item);
        if !self.rows[position].is_readable {
            return Err(Cause::Unreadable.not_run());
        }
        let result = self.credits.change(change, grants);
        self.pay_overrun(position);
        let room =
            self.open_window(position).and_then(|window| self.credits.room(window, 0, false));
        Ok(result.map(|result| CreditResult { left: room.map_or(0, |room| room.left), ..result }))
    }

    fn pay_overrun(&mut self, position: usize) {
        if let Some(window) = self.open_window(position) {
            let (used, limit) =
                (self.meters[position].used(), self.rows[position].window.allowance);
            self.credits.pay_overrun(window, used, limit);
        }
    }

    pub(super) fn open_window(&self, position: usize) -> Option<WindowId> {
        Some((self.keys[position], self.meters[position].window_end()?))
    }

    fn ended_window(&self, item: &Item, position: usize) -> Option<WindowId> {
        let ends =
            target_window_end(item).filter(|&ends| ends < self.rows[position].window.ends)?;
        Some((item.key.digest, ends))
    }
}

/// An estimate does not, and neither does a check that is denied or only looks.
fn changes_settled_usage(item: &Item, is_charged: bool, charge: Option<&Charge>) -> bool {
    let params = item.params();
    match (charge.map(|charge| charge.state), params.action) {
        (Some(ChargeState::Reserved), _) => false,
        (Some(_), Action::Refund | Action::ChargeAlways) => true,
        _ => is_charged && params.cost > 0,
    }
}
