//! One transaction's changes to windows that have ended. Meters drop such windows, but billing needs them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use tokio_postgres::Row;

use super::{
    locks::Key,
    window::{Window, start_of, target_window_end},
};
use crate::{
    algorithm::{Action, MAX_USED},
    store::{
        Item, Label,
        postgres::statement::{Statement, key_of, signed, unsigned},
    },
    time::{HOUR, Micros},
};

/// If a budget has credit, a change to one window can move the draws of the next ones, so up to 100 are read too.
const LOCK: &str = "\
    SELECT key, ends, used, allowance, draws, alerts FROM ended_windows
    WHERE (key, ends) IN (
        SELECT * FROM unnest($1, $2)
        UNION ALL
        SELECT later.* FROM unnest($1, $2) AS named (key, ends), LATERAL (
            SELECT key, ends FROM ended_windows WHERE key = named.key AND ends > named.ends
                AND (SELECT credit IS NOT NULL FROM budgets WHERE key = named.key)
            ORDER BY ends LIMIT 100
        ) AS later
    ) ORDER BY key, ends FOR NO KEY UPDATE";

const ARCHIVE: &str = "\
    INSERT INTO ended_windows AS old (key, starts, ends, used, allowance, domain, name, owner, draws, alerts)
    SELECT key, starts, ends, used, allowance, domain, name, owner, draws, alerts FROM budgets WHERE key = ANY($1)
    ON CONFLICT (key, ends) DO UPDATE SET used = old.used + excluded.used,
        draws = coalesce(old.draws, excluded.draws), alerts = coalesce(old.alerts, excluded.alerts)";

/// Sets a window's count to zero. The state keeps the window's end, which is its first seven bytes.
const EMPTY: &str = "\
    UPDATE budgets SET used = 0, state = substring(state FOR 7) || '\\x00000000000000'::bytea, draws = NULL
    WHERE key = ANY($1)";

/// `greatest` is needed because release 0.2 may have left a row with a negative `used`.
const CORRECT: &str = "\
    INSERT INTO ended_windows AS old (key, starts, ends, used, allowance, domain, name, owner)
    SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (key, ends) DO UPDATE SET used = least(greatest(old.used, 0) + excluded.used, 1e15)";

/// A transaction's time is not known until its rows are locked. It is assumed to be within this margin.
const MARGIN: Micros = HOUR;

/// A budget, and the end of one of its windows.
pub type WindowId = (Key, Micros);

#[derive(Default)]
pub struct EndedWindows {
    /// Each ended window's usage when the transaction began, from `budgets` and `ended_windows`.
    used: BTreeMap<WindowId, u64>,
    allowances: BTreeMap<WindowId, u64>,
    archived: Vec<Vec<u8>>,
    emptied: Vec<Vec<u8>>,
    /// In the order in which their rows are locked.
    corrected: BTreeMap<WindowId, Correction>,
}

struct Correction {
    change: i64,
    // These fields are used only if the window has no row yet.
    starts: Micros,
    allowance: u64,
    label: Arc<Label>,
}

impl EndedWindows {
    /// Returns a statement that locks and reads the windows that these items name, if they may have ended.
    pub fn lock<'i>(items: impl Iterator<Item = &'i Item>, now: Micros) -> Option<Statement> {
        let named = items.filter_map(|item| Some((item.key.digest, target_window_end(item)?)));
        let windows: Vec<_> = named.filter(|&(_, ends)| ends <= now + MARGIN).collect();
        (!windows.is_empty()).then(|| {
            Statement::new(LOCK)
                .with_column(&windows, |(key, _)| key.to_vec())
                .with_column(&windows, |(_, ends)| signed(*ends))
        })
    }

    /// Takes the rows that [`Self::lock`] read, and those of the transaction's budgets.
    pub fn of<'r>(rows: impl Iterator<Item = &'r Row>, now: Micros) -> Result<Self> {
        let (mut used, mut allowances) = (BTreeMap::new(), BTreeMap::new());
        for row in rows {
            let ends = unsigned(row, "ends")?;
            if (1..=now).contains(&ends) {
                *used.entry((key_of(row)?, ends)).or_default() += unsigned(row, "used")?;
                allowances.insert((key_of(row)?, ends), unsigned(row, "allowance")?);
            }
        }
        Ok(Self { used, allowances, ..Self::default() })
    }

    /// Returns a window's usage, including this transaction's changes so far.
    pub fn used(&self, window: WindowId) -> u64 {
        let change = self.corrected.get(&window).map_or(0, |correction| correction.change);
        self.used.get(&window).unwrap_or(&0).saturating_add_signed(change)
    }

    /// Returns a window's limit, or 0 if it has no row and has not been corrected.
    pub fn allowance(&self, window: WindowId) -> u64 {
        let of_new_row = || Some(self.corrected.get(&window)?.allowance);
        self.allowances.get(&window).copied().or_else(of_new_row).unwrap_or(0)
    }

    /// Copies the window in a budget's row to `ended_windows`, before that row is overwritten.
    pub fn archive(&mut self, key: Key) {
        self.archived.push(key.into());
    }

    /// Handles a budget whose row holds an ended window and will not be overwritten. A window must be in only
    /// one table, so it is moved to `ended_windows` if it has been corrected.
    pub fn archive_if_corrected(&mut self, key: Key) {
        if self.corrected.range((key, 0)..=(key, Micros::MAX)).next().is_some() {
            self.archive(key);
            self.emptied.push(key.into());
        }
    }

    /// Applies an item if it is a refund or a late charge for a window before the `current` one. Returns the
    /// change made, which may be less than the cost, since usage stays between 0 and [`MAX_USED`].
    pub fn correct(&mut self, item: &Item, current: &Window) -> i64 {
        let params = item.params();
        let (Some(label), Some(ends)) = (&item.place.label, target_window_end(item)) else {
            return 0;
        };
        if ends >= current.ends {
            return 0;
        }
        let used = self.used((item.key.digest, ends));
        let change = match params.action {
            Action::Refund => -signed(params.cost.min(used)),
            Action::ChargeAlways => signed(params.cost.min(MAX_USED.saturating_sub(used))),
            Action::ChargeAdmitted | Action::ChargeOverrun => 0,
        };
        if change != 0 {
            let new = || Correction {
                change: 0,
                starts: start_of(item, ends),
                allowance: params.capacity,
                label: label.clone(),
            };
            self.corrected.entry((item.key.digest, ends)).or_insert_with(new).change += change;
        }
        change
    }

    pub fn writes(&self) -> Vec<Statement> {
        let moves = [(ARCHIVE, &self.archived), (EMPTY, &self.emptied)].into_iter();
        let moves = moves.filter(|(_, keys)| !keys.is_empty());
        let moves = moves.map(|(sql, keys)| Statement::new(sql).with(keys.clone()));
        let rows: Vec<_> = self.corrected.iter().collect();
        let correct = (!rows.is_empty()).then(|| {
            Statement::new(CORRECT)
                .with_column(&rows, |((key, _), _)| key.to_vec())
                .with_column(&rows, |(_, correction)| signed(correction.starts))
                .with_column(&rows, |((_, ends), _)| signed(*ends))
                .with_column(&rows, |(_, correction)| correction.change)
                .with_column(&rows, |(_, correction)| signed(correction.allowance))
                .with_column(&rows, |(_, correction)| Some(correction.label.domain.to_string()))
                .with_column(&rows, |(_, correction)| Some(correction.label.name.to_string()))
                .with_column(&rows, |(_, correction)| Some(correction.label.owner.clone()))
        });
        moves.chain(correct).collect()
    }
}
