//! One transaction's changes to windows that have ended. A meter has forgotten those; a bill must not.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    statement::{Statement, signed},
    window::{Window, start_of},
};
use crate::{
    algorithm::{Action, Mark},
    store::{Item, Label},
    time::Micros,
};

const ARCHIVE: &str = "\
    INSERT INTO ended_windows AS old (key, starts, ends, used, allowance, domain, name, owner)
    SELECT key, starts, ends, used, allowance, domain, name, owner FROM budgets WHERE key = ANY($1)
    ON CONFLICT (key, ends) DO UPDATE SET used = old.used + excluded.used";

/// A row that a refund makes has less than nothing used, and is never shown.
const AMEND: &str = "\
    INSERT INTO ended_windows AS old (key, starts, ends, used, allowance, domain, name, owner)
    SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (key, ends) DO UPDATE SET used = least(greatest(old.used, 0) + excluded.used, 1e15)";

/// As a meter's count, it stops here.
const MOST: i64 = 1_000_000_000_000_000;

#[derive(Default)]
pub struct EndedWindows {
    archived: Vec<Vec<u8>>,
    /// By key and end, which is the order in which their rows are locked.
    amended: BTreeMap<([u8; 16], Micros), Amendment>,
}

struct Amendment {
    change: i64,
    // For a window of which the database has heard nothing else.
    starts: Micros,
    allowance: u64,
    label: Arc<Label>,
}

impl EndedWindows {
    /// Keeps the window that a budget's row now holds.
    pub fn archive(&mut self, key: [u8; 16]) {
        self.archived.push(key.into());
    }

    /// Applies an item if it is a refund or a late charge for a window before the `current` one.
    pub fn amend(&mut self, item: &Item, current: &Window) {
        let terms = item.terms();
        let (Some(label), Some(Mark::Window(ends))) = (&item.place.label, terms.mark) else {
            return;
        };
        let change = match terms.action {
            _ if ends >= current.ends || terms.cost == 0 => return,
            Action::Refund => -signed(terms.cost),
            Action::ChargeAlways => signed(terms.cost),
            Action::ChargeAdmitted | Action::ChargeOverrun => return,
        };
        let amendment = self.amended.entry((item.key.digest, ends)).or_insert_with(|| Amendment {
            change: 0,
            starts: start_of(item, ends),
            allowance: terms.capacity,
            label: label.clone(),
        });
        amendment.change = (amendment.change + change).clamp(-MOST, MOST);
    }

    pub fn writes(&self) -> Vec<Statement> {
        let archive = (!self.archived.is_empty())
            .then(|| Statement::new(ARCHIVE).with(self.archived.clone()));
        let rows: Vec<_> = self.amended.iter().collect();
        let amend = (!rows.is_empty()).then(|| {
            Statement::new(AMEND)
                .with_column(&rows, |((key, _), _)| key.to_vec())
                .with_column(&rows, |(_, own)| signed(own.starts))
                .with_column(&rows, |((_, ends), _)| signed(*ends))
                .with_column(&rows, |(_, own)| own.change)
                .with_column(&rows, |(_, own)| signed(own.allowance))
                .with_column(&rows, |(_, own)| Some(own.label.domain.to_string()))
                .with_column(&rows, |(_, own)| Some(own.label.name.to_string()))
                .with_column(&rows, |(_, own)| Some(own.label.owner.clone()))
        });
        archive.into_iter().chain(amend).collect()
    }
}
