//! Reads the price tables under a domain's `prices`.

use std::{collections::BTreeMap, sync::Arc};

use jiff::tz::TimeZone;

use super::{read_name, read_weights};
use crate::{
    features::{
        calendars::read_date,
        pricing::{
            list::{Prices, Weights},
            table::{History, Table},
            weight::Weight,
        },
    },
    policy::{Entry, Field, Keys, Origin, Problem, Record, Schema, Shape, suggest},
    time::Micros,
};

/// As many as a call can bring.
const MAX_AMOUNTS: usize = 64;
/// A reservation stores every tier of its prices.
pub const MAX_THRESHOLDS: usize = 8;

pub static TABLE: Schema = Schema {
    what: "a price table",
    fields: &[("key", Shape::Text), ("rows", Shape::List(&Shape::Record(&ROW)))],
};

static ROW: Schema = Schema {
    what: "a row of a price table",
    fields: &[
        ("value", Shape::Text),
        ("from", Shape::Text),
        ("above", Shape::Named(&Shape::Text)),
        ("cost", Shape::Named(&Shape::Text)),
    ],
};

/// One domain's tables, by name.
pub struct Tables(BTreeMap<Box<str>, (Arc<Table>, Origin)>);

impl Tables {
    pub fn read(documents: &[&Record], keys: &Keys) -> Result<Self, Problem> {
        let mut tables = BTreeMap::new();
        let sections = documents.iter().flat_map(|document| document.records("prices"));
        for field in sections.flat_map(|section| &section.fields) {
            let table = (Arc::new(read_table(field, keys)?), field.origin.clone());
            if let Some((_, at)) = tables.insert((*field.key).into(), table) {
                let cause = format!("the price table {:?} is also at {at}", field.key);
                return Err(field.origin.problem(cause));
            }
        }
        Ok(Self(tables))
    }

    pub(super) fn named_by(&self, field: &Field) -> Result<Arc<Table>, Problem> {
        let name = field.text();
        self.0.get(name).map(|(table, _)| table.clone()).ok_or_else(|| {
            let hint = suggest(name, self.0.keys().map(|name| &**name));
            field.origin.problem(format!("this domain has no price table {name:?}: {hint}"))
        })
    }
}

/// The rows that have one `value` and one `from`.
#[derive(Default)]
struct Tiers<'r> {
    /// The base tier is under `None`.
    rows: BTreeMap<Option<u64>, (Weights, &'r Origin)>,
    amount: Option<&'r str>,
}

impl<'r> Tiers<'r> {
    fn add(&mut self, row: &'r Record, weights: Weights) -> Result<(), Problem> {
        let mut threshold = None;
        if let Some(above) = row.records("above").next() {
            let [field] = &above.fields[..] else {
                return Err(above
                    .origin
                    .problem("`above` names one amount, as in { input_tokens: 200000 }"));
            };
            let name = read_name(field)?;
            let first = *self.amount.get_or_insert(name);
            if first != name {
                let cause = format!(
                    "another tier of this price goes by {first:?}, and all must go by one amount"
                );
                return Err(field.origin.problem(cause));
            }
            threshold = Some(field.number(0, u64::MAX)?);
        }
        if let Some((_, at)) = self.rows.insert(threshold, (weights, &row.origin)) {
            let cause = format!("the row at {at} has the same `value`, `from` and `above`");
            return Err(row.origin.problem(cause));
        }
        if self.rows.len() > MAX_THRESHOLDS + 1 {
            return Err(row
                .origin
                .problem(format!("a price has at most {MAX_THRESHOLDS} rows with `above`")));
        }
        Ok(())
    }

    /// A row with no weights gets a weight of 0 for each of `all_amounts`, so that none counts as unpriced.
    fn into_prices(self, all_amounts: &Weights) -> Result<Prices, Problem> {
        let (mut base, mut above) = (Weights::new(), BTreeMap::new());
        if let Some((Some(_), (_, origin))) = self.rows.first_key_value() {
            return Err(origin.problem(
                "smaller calls have no price: add a row with this `value` and `from`, and no `above`",
            ));
        }
        for (threshold, (weights, _)) in self.rows {
            match threshold {
                Some(threshold) => drop(above.insert(threshold, weights)),
                None => base = weights,
            }
        }
        if base.is_empty() {
            base = all_amounts.keys().map(|name| (name.clone(), Weight::ZERO)).collect();
        }
        Ok(Prices::tiered(&base, self.amount.unwrap_or_default(), &above))
    }
}

fn read_table(field: &Field, keys: &Keys) -> Result<Table, Problem> {
    let lacks =
        |what| field.origin.problem(format!("the price table {:?} needs {what}", field.key));
    let table = field.records().next().ok_or_else(|| lacks("`key` and `rows`"))?;
    let key = table.text("key").ok_or_else(|| lacks("a `key`, whose value picks the row"))?;
    let (mut groups, mut highest) = (BTreeMap::<_, Tiers>::new(), Weights::new());
    for row in table.records("rows") {
        let cost = row.records("cost").next();
        let no_cost = || row.origin.problem("a row needs a `cost`: write `cost: {}` if it is free");
        let weights = read_weights(cost.ok_or_else(no_cost)?)?;
        for (name, weight) in &weights {
            let most = highest.entry(name.clone()).or_default();
            *most = (*most).max(*weight);
        }
        let tiers = groups.entry((read_value(row, key, keys)?, read_from(row)?)).or_default();
        tiers.add(row, weights)?;
        highest.extend(
            tiers
                .amount
                .filter(|name| !highest.contains_key(*name))
                .map(|name| (name.into(), Weight::ZERO)),
        );
        if highest.len() > MAX_AMOUNTS {
            return Err(row
                .origin
                .problem(format!("a price table has at most {MAX_AMOUNTS} different amounts")));
        }
    }
    if highest.is_empty() {
        return Err(lacks("`rows` that price some amount"));
    }
    let mut rows = BTreeMap::<_, History>::new();
    for ((value, from), tiers) in groups {
        rows.entry(value).or_default().insert(from, Arc::new(tiers.into_prices(&highest)?));
    }
    Ok(Table::new(&field.key, key, rows, &highest))
}

/// A key that is written with no value is a slip. Read as missing, it would price other calls than were meant.
fn given<'r>(row: &'r Record, key: &str) -> Option<&'r Field<'r>> {
    row.fields.iter().find(|field| field.key == key)
}

/// Returns the value as `keys` spells it, or an empty one for a row that is for any value.
fn read_value(row: &Record, key: &str, keys: &Keys) -> Result<Box<[u8]>, Problem> {
    let Some(field) = given(row, "value") else { return Ok(Box::default()) };
    if field.text().is_empty() || field.text().contains('*') {
        return Err(field.invalid("must be one exact value, or be left out to price all others"));
    }
    let entry = Entry::new(key.to_owned().into(), field.text().to_owned().into());
    Ok((*keys.normalized(&entry).unwrap_or(entry).value).into())
}

fn read_from(row: &Record) -> Result<Micros, Problem> {
    let Some(field) = given(row, "from") else { return Ok(0) };
    let time = read_date(field.text(), &TimeZone::UTC)
        .and_then(|local| TimeZone::UTC.to_timestamp(local).ok());
    let micros = time.and_then(|time| time.as_microsecond().try_into().ok());
    micros.ok_or_else(|| {
        field.invalid("must be a date such as 2027-02-01, or an RFC 3339 time, from 1970 on")
    })
}
