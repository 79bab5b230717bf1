//! The features' settings on one limit.

use std::sync::Arc;

use super::{
    adaptive::{self, Adaptive},
    blocks::{self, Schedule},
    calendars::{self, Calendar},
    fair::{self, Fair},
    notify::{self, Shares},
    pauses,
    pricing::{self, Prices, TableUse, Tables},
    reservations,
};
use crate::{
    algorithm::Rate,
    policy::{FailureAnswer, Problem, Record, SchemaField, Step},
    time::Micros,
};

const KEYS: [&[SchemaField]; 8] = [
    calendars::KEYS,
    pricing::KEYS,
    reservations::KEYS,
    blocks::KEYS,
    fair::KEYS,
    adaptive::KEYS,
    pauses::KEYS,
    notify::KEYS,
];

#[derive(Clone, Debug, Default)]
pub struct LimitFeatures {
    pub calendar: Option<Calendar>,
    /// The position of the descriptor's entry that gives the calendar's billing date.
    pub anchor_entry: Option<u8>,
    /// While there is a `price_table`, its highest weights.
    pub prices: Option<Arc<Prices>>,
    /// Planning a call replaces this with the `prices` that it gives, if it gives any.
    pub price_table: Option<TableUse>,
    /// How long a reservation against the limit stays open.
    pub hold: Option<Micros>,
    pub block: Option<Arc<Schedule>>,
    pub fair: Option<Arc<Fair>>,
    pub adaptive: Option<Adaptive>,
    /// The response codes that an adaptive limit takes for overload.
    pub overload_statuses: Arc<[u32]>,
    pub is_pausable: bool,
    pub notify: Option<Shares>,
}

impl LimitFeatures {
    /// The YAML keys that features add to a limit.
    pub fn keys() -> impl Iterator<Item = &'static SchemaField> + Clone {
        KEYS.into_iter().flatten()
    }

    /// Reads the settings that mean the same under any rule.
    pub fn read(record: &Record, warnings: &mut Vec<Problem>) -> Result<Self, Problem> {
        Ok(Self {
            calendar: calendars::read(record)?,
            prices: pricing::read(record)?,
            hold: reservations::read_hold(record)?,
            block: blocks::read(record, warnings)?,
            overload_statuses: adaptive::read_statuses(record)?,
            is_pausable: pauses::read(record)?,
            notify: notify::read(record)?,
            ..Self::default()
        })
    }

    /// Adds the settings that depend on the rule's keys, or on the limit's numbers.
    pub fn for_rule(
        &self,
        record: &Record,
        path: &[Arc<Step>],
        rate: &Rate,
        tables: &Tables,
    ) -> Result<Self, Problem> {
        let price_table = pricing::read_table_use(record, path, tables)?;
        let highest = price_table.as_ref().map(|used| used.table.highest.clone());
        Ok(Self {
            prices: highest.or_else(|| self.prices.clone()),
            price_table,
            anchor_entry: calendars::anchor_entry(record, path)?,
            fair: fair::read(record, path)?,
            adaptive: adaptive::read(record, rate)?,
            ..self.clone()
        })
    }

    /// The `on_store_failure` that a feature prefers, for a limit that gives none.
    pub fn on_store_failure(record: &Record) -> Option<FailureAnswer> {
        adaptive::on_store_failure(record)
    }

    /// Turns off the features that only some algorithms have, so that the limit can take any other.
    pub fn drop_algorithm_specific(&mut self) {
        (self.calendar, self.fair, self.adaptive, self.notify) = (None, None, None, None);
    }

    /// Describes the features that decide what a call is charged.
    pub fn charging_in_words(&self, rate: &Rate) -> impl Iterator<Item = String> {
        let prices =
            self.prices.as_deref().map(|list| pricing::in_words(list, self.price_table.as_ref()));
        let hold = self.hold.and_then(|hold| reservations::in_words(hold, rate));
        [prices, hold, self.notify.as_ref().map(notify::in_words)].into_iter().flatten()
    }

    /// Describes the features that decide whether a call is admitted.
    pub fn admission_in_words(&self) -> impl Iterator<Item = String> {
        let all = [
            self.fair.as_deref().map(fair::in_words),
            self.adaptive.as_ref().map(adaptive::in_words),
            self.block.as_deref().map(blocks::in_words),
            pauses::in_words(self.is_pausable),
        ];
        all.into_iter().flatten()
    }
}
