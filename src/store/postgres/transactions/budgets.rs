//! The budgets of one transaction. Calls are decided in Rust, so the algorithms need no SQL version.

mod window_changes;

use anyhow::Result;
use foldhash::{HashMap, fast::RandomState};
use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;
use tokio_postgres::Row;

pub use self::window_changes::WindowChange;
use super::{
    charge_rows::ChargeRows,
    ended_windows::EndedWindows,
    locks::{Key, Table, table},
    window::{Window, target_window_end},
};
use crate::{
    algorithm::{self, Action, AnyState, ChargePosition, Kind, MAX_USED, Meter, Reading},
    features::{
        credit::{NEVER, postgres::Credits},
        notify::postgres::Alerts,
    },
    store::{
        Basis, Call, Cause, ChargeState, Failure, Item, Label, Origin, Outcome, Verdict,
        postgres::statement::{Statement, key_of, signed, unsigned},
    },
    time::{MINUTE, Micros},
};

pub const BUDGETS: Table = table!(
    "budgets",
    "state, starts, ends, used, allowance, label, credit, draws, alerts, override, policy_allowance, granted"
);

const NOT_TAKEN: &str = "the budget had been reset, or was empty or full, and did not take this";

macro_rules! insert {
    ($rest:literal) => {
        concat!(
            "INSERT INTO budgets AS old (key, state, expires, starts, ends, used, allowance, label, domain, name,
                owner, credit, draws)
            SELECT unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8),
                unnest($9), unnest($10), unnest($11), $12[unnest($13):unnest($14)], $15[unnest($16):unnest($17)] ",
            $rest
        )
    };
}

/// The rows exist and are locked. This is written as an insert because that needs no join.
const UPDATE: &str = insert!(
    "ON CONFLICT (key) DO UPDATE SET state = excluded.state, expires = excluded.expires,
        starts = excluded.starts, ends = excluded.ends, used = excluded.used, allowance = excluded.allowance,
        label = excluded.label, domain = coalesce(excluded.domain, old.domain),
        name = coalesce(excluded.name, old.name), owner = coalesce(excluded.owner, old.owner),
        credit = excluded.credit, draws = excluded.draws"
);

/// A missing row cannot be locked. If another replica inserts it first, this statement fails, and the
/// transaction is tried again.
const INSERT: &str = insert!("ORDER BY 1");

/// Few budgets have an override or a grant and those seldom change, so their columns have a statement of their own.
const SET_LIMIT_PARTS: &str = "\
    UPDATE budgets SET override = new.override, policy_allowance = new.allowance, granted = new.granted
    FROM unnest($1, $2, $3, $4) AS new (key, override, allowance, granted)
    WHERE budgets.key = ANY($1) AND budgets.key = new.key";

pub struct Budgets<'r> {
    found: HashMap<Key, Found<'r>>,
    /// The budgets that the transaction has used so far. `meters` and `rows` are in the same order.
    keys: IndexSet<Key, RandomState>,
    meters: Vec<Meter>,
    rows: Vec<Loaded>,
    ended: EndedWindows,
    charges: ChargeRows,
    credits: Credits,
    alerts: Alerts,
    now: Micros,
}

struct Found<'r> {
    state: &'r [u8],
    window: Window,
    used: u64,
}

struct Loaded {
    is_new: bool,
    is_readable: bool,
    /// The stored row holds a window that has ended, and whose usage must be kept for the reports.
    has_ended: bool,
    /// The budget is in the usage reports, and has been used only by items of no cost or for ended windows.
    /// Such items must not open a window, since they may not know the billing date.
    is_only_read: bool,
    window: Window,
}

