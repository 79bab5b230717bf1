//! The events that one transaction records.
//!
//! A share is passed by settled usage, which takes a sum over the window's open reservations. So the transaction
//! proposes an event only once the whole usage has reached the share, and SQL then checks the settled part.

use anyhow::Result;
use foldhash::HashMap;
use tokio_postgres::Row;

use crate::{
    features::{
        credit::postgres::Credits,
        notify::algorithm::{Alerted, Allowance, Share, Shares},
    },
    store::postgres::{
        WindowChange, WindowId,
        statement::{Arrays, Statement, key_of, numbers, signed, unsigned},
    },
    time::Micros,
};

/// Runs after the transaction's other writes. Of a window's proposals that are due, the last sets its `alerts`.
/// A prepaid budget's shares are of its credit, which includes what other windows' estimates are holding.
const RECORD: &str = "\
    WITH due AS (
        SELECT * FROM unnest($1, $2, $3, $5, $6, $7, $8) WITH ORDINALITY
            AS proposal (key, ends, least_settled, alerts_from, alerts_to, id, share, position),
        LATERAL (
            SELECT domain, name, owner, starts, used, allowance, draws FROM budgets
            WHERE key = proposal.key AND ends = proposal.ends AND label <> 0
            UNION ALL
            SELECT domain, name, owner, starts, used, allowance, draws FROM ended_windows
            WHERE key = proposal.key AND ends = proposal.ends
            ORDER BY used DESC LIMIT 1
        ) AS found,
        LATERAL (
            SELECT least(coalesce(sum(cost), 0), used)::bigint AS reserved FROM estimate_rows
            WHERE budget = key AND window_end = ends
        ) AS estimates
        WHERE used - reserved >= least_settled + CASE WHEN allowance > 0 OR share IS NULL THEN 0 ELSE (
            SELECT coalesce(sum(cost), 0) * share / 10000 FROM charge_rows
            WHERE budget = proposal.key AND window_end <> proposal.ends AND state = 'reserved' AND held_until > $9
        ) END
    ), last AS (
        SELECT DISTINCT ON (key, ends) key, ends, $4[alerts_from:alerts_to] AS alerts FROM due
        ORDER BY key, ends, position DESC
    ), open AS (
        UPDATE budgets SET alerts = last.alerts FROM last
        WHERE budgets.key = ANY($1) AND budgets.key = last.key AND budgets.ends = last.ends
    ), ended AS (
        UPDATE ended_windows AS old SET alerts = last.alerts FROM last
        WHERE old.key = ANY($1) AND old.key = last.key AND old.ends = last.ends
    )
    INSERT INTO events (id, at, share, key, domain, name, owner, starts, ends, used, allowance, reserved,
        credit_used, credit)
    SELECT id, $9, share, key, domain, name, owner, starts, ends, used, allowance, reserved,
        credit_used(draws, ends), (SELECT credit_left(credit, $9) FROM budgets WHERE key = due.key)
    FROM due WHERE id IS NOT NULL";

/// What a call has done to a window that can cause an event.
#[derive(Clone, Copy, Default)]
pub struct Cause {
    /// Its settled usage may be a greater share of its limit than before.
    pub may_pass_share: bool,
    pub is_denied: bool,
}

struct Touched {
    shares: Shares,
    /// From the usage before the transaction to that after it.
    change: WindowChange,
    cause: Cause,
}

struct Proposal {
    window: WindowId,
    least_settled: u64,
    /// What the window has had once this proposal is due.
    alerted: Alerted,
    event: Option<Event>,
}

enum Event {
    Threshold(Share),
    Exhausted,
}

/// This holds nothing for a budget that has no `notify`.
#[derive(Default)]
pub struct Alerts {
    alerted: HashMap<WindowId, Alerted>,
    touched: HashMap<WindowId, Touched>,
    reset: Vec<WindowId>,
}

