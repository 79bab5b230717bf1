//! Reads a limit's price list, or the name of its price table.

pub mod changes;
mod tables;

use std::sync::Arc;

pub use self::tables::{MAX_THRESHOLDS, TABLE, Tables};
use super::{
    list::{Prices, Weights},
    table::Table,
    weight::{PLACES, Weight},
};
use crate::{
    algorithm::MAX_LIMIT,
    policy::{Field, Problem, Record, SchemaField, Shape, Step, suggest},
};

pub const KEYS: &[SchemaField] = &[("prices", Shape::Text)];

const MAX_PRICES: usize = 16;
const MAX_NAME_BYTES: usize = 64;

/// A limit's price table, and the position of the entry that picks its rows.
#[derive(Clone, Debug)]
pub struct TableUse {
    pub table: Arc<Table>,
    pub entry: u8,
}

/// None unless the limit's `cost` is a price list.
pub fn read(limit: &Record) -> Result<Option<Arc<Prices>>, Problem> {
    if let (Some(_), Some(table)) = (limit.get("cost"), limit.get("prices")) {
        return Err(table.origin.problem("give `cost` or `prices`, not both"));
    }
    let Some(list) = limit.records("cost").next() else { return Ok(None) };
    if list.fields.is_empty() {
        return Err(wrong_size(list));
    }
    Ok(Some(Arc::new(Prices::flat(&read_weights(list)?))))
}

pub fn read_table_use(
    limit: &Record,
    path: &[Arc<Step>],
    tables: &Tables,
) -> Result<Option<TableUse>, Problem> {
    let Some(field) = limit.get("prices") else { return Ok(None) };
    let table = tables.named_by(field)?;
    let entry = path.iter().position(|step| step.key == table.key).ok_or_else(|| {
        let hint = suggest(&table.key, path.iter().map(|step| &*step.key));
        let (key, rule) = (&table.key, &path[path.len() - 1].origin);
        field.origin.problem(format!(
            "this price table goes by {key:?}, which is not a key of the rule at {rule}: {hint}"
        ))
    })?;
    Ok(Some(TableUse { table, entry: entry as u8 }))
}

pub fn in_words(prices: &Prices, table: Option<&TableUse>) -> String {
    match table.map(|used| &used.table) {
        Some(table) => {
            format!("each call is priced by its {} in the table {}", table.key, table.name)
        }
        None => format!("each call costs {prices}"),
    }
}

fn wrong_size(list: &Record) -> Problem {
    list.origin.problem(format!("a price list has 1 to {MAX_PRICES} amounts"))
}

fn read_name<'f>(field: &'f Field) -> Result<&'f str, Problem> {
    let cause =
        || field.origin.problem(format!("an amount's name has 1 to {MAX_NAME_BYTES} bytes"));
    Some(&*field.key).filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len())).ok_or_else(cause)
}

fn read_weights(list: &Record) -> Result<Weights, Problem> {
    if list.fields.len() > MAX_PRICES {
        return Err(wrong_size(list));
    }
    let read = |field: &Field| {
        let invalid = || {
            field.invalid(&format!(
                "must be a number from -{MAX_LIMIT} to {MAX_LIMIT}, with up to {PLACES} decimal places"
            ))
        };
        Ok((read_name(field)?.into(), Weight::parse(field.text()).ok_or_else(invalid)?))
    };
    let weights: Weights = list.fields.iter().map(read).collect::<Result<_, Problem>>()?;
    let has = |sign| weights.values().any(|weight| weight.cmp(&Weight::ZERO) == sign);
    if has(std::cmp::Ordering::Less) && !has(std::cmp::Ordering::Greater) {
        let cause = "a negative weight is a discount, so it needs a positive one beside it";
        return Err(list.origin.problem(cause));
    }
    Ok(weights)
}
