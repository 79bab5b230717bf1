//! Reads a page of a usage report.

use anyhow::Result;
use tokio_postgres::Row;

use super::groups::groups;
use crate::store::{
    UsageQuery, UsageRow, Windows,
    postgres::statement::{Statement, key_of, signed, unsigned},
};

macro_rules! reserved {
    () => {
        "(SELECT least(coalesce(sum(cost), 0), used)::bigint FROM estimate_rows
          WHERE budget = key AND window_end = ends)"
    };
}

/// The credit that a budget has left at a time. It is null if the budget has never had any.
macro_rules! credit {
    ($windows:literal, $now:literal) => {
        concat!(
            "(SELECT credit_left(credit, ",
            $now,
            ") FROM budgets AS own WHERE own.key = ",
            $windows,
            ".key)"
        )
    };
}

/// Selects up to a page from each group of one table. Every window is shorter than its group's `class`.
macro_rules! windows {
    ($table:literal, $scope:expr) => {
        concat!(
            "SELECT page.* FROM ",
            groups!($table, $scope, "span_class(ends - starts)"),
            ", LATERAL (SELECT key, name, owner, starts, ends, used, allowance, draws FROM ",
            $table,
            " AS listed",
            " WHERE ",
            $scope,
            " AND hashtextextended(name, 0) = name_hash AND span_class(ends - starts) = class
                AND (ends + 0, key) > ($3, $4) AND ends + 0 <= coalesce($5, $6 + class)
                AND ($6 IS NULL OR starts <= $6) AND domain = $1 AND ($2 IS NULL OR name = $2) AND used > 0
                AND CASE WHEN $7 = 0 THEN true WHEN used * 100.0 < allowance * $7::numeric THEN false
                    ELSE (used - ",
            reserved!(),
            ") * 100.0 >= $7::numeric * CASE WHEN allowance > 0 THEN allowance
                        ELSE coalesce(credit_used(draws, ends), 0) + coalesce(",
            credit!("listed", "$9"),
            ", 0) END END
                ORDER BY ends + 0, key LIMIT $8) AS page"
        )
    };
}

/// A window keeps its place in this order when it moves from `budgets` to `ended_windows`.
macro_rules! page {
    ($parts:expr) => {
        concat!(
            "SELECT *, ",
            reserved!(),
            " AS reserved, credit_used(draws, ends), ",
            credit!("windows", "$9"),
            " AS credit, ",
            $parts,
            " AS parts FROM (",
            windows!(
                "budgets",
                "label <> 0 AND hashtextextended(domain, 0) = hashtextextended($1, 0)"
            ),
            " UNION ALL ",
            windows!("ended_windows", "hashtextextended(domain, 0) = hashtextextended($1, 0)"),
            " ORDER BY ends, key LIMIT $8) AS windows ORDER BY ends, key"
        )
    };
}

const PAGE: &str = page!("NULL::text");

/// A window and its charges are read in one statement, so that they agree.
const PAGE_IN_PARTS: &str = page!(
    "(SELECT json_agg(part)::text FROM (
        SELECT entry->>'value' AS value, sum(cost)::bigint AS used,
            coalesce(sum(cost) FILTER (WHERE state = 'reserved' AND listed_at > coalesce(
                (SELECT at FROM resets WHERE budget = windows.key AND window_end = windows.ends), 0
            )), 0)::bigint AS reserved
        FROM charge_rows AS charge, LATERAL (
            SELECT entry FROM json_array_elements(entries) AS entry WHERE entry->>'key' = $10 LIMIT 1
        ) AS found
        WHERE hashtextextended(charge.owner, hashtextextended(charge.domain, 0))
                = hashtextextended(windows.owner, hashtextextended($1, 0))
            AND budget = windows.key AND window_end = windows.ends AND reason IS NULL
        GROUP BY 1 HAVING sum(cost) <> 0 ORDER BY 2 DESC, 1 LIMIT 1000
    ) AS part)"
);

const FIRST_ENDING_AFTER: &str = concat!(
    "SELECT *, ",
    reserved!(),
    " AS reserved, credit_used(draws, ends), ",
    credit!("windows", "$3"),
    " AS credit, NULL::text AS parts FROM (
        SELECT key, name, owner, starts, ends, used, allowance, draws FROM budgets
        WHERE key = $1 AND ends > $2 AND label <> 0
        UNION ALL
        (SELECT key, name, owner, starts, ends, used, allowance, draws FROM ended_windows
         WHERE key = $1 AND ends > $2 ORDER BY ends LIMIT 1)
        ORDER BY ends, used DESC LIMIT 1
    ) AS windows"
);

pub fn page(query: UsageQuery, now: u64) -> Statement {
    let (ends_after, ends_by, open_at) = match query.windows {
        Windows::OpenAt(at) => (at, None, Some(at)),
        Windows::Ended { after, by } => (after, Some(by), None),
    };
    let (ends, key) = query.after.unwrap_or_default().max((ends_after, [u8::MAX; 16]));
    let page = Statement::new(if query.by.is_some() { PAGE_IN_PARTS } else { PAGE })
        .with(query.domain)
        .with(query.name)
        .with(signed(ends))
        .with(key.to_vec())
        .with(ends_by.map(signed))
        .with(open_at.map(signed))
        .with(query.above)
        .with(query.most as i64)
        .with(signed(now));
    query.by.into_iter().fold(page, Statement::with)
}

pub fn first_ending_after(key: [u8; 16], time: u64, now: u64) -> Statement {
    Statement::new(FIRST_ENDING_AFTER).with(key.to_vec()).with(signed(time)).with(signed(now))
}

pub fn read(row: &Row) -> Result<UsageRow> {
    let or_zero =
        |column| anyhow::Ok(row.try_get::<_, Option<i64>>(column)?.unwrap_or(0).try_into()?);
    Ok(UsageRow {
        key: key_of(row)?,
        name: row.try_get("name")?,
        owner: row.try_get("owner")?,
        starts: unsigned(row, "starts")?,
        ends: unsigned(row, "ends")?,
        used: unsigned(row, "used")?,
        limit: unsigned(row, "allowance")?,
        reserved: unsigned(row, "reserved")?,
        credit_used: or_zero("credit_used")?,
        credit: or_zero("credit")?,
        parts: serde_json::from_str(row.try_get::<_, Option<&str>>("parts")?.unwrap_or("[]"))?,
    })
}
