//! Reads a page of a usage report.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_postgres::Row;

use super::{
    errands::Errands,
    statement::{Statement, key_of, signed, unsigned},
};
use crate::{
    store::{Failure, Ledger, UsageQuery, UsageRow},
    time::Micros,
};

/// Each half has its own limit, so that neither is read further than the page needs.
const PAGE: &str = "\
    (SELECT key, name, owner, starts, ends, used, allowance FROM budgets
     WHERE key > $1 AND domain = $2 AND ($3 IS NULL OR name = $3) AND starts <= $4 AND $4 < ends
        AND used > 0 AND used * 100.0 >= allowance * $5::numeric ORDER BY key LIMIT $6)
    UNION ALL
    (SELECT key, name, owner, starts, ends, used, allowance FROM ended_windows
     WHERE key > $1 AND domain = $2 AND ($3 IS NULL OR name = $3) AND starts <= $4 AND $4 < ends
        AND used > 0 AND used * 100.0 >= allowance * $5::numeric ORDER BY key LIMIT $6)
    ORDER BY key LIMIT $6";

/// A table that has just been filled has no statistics, and would be read and sorted for every page.
const BY_INDEX: &str = "SET LOCAL enable_sort = off";

pub struct Usage(pub Arc<Errands>);

#[async_trait]
impl Ledger for Usage {
    fn charge_retention(&self) -> Micros {
        self.0.link.settings.charge_retention
    }

    async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, Failure> {
        let page = Statement::new(PAGE)
            .with(query.after.map(Vec::from).unwrap_or_default())
            .with(query.domain)
            .with(query.name)
            .with(signed(query.at))
            .with(query.above)
            .with(query.most as i64);
        self.0
            .run(vec![Statement::new(BY_INDEX), page], |rows| rows.iter().map(read).collect())
            .await
    }
}

fn read(row: &Row) -> anyhow::Result<UsageRow> {
    Ok(UsageRow {
        key: key_of(row)?,
        name: row.try_get("name")?,
        owner: row.try_get("owner")?,
        starts: unsigned(row, "starts")?,
        ends: unsigned(row, "ends")?,
        used: unsigned(row, "used")?,
        limit: unsigned(row, "allowance")?,
    })
}
