//! The columns of a budget's row that describe its current window, for the usage reports.

use std::sync::Arc;

use anyhow::Result;
use tokio_postgres::Row;

use super::locks::Key;
use crate::{
    algorithm::{ChargePosition, MAX_LIMIT, Meter, Params, Proration},
    store::{Item, Label, postgres::statement::unsigned},
    time::Micros,
};

#[derive(Clone, Default)]
pub struct Window {
    pub starts: Micros,
    pub ends: Micros,
    pub allowance: u64,
    /// A digest of the row's label. It is 0 if the row has no label, and so is not in the reports.
    pub label: i64,
    /// A changed label that has yet to be written.
    pub new_label: Option<Arc<Label>>,
    pub is_changed: bool,
    /// The key of the override that has set `allowance`, and the allowance without it.
    pub overridden: Option<(Key, u64)>,
    /// The part of both allowances that grants have added. None until an item has needed it.
    pub granted: Option<u64>,
    /// `overridden` or `granted` has yet to be written.
    pub has_new_parts: bool,
}

impl Window {
    pub fn read(row: &Row) -> Result<Self> {
        let read_override =
            |key: &[u8]| anyhow::Ok((key.try_into()?, unsigned(row, "policy_allowance")?));
        Ok(Self {
            overridden: row
                .try_get::<_, Option<&[u8]>>("override")?
                .map(read_override)
                .transpose()?,
            granted: row.try_get::<_, Option<i64>>("granted")?.map(u64::try_from).transpose()?,
            starts: unsigned(row, "starts")?,
            ends: unsigned(row, "ends")?,
            allowance: unsigned(row, "allowance")?,
            label: row.try_get("label")?,
            ..Self::default()
        })
    }

    /// Whether this window is in the reports, and its meter has moved to a window with another end.
    pub fn is_over(&self, ends: Option<Micros>) -> bool {
        self.label != 0 && ends != Some(self.ends)
    }

    pub fn is_suspended(&self) -> bool {
        self.overridden.is_some() && self.allowance == 0
    }

    /// Updates the window from an item on its budget, and prorates the meter if the window was cut short.
    pub fn follow(&mut self, item: &Item, meter: &mut Meter) {
        // An item for an ended window has that window's plan, which says nothing of this one.
        let is_for_past =
            target_window_end(item).is_some_and(|ends| Some(ends) < meter.window_end());
        let is_current = |label: &Label| !label.may_be_stale && !is_for_past;
        let latest_label =
            item.place.label.as_ref().filter(|label| is_current(label) || self.label == 0);
        if let Some(label) = latest_label.filter(|label| digest(label) != self.label) {
            (self.label, self.new_label, self.is_changed) =
                (digest(label), Some(label.clone()), true);
        }
        if let Some(ends) = meter.window_end().filter(|&ends| self.is_over(Some(ends))) {
            // After a change of billing date, the first window starts where the last one ended.
            let last_end = if self.ends <= ends { self.ends } else { self.starts };
            (self.starts, self.ends) = (start_of(item, ends).max(last_end), ends);
            self.is_changed = true;
        }
        meter.proration = self.proration(item).map(Box::new);
        item.place.label.iter().for_each(|label| self.follow_grants(label));
        if let Some(label) = latest_label {
            let allowance = meter.prorated_limit(item.params()).unwrap_or(item.params().capacity);
            let earlier = self.overridden.map_or(self.allowance, |(_, earlier)| earlier);
            let prorated = |capacity| {
                meter.prorated_limit(&Params { capacity, ..*item.params() }).unwrap_or(capacity)
            };
            let overridden =
                label.overridden.map(|(key, without)| (key, without.map_or(earlier, prorated)));
            self.has_new_parts |= overridden != self.overridden;
            self.is_changed |= allowance != self.allowance || self.has_new_parts;
            (self.allowance, self.overridden) = (allowance, overridden);
        }
    }

    /// An item that names only an owner may not know the plan's limit, but it knows the budget's grants.
    fn follow_grants(&mut self, label: &Label) {
        let Some(granted) = label.granted else { return };
        let lacks_plan = label.may_be_stale || matches!(label.overridden, Some((_, None)));
        if self.granted.map_or(lacks_plan || granted > 0, |earlier| earlier != granted) {
            let earlier = self.granted.replace(granted).unwrap_or(granted);
            let moved = |limit: u64| (limit.saturating_sub(earlier) + granted).min(MAX_LIMIT);
            self.allowance = if self.is_suspended() { 0 } else { moved(self.allowance) };
            self.overridden = self.overridden.map(|(key, without)| (key, moved(without)));
            (self.is_changed, self.has_new_parts) = (true, true);
        }
    }

    fn proration(&self, item: &Item) -> Option<Proration> {
        let label = item.place.label.as_ref().filter(|_| self.starts < self.ends)?;
        let whole = label.calendar.as_ref()?.whole_length_of(self.starts..self.ends)?;
        let length = self.ends - self.starts;
        let granted = label.granted.or(self.granted).unwrap_or(0);
        Some(Proration { length, whole: whole.try_into().ok()?, granted })
    }
}

/// Returns the end of the window that an item's charge position names, if the budget is in the usage reports.
pub fn target_window_end(item: &Item) -> Option<Micros> {
    let Some(ChargePosition::Window(ends)) = item.params().charge_position else { return None };
    item.place.label.is_some().then_some(ends)
}

/// Returns the start of the item's window that ends at `ends`.
pub fn start_of(item: &Item, ends: Micros) -> Micros {
    match item.place.label.as_ref().and_then(|label| label.calendar.as_ref()) {
        Some(calendar) => calendar.window(ends - 1).start,
        None => ends.saturating_sub(item.params().period),
    }
}

fn digest(Label { domain, name, owner, .. }: &Label) -> i64 {
    let mut hasher = blake3::Hasher::new();
    for part in [&**domain, name, owner] {
        hasher.update(part.as_bytes()).update(b"\0");
    }
    let hash = hasher.finalize();
    i64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])) | 1
}