impl<'r> Budgets<'r> {
    pub fn of(rows: &'r [Row], ended_windows: &[Row], now: Micros) -> Result<Self> {
        let read = |row: &'r Row| {
            let (state, used) = (row.try_get("state")?, unsigned(row, "used")?);
            anyhow::Ok((key_of(row)?, Found { state, window: Window::read(row)?, used }))
        };
        Ok(Self {
            found: rows.iter().map(read).collect::<Result<_>>()?,
            keys: IndexSet::default(),
            meters: Vec::new(),
            rows: Vec::new(),
            ended: EndedWindows::of(rows.iter().chain(ended_windows), now)?,
            charges: ChargeRows::new(now),
            credits: Credits::of(rows, ended_windows, now)?,
            alerts: Alerts::of(rows.iter().chain(ended_windows))?,
            now,
        })
    }

    pub fn decide(&mut self, call: &Call) -> Result<Verdict, Failure> {
        let positions: SmallVec<[_; 4]> = call.items.iter().map(|item| self.open(item)).collect();
        if positions.iter().any(|&position| !self.rows[position].is_readable) {
            return Err(Cause::Unreadable.not_run());
        }
        let adjusted = self.adjusted_window(call, positions[0])?;
        if let Some((used, None)) = adjusted {
            return Ok(Verdict::of(false, [Reading { used, ..Reading::FITS }], Basis::Store(None)));
        }
        let before: SmallVec<[_; 4]> = positions.iter().map(|&at| self.meters[at].used()).collect();
        let is_followed = self.is_followed(call);
        if is_followed {
            self.add_credit(call, &positions);
        }
        let checks = call.items.iter().map(|item| &item.check).zip(positions.iter().copied());
        let (allowed, mut readings) = algorithm::decide(checks, &mut self.meters, call.vetoed);
        if let Some((_, Some(used))) = adjusted {
            readings[0].used = used;
        }
        let correct = |(item, &at): (_, &usize)| self.ended.correct(item, &self.rows[at].window);
        let corrected: SmallVec<[_; 4]> = call.items.iter().zip(&positions).map(correct).collect();
        if is_followed {
            self.follow(call, &mut readings, &positions, &before, &corrected);
        }
        let outcomes = readings.iter().zip(&positions).map(|(&reading, &position)| Outcome {
            reading,
            basis: Basis::Store(Some(self.meters[position].clone())),
        });
        let verdict = Verdict { allowed, conflict: None, outcomes: outcomes.collect() };
        self.list_charges(call, &verdict, &positions, &before, &corrected);
        Ok(verdict)
    }

    /// Returns `None` unless the call is an adjustment, which is applied in full or not at all. Otherwise
    /// returns the window's usage before the adjustment and, if the window can take it, after it.
    fn adjusted_window(
        &self,
        call: &Call,
        position: usize,
    ) -> Result<Option<(u64, Option<u64>)>, Failure> {
        let item = &call.items[0];
        let charge = item.record.as_ref().and_then(|write| write.charges.first()?.as_ref());
        let Some(charge) = charge.filter(|charge| charge.is_adjustment()) else { return Ok(None) };
        let used = match target_window_end(item) {
            Some(ends) if ends == self.rows[position].window.ends => self.meters[position].used(),
            Some(ends) if ends <= self.now => self.ended.used((item.key.digest, ends)),
            // A call with another billing date has just opened the window.
            _ => return Err(Cause::Overloaded.not_run()),
        };
        Ok(Some((used, used.checked_add_signed(charge.cost).filter(|&after| after <= MAX_USED))))
    }

    /// Lists the call's charges in the ledger. For each item, `positions` has its budget's position, `before`
    /// has that budget's usage before the call, and `corrected` has the item's change to an ended window.
    fn list_charges(
        &mut self,
        call: &Call,
        verdict: &Verdict,
        positions: &[usize],
        before: &[u64],
        corrected: &[i64],
    ) {
        // For each open window: one of its items, that item's charge time, and the total change in its rows.
        let mut moved = IndexMap::<usize, (usize, Option<Micros>, i64), RandomState>::default();
        for (write, indices) in call.records() {
            for (charge, index) in write.charges.iter().zip(indices) {
                let (Some(mut charge), item) = (charge.clone(), &call.items[index]) else {
                    continue;
                };
                let (params, current) = (item.params(), self.rows[positions[index]].window.ends);
                let is_made =
                    verdict.outcomes[index].reading.charged || params.action == Action::Refund;
                if !is_made && matches!(charge.origin, Origin::New { .. }) {
                    continue;
                }
                // A denied call has no reservation to settle later, so its charge is final.
                if !verdict.allowed {
                    charge.state = ChargeState::Settled;
                }
                let window_end = match params.charge_position {
                    Some(ChargePosition::Window(end)) if end < current => {
                        let untaken = corrected[index] - charge.change();
                        self.charges.adjust(item, end, charge.at, untaken, NOT_TAKEN);
                        end
                    }
                    _ => {
                        moved.entry(positions[index]).or_insert((index, charge.at, 0)).2 +=
                            charge.change();
                        current
                    }
                };
                self.charges.put(item, window_end, charge);
            }
        }
        for (position, (index, at, listed)) in moved {
            let taken = signed(self.meters[position].used()) - signed(before[index]);
            let window_end = self.rows[position].window.ends;
            self.charges.adjust(&call.items[index], window_end, at, taken - listed, NOT_TAKEN);
        }
    }

    /// Resets a budget. Returns the end of the emptied window, if the budget is in the usage reports.
    pub fn reset(&mut self, item: &Item) -> Option<Micros> {
        let (position, params) = (self.open(item), item.params());
        self.follow_reset(position);
        let meter = &mut self.meters[position];
        let (used, window_end) = (meter.used(), item.place.label.as_ref().and(meter.window_end()));
        window_end.inspect(|&end| self.charges.reset(item, end, used));
        *meter = Meter::open(AnyState::untouched(params.kind), params.cycle(), self.now);
        meter.changed = !self.rows[position].is_new;
        (self.rows[position].is_readable, self.rows[position].is_only_read) = (true, false);
        self.rows[position].window.follow(item, meter);
        window_end
    }

    /// Loads the item's budget if necessary, and returns its position.
    fn open(&mut self, item: &Item) -> usize {
        let ((position, is_first), params) =
            (self.keys.insert_full(item.key.digest), item.params());
        if is_first || self.rows[position].is_only_read {
            let found = self.found.get(&item.key.digest);
            let state = found.map_or(Some(AnyState::untouched(params.kind)), |found| {
                read(params.kind, found.state)
            });
            let is_readable = state.is_some() && self.credits.is_readable(&item.key.digest);
            let window = found.map(|found| found.window.clone());
            let meter = Meter::open(
                state.unwrap_or(AnyState::untouched(params.kind)),
                params.cycle(),
                self.now,
            );
            let has_ended = found
                .is_some_and(|found| found.used > 0 && found.window.is_over(meter.window_end()));
            let row = Loaded {
                is_only_read: params.cost == 0 && item.place.label.is_some()
                    || target_window_end(item).is_some_and(|ends| ends <= self.now),
                is_new: found.is_none(),
                is_readable,
                has_ended: has_ended && is_readable,
                window: window.unwrap_or_default(),
            };
            if is_first {
                self.rows.push(row);
                self.meters.push(meter);
            } else {
                (self.rows[position], self.meters[position]) = (row, meter);
            }
        }
        self.rows[position].window.follow(item, &mut self.meters[position]);
        position
    }

    pub fn writes(mut self) -> Vec<Statement> {
        let is_due = |&position: &usize| {
            let (row, meter) = (&self.rows[position], &self.meters[position]);
            let is_open = !row.is_new && (!row.is_only_read || meter.used() > 0);
            let is_charged = meter.changed && !row.is_only_read;
            let has_drawn = self.credits.has_changed_draws((self.keys[position], row.window.ends));
            row.is_readable && (is_charged || is_open && (row.window.is_changed || has_drawn))
        };
        let (new, old): (Vec<_>, Vec<_>) =
            (0..self.rows.len()).filter(is_due).partition(|&at| self.rows[at].is_new);
        for position in (0..self.rows.len()).filter(|&at| self.rows[at].has_ended) {
            match is_due(&position) {
                true => self.ended.archive(self.keys[position]),
                false => self.ended.archive_if_corrected(self.keys[position]),
            }
        }
        // The ended windows are copied before their rows are overwritten.
        let mut writes = self.ended.writes();
        let events = self.alerts.write(&self.credits, self.now);
        let limit_parts = self.write_limit_parts(new.iter().chain(&old));
        for (sql, due) in [(UPDATE, old), (INSERT, new)] {
            writes.extend((!due.is_empty()).then(|| self.write(sql, &due)));
        }
        writes.extend(self.credits.writes(|key| !self.found.contains_key(key)));
        writes.into_iter().chain(limit_parts).chain(self.charges.writes()).chain(events).collect()
    }

    fn write_limit_parts<'a>(&self, due: impl Iterator<Item = &'a usize>) -> Option<Statement> {
        let changed = Vec::from_iter(due.filter(|&&at| self.rows[at].window.has_new_parts));
        let of = |&&at: &&usize| self.rows[at].window.overridden;
        (!changed.is_empty()).then(|| {
            Statement::new(SET_LIMIT_PARTS)
                .with_column(&changed, |&&at| self.keys[at].to_vec())
                .with_column(&changed, |at| of(at).map(|(key, _)| key.to_vec()))
                .with_column(&changed, |at| of(at).map(|(_, allowance)| signed(allowance)))
                .with_column(&changed, |&&at| self.rows[at].window.granted.map(signed))
        })
    }

    fn write(&mut self, sql: &'static str, positions: &[usize]) -> Statement {
        let (mut credit, mut draws) = Default::default();
        let take = |&at: &usize| {
            self.credits.take_columns(
                (self.keys[at], self.rows[at].window.ends),
                &mut credit,
                &mut draws,
            )
        };
        let has_credit: Vec<_> = positions.iter().map(take).collect();
        let window = |&at: &usize| &self.rows[at].window;
        let text = |at: &usize, part: fn(&Label) -> &str| {
            window(at).new_label.as_deref().map(part).map(String::from)
        };
        let expires = |(at, has_credit): (&usize, bool)| match window(at).label {
            _ if has_credit => NEVER,
            // Rounded up, since a row is cheaper to update if its indexed columns do not change.
            0 => self.meters[*at].full_at().next_multiple_of(MINUTE),
            _ => window(at).ends,
        };
        Statement::prepared(sql)
            .with_column(positions, |&at| self.keys[at].to_vec())
            .with_column(positions, |&at| self.meters[at].state.stored())
            .with(Vec::from_iter(positions.iter().zip(has_credit).map(expires).map(signed)))
            .with_column(positions, |at| signed(window(at).starts))
            .with_column(positions, |at| signed(window(at).ends))
            .with_column(positions, |&at| signed(self.meters[at].used()))
            .with_column(positions, |at| signed(window(at).allowance))
            .with_column(positions, |at| window(at).label)
            .with_column(positions, |at| text(at, |label| &label.domain))
            .with_column(positions, |at| text(at, |label| &label.name))
            .with_column(positions, |at| text(at, |label| &label.owner))
            .with_arrays(credit)
            .with_arrays(draws)
    }
}

fn read(kind: Kind, mut stored: &[u8]) -> Option<AnyState> {
    AnyState::read(kind, &mut stored).ok().filter(|_| stored.is_empty())
}
