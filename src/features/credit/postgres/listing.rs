//! Reads a page of the grants of credit.

use anyhow::Result;
use tokio_postgres::Row;

use crate::{
    features::credit::store::{CreditQuery, ListedCredit},
    store::postgres::statement::{Statement, key_of, signed, unsigned},
    time::Micros,
};

const PAGE: &str = "\
    SELECT key, at, name, owner, id, amount, expires, taken_back_at IS NOT NULL AS is_taken_back, unspent,
        CASE WHEN taken_back_at IS NULL AND expires > $7 THEN unspent ELSE 0 END AS left
    FROM credit_rows
    WHERE (at, key) > ($4, $5) AND domain = $1 AND ($2 IS NULL OR name = $2)
        AND ($3 IS NULL OR hashtextextended(owner, 0) = hashtextextended($3, 0) AND owner = $3)
    ORDER BY at, key LIMIT $6";

pub fn page(query: CreditQuery, now: Micros) -> Statement {
    let (at, key) = query.after.unwrap_or_default();
    Statement::new(PAGE)
        .with(query.domain)
        .with(query.name)
        .with(query.owner)
        .with(signed(at))
        .with(key.to_vec())
        .with(query.most as i64)
        .with(signed(now))
}

pub fn read(row: &Row) -> Result<ListedCredit> {
    let (amount, unspent) = (unsigned(row, "amount")?, unsigned(row, "unspent")?);
    let left = unsigned(row, "left")?;
    Ok(ListedCredit {
        key: key_of(row)?,
        at: unsigned(row, "at")?,
        name: row.try_get("name")?,
        owner: row.try_get("owner")?,
        id: row.try_get("id")?,
        amount,
        spent: amount.saturating_sub(unspent),
        expired: unspent - left,
        left,
        expires: row.try_get::<_, i64>("expires")?.try_into()?,
        is_taken_back: row.try_get("is_taken_back")?,
    })
}
