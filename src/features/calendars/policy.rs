//! Reads a limit's `calendar`, `timezone` and `anchor`.

use std::sync::Arc;

use jiff::tz::TimeZone;

use super::algorithm::{Calendar, Unit};
use crate::policy::{
    Limit, Problem, Record, Schema, SchemaField, Shape, Step, Target, budget::target::owner_keys,
    suggest,
};

pub const KEYS: &[SchemaField] = &[
    ("calendar", Shape::Text),
    ("timezone", Shape::Text),
    ("anchor", Shape::TextOrRecord(&Schema { what: "an anchor", fields: &[("key", Shape::Text)] })),
];

pub fn read(record: &Record) -> Result<Option<Calendar>, Problem> {
    let zone = record.get("timezone");
    let Some(unit) = record.get("calendar") else {
        return zone.or(record.get("anchor")).map_or(Ok(None), |field| {
            Err(field.origin.problem(format!("`{}` needs `calendar`", field.key)))
        });
    };
    let zone = zone.map_or(Ok(TimeZone::UTC), |field| {
        TimeZone::get(field.text()).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
            let names: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
            let hint = suggest(field.text(), names.iter().map(String::as_str));
            let hint =
                if hint.ends_with('?') { &hint } else { "expected a name such as Europe/Paris" };
            field.origin.problem(format!("`timezone` cannot be {:?}: {hint}", field.text()))
        })
    })?;
    let unit = unit.choice(&Unit::ALL.map(|unit| (unit.name(), unit)))?;
    let plain = Calendar::plain(unit, zone);
    let Some(fixed) = record.get("anchor").filter(|field| field.records().next().is_none()) else {
        return Ok(Some(plain));
    };
    let rule = "must be a date, a time or Unix seconds from 1970 to 2199, or `{ key: KEY }`";
    plain.anchored_at(fixed.text().as_bytes()).map(Some).ok_or_else(|| fixed.invalid(rule))
}

/// The position of the key that a limit's `anchor` names, if it names one.
pub fn anchor_entry(record: &Record, path: &[Arc<Step>]) -> Result<Option<u8>, Problem> {
    let Some(anchor) = record.records("anchor").next() else { return Ok(None) };
    let key = anchor.text("key").ok_or_else(|| anchor.origin.problem("`anchor` needs a `key`"))?;
    let position = path.iter().position(|step| *step.key == *key).ok_or_else(|| {
        let hint = suggest(key, path.iter().map(|step| &*step.key));
        anchor
            .origin
            .problem(format!("`anchor` names {key:?}, which is not a key of this rule: {hint}"))
    })?;
    Ok(Some(position as u8))
}

/// Describes the limit, as in "100 each calendar month in UTC". None if it has no calendar.
pub fn in_words(limit: &Limit) -> Option<String> {
    let (calendar, number) = (limit.features.calendar.as_ref()?, limit.rate.limit);
    Some(match (calendar.anchor(), limit.features.anchor_entry) {
        (Some(anchor), _) => format!("{number} each {calendar}, from {anchor}"),
        (_, Some(_)) => format!("{number} each {calendar}, from the caller's date"),
        _ => format!("{number} each calendar {calendar}"),
    })
}

impl Target<'_> {
    /// Whether the target is an owner whose entries leave out the billing date that its windows follow.
    pub fn lacks_anchor(&self) -> bool {
        let is_given = |anchor: u8| {
            owner_keys(self.rule, self.limit).iter().any(|(at, _)| *at == usize::from(anchor))
        };
        self.is_owner && self.limit.features.anchor_entry.is_some_and(|anchor| !is_given(anchor))
    }
}