impl Alerts {
    /// The column starts with its window's end, so it need not be cleared for the next window.
    pub fn of<'r>(rows: impl Iterator<Item = &'r Row>) -> Result<Self> {
        let mut alerts = Self::default();
        for row in rows {
            let Some(stored) = numbers(row, "alerts")? else { continue };
            let window = (key_of(row)?, unsigned(row, "ends")?);
            let alerted = stored.strip_prefix(&[window.1]).and_then(Alerted::read);
            alerts.alerted.extend(alerted.map(|alerted| (window, alerted)));
        }
        Ok(alerts)
    }

    pub fn is_exhausted(&self, window: WindowId) -> bool {
        self.alerted.get(&window).is_some_and(|alerted| alerted.is_exhausted)
    }

    pub fn follow(&mut self, shares: &Shares, mut change: WindowChange, mut cause: Cause) {
        if let Some(earlier) = self.touched.get(&change.window) {
            change.before = earlier.change.before;
            cause.may_pass_share |= earlier.cause.may_pass_share;
            cause.is_denied |= earlier.cause.is_denied;
        }
        self.touched.insert(change.window, Touched { shares: shares.clone(), change, cause });
    }

    /// Lets a window that has been reset have all its alerts again.
    pub fn reset(&mut self, window: WindowId) {
        self.reset.extend(self.alerted.remove(&window).map(|_| window));
    }

    pub fn write(&self, credits: &Credits, now: Micros) -> Option<Statement> {
        let blank = |&window| Proposal {
            window,
            least_settled: 0,
            alerted: Alerted::default(),
            event: None,
        };
        let mut all: Vec<_> = self.reset.iter().map(blank).collect();
        self.touched.values().for_each(|touched| self.propose(touched, credits, &mut all));
        let mut alerts = Arrays::default();
        all.iter().for_each(|one| {
            alerts.push(Some(std::iter::once(one.window.1).chain(one.alerted.stored())))
        });
        (!all.is_empty()).then(|| {
            Statement::new(RECORD)
                .with_column(&all, |one| one.window.0.to_vec())
                .with_column(&all, |one| signed(one.window.1))
                .with_column(&all, |one| signed(one.least_settled))
                .with_arrays(alerts)
                .with_column(&all, |one| one.event.as_ref().map(|_| new_id()))
                .with_column(&all, |one| match one.event {
                    Some(Event::Threshold(share)) => Some(i64::from(share.0)),
                    Some(Event::Exhausted) | None => None,
                })
                .with(signed(now))
        })
    }

    fn propose(&self, touched: &Touched, credits: &Credits, all: &mut Vec<Proposal>) {
        let WindowChange { window, before, after, limit } = touched.change;
        let (credit_used, left) =
            credits.room(window, after, false).map_or((0, 0), |room| (room.credit_used, room.left));
        let (credit, own) =
            (credit_used + left, after.saturating_sub(credit_used + credits.overrun(window)));
        // After a change of plan, some of the usage was not paid for by what the shares are shares of.
        let uncounted = match limit {
            0 => own,
            _ if own < limit => credit_used,
            _ => 0,
        };
        let allowance = Allowance { limit, credit, grants: credits.grant_count(&window.0) };
        let earlier = self.alerted.get(&window).cloned().unwrap_or_default();
        let mut alerted = earlier.under(allowance, before.min(after).saturating_sub(uncounted));
        let is_first_denial = touched.cause.is_denied && !alerted.is_exhausted;
        alerted.is_exhausted |= is_first_denial;
        if alerted != earlier {
            let event = is_first_denial.then_some(Event::Exhausted);
            all.push(Proposal { window, least_settled: 0, alerted: alerted.clone(), event });
        }
        if allowance.whole() == 0 || !(touched.cause.may_pass_share || is_first_denial) {
            return;
        }
        for &share in touched.shares.iter().filter(|&&share| share > alerted.share) {
            let (least_settled, event) =
                (uncounted + share.of(allowance.whole()), Some(Event::Threshold(share)));
            if after >= least_settled {
                let alerted = alerted.after(share, allowance);
                all.push(Proposal { window, least_settled, alerted, event });
            }
        }
    }
}

fn new_id() -> String {
    format!("evt_{:016x}{:016x}", fastrand::u64(..), fastrand::u64(..))
}
