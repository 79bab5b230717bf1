//! The charges that one transaction lists and corrects.
//!
//! A window's rows must add up to its usage. If a budget has changed by a different amount than its rows
//! have, an adjustment is listed for the difference.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    store::{
        Charge, ChargeState, Item, Label, Origin,
        postgres::statement::{Statement, signed},
    },
    time::Micros,
};

const INSERT: &str = "\
    INSERT INTO charge_rows (at, id, cost, state, held_until, amounts, budget, window_end, domain, name, owner,
        entries, request_id, reason, listed_at)
    SELECT at, id, cost, state, held_until, amounts::json, budget, window_end, domain, name, owner,
        entries::json, request_id, reason, $15
    FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) AS new (at, id, cost, state,
        held_until, amounts, budget, window_end, domain, name, owner, entries, request_id, reason)";

const UPDATE: &str = "\
    UPDATE charge_rows AS old
    SET cost = new.cost, state = new.state, held_until = new.held_until, amounts = new.amounts::json
    FROM unnest($1, $2, $3, $4, $5, $6) AS new (at, id, cost, state, held_until, amounts)
    WHERE old.at = new.at AND old.id = new.id";

const RESET: &str = "\
    INSERT INTO resets (budget, window_end, at) SELECT *, $3 FROM unnest($1, $2)
    ON CONFLICT (budget, window_end) DO UPDATE SET at = excluded.at";

pub struct ChargeRows {
    /// Keyed by time and id.
    rows: BTreeMap<(Micros, i64), ChargeRow>,
    /// The windows that were reset, each as a budget and the end of the window.
    resets: BTreeSet<([u8; 16], Micros)>,
    now: Micros,
}

struct ChargeRow {
    charge: Charge,
    budget: [u8; 16],
    window_end: Micros,
    label: Arc<Label>,
}

impl ChargeRows {
    pub fn new(now: Micros) -> Self {
        Self { rows: BTreeMap::new(), resets: BTreeSet::new(), now }
    }

    /// Adds or corrects a charge on an item's budget, in the window that ends at `window_end`.
    pub fn put(&mut self, item: &Item, window_end: Micros, mut charge: Charge) {
        let Some(label) = item.place.label.clone() else { return };
        let key = (charge.at.unwrap_or(self.now), charge.id);
        if let Some(earlier) = self.rows.remove(&key) {
            charge.origin = earlier.charge.origin;
        }
        self.rows.insert(key, ChargeRow { charge, budget: item.key.digest, window_end, label });
    }

    /// Lists a change to a window that no call has made. It is dated `at`, or now if that is `None`.
    pub fn adjust(
        &mut self,
        item: &Item,
        window_end: Micros,
        at: Option<Micros>,
        cost: i64,
        reason: &str,
    ) {
        if cost != 0 {
            let origin =
                Origin::New { entries: "[]".into(), request_id: None, reason: Some(reason.into()) };
            let (id, state, amounts) = (Charge::new_id(), ChargeState::Settled, "{}".into());
            self.put(item, window_end, Charge { id, at, state, cost, hold: 0, amounts, origin });
        }
    }

    /// Lists an adjustment that cancels all of a window's usage, including estimates, and notes the reset.
    pub fn reset(&mut self, item: &Item, window_end: Micros, used: u64) {
        self.adjust(item, window_end, None, -signed(used), "reset");
        self.resets.insert((item.key.digest, window_end));
    }

    pub fn writes(&self) -> Vec<Statement> {
        let (new, old): (Vec<_>, Vec<_>) =
            self.rows.iter().partition(|(_, row)| matches!(row.charge.origin, Origin::New { .. }));
        let common = |sql, rows: &[(&(Micros, i64), &ChargeRow)]| {
            Statement::new(sql)
                .with_column(rows, |((at, _), _)| signed(*at))
                .with_column(rows, |((_, id), _)| *id)
                .with_column(rows, |(_, row)| row.charge.cost)
                .with_column(rows, |(_, row)| Some(row.charge.state.name().to_owned()))
                .with_column(rows, |(_, row)| signed(self.now + row.charge.hold))
                .with_column(rows, |(_, row)| Some(row.charge.amounts.clone()))
        };
        let text = |row: &ChargeRow, column: usize| match &row.charge.origin {
            Origin::New { entries, request_id, reason } => {
                [Some(entries), request_id.as_ref(), reason.as_ref()][column].cloned()
            }
            Origin::Listed { .. } => None,
        };
        let insert = (!new.is_empty()).then(|| {
            common(INSERT, &new)
                .with_column(&new, |(_, row)| row.budget.to_vec())
                .with_column(&new, |(_, row)| signed(row.window_end))
                .with_column(&new, |(_, row)| Some(row.label.domain.to_string()))
                .with_column(&new, |(_, row)| Some(row.label.name.to_string()))
                .with_column(&new, |(_, row)| Some(row.label.owner.clone()))
                .with_column(&new, |(_, row)| text(row, 0))
                .with_column(&new, |(_, row)| text(row, 1))
                .with_column(&new, |(_, row)| text(row, 2))
                .with(signed(self.now))
        });
        let update = (!old.is_empty()).then(|| common(UPDATE, &old));
        let resets: Vec<_> = self.resets.iter().collect();
        let reset = (!resets.is_empty()).then(|| {
            Statement::new(RESET)
                .with_column(&resets, |(budget, _)| budget.to_vec())
                .with_column(&resets, |(_, window_end)| signed(*window_end))
                .with(signed(self.now))
        });
        [insert, update, reset].into_iter().flatten().collect()
    }
}
