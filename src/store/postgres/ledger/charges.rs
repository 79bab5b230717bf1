//! Reads a page of the charges.

use anyhow::{Context, Result};
use tokio_postgres::Row;

use super::groups::groups;
use crate::{
    store::{
        ChargeQuery, ListedCharge, ListedState,
        postgres::statement::{Statement, signed, unsigned},
    },
    time::Micros,
};

/// A row's class in the index: see `groups.rs`. A reservation's class is a power of two greater than its
/// hold. So a search for those still held can start that long before now, and skip all the older ones.
macro_rules! class {
    () => {
        "CASE state WHEN 'settled' THEN 0 WHEN 'void' THEN 1 ELSE span_class(held_until - at) END"
    };
}

macro_rules! page {
    ($scope:expr, $direction:literal) => {
        concat!(
            "SELECT page.* FROM ",
            groups!("charge_rows", $scope, class!()),
            ", LATERAL (
                SELECT at, id, name, owner, entries::text, request_id, amounts::text, cost, window_end, reason,
                    CASE WHEN state = 'reserved' AND held_until <= $8 THEN 'expired' ELSE state END AS state
                FROM charge_rows WHERE ",
            $scope,
            " AND hashtextextended(name, 0) = name_hash AND ",
            class!(),
            " = class
                    AND (at + 0, id) > (CASE $4 WHEN 'reserved' THEN greatest($5, $8 - class) ELSE $5 END, $6)
                    AND at + 0 < $7
                    AND domain = $1 AND ($2 IS NULL OR name = $2) AND ($3 IS NULL OR owner = $3)
                    AND CASE $4 WHEN 'reserved' THEN held_until > $8 WHEN 'expired' THEN held_until <= $8
                        ELSE true END
                ORDER BY at + 0 ",
            $direction,
            ", id ",
            $direction,
            " LIMIT $9
            ) AS page
            WHERE CASE WHEN $4 IS NULL THEN true WHEN $4 = 'settled' THEN class = 0
                WHEN $4 = 'void' THEN class = 1 ELSE class > 1 END
            ORDER BY at ",
            $direction,
            ", id ",
            $direction,
            " LIMIT $9"
        )
    };
}

macro_rules! of_owner {
    () => {
        "hashtextextended(owner, hashtextextended(domain, 0)) = hashtextextended($3, hashtextextended($1, 0))"
    };
}

const OF_DOMAIN: &str = page!("hashtextextended(domain, 0) = hashtextextended($1, 0)", "ASC");
const OF_OWNER: &str = page!(of_owner!(), "ASC");
const NEWEST_OF_OWNER: &str = page!(of_owner!(), "DESC");

pub fn page(query: ChargeQuery, now: Micros) -> Statement {
    // No row has the id 0.
    let (at, id) = query.after.unwrap_or_default().max((query.times.start, 0));
    let sql = match query.owner {
        Some(_) if query.is_newest_first => NEWEST_OF_OWNER,
        Some(_) => OF_OWNER,
        None => OF_DOMAIN,
    };
    Statement::new(sql)
        .with(query.domain)
        .with(query.name)
        .with(query.owner)
        .with(query.state.map(|state| state.name().to_owned()))
        .with(signed(at))
        .with(id)
        .with(signed(query.times.end))
        .with(signed(now))
        .with(query.most as i64)
}

pub fn read(row: &Row) -> Result<ListedCharge> {
    Ok(ListedCharge {
        at: unsigned(row, "at")?,
        id: row.try_get("id")?,
        name: row.try_get("name")?,
        owner: row.try_get("owner")?,
        entries: row.try_get("entries")?,
        request_id: row.try_get("request_id")?,
        amounts: row.try_get("amounts")?,
        cost: row.try_get("cost")?,
        state: ListedState::named(row.try_get("state")?)
            .context("a charge has an unknown state")?,
        window_end: unsigned(row, "window_end")?,
        reason: row.try_get("reason")?,
    })
}
