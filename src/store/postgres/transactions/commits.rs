//! Finds out whether a transaction committed, when its connection broke before the reply.
//!
//! Each transaction writes its number in its replica's row. `pg_xact_status` would need no table, but a
//! server that has crashed may reuse a lost transaction's id.

use anyhow::{Context, Result};

use crate::{
    store::postgres::{
        connection::Connection,
        statement::{Statement, signed},
    },
    time::Micros,
};

/// Writes the transaction's number. If [`GIVE_UP`] has already run for it, this writes a null and so fails.
const NUMBER: &str = "\
    INSERT INTO commits AS old VALUES ($1, $2, 0, $3) ON CONFLICT (replica)
    DO UPDATE SET number = CASE WHEN old.given_up < $2 THEN $2 END, at = $3";

/// Reads whether a transaction committed. It waits for one that is about to commit, and makes one that has
/// not arrived yet fail.
const GIVE_UP: &str = "\
    INSERT INTO commits VALUES ($1, 0, $2, $3) ON CONFLICT (replica)
    DO UPDATE SET given_up = $2 RETURNING number = $2 AS has_committed";

pub struct Commits {
    replica: i64,
    latest: i64,
}

impl Commits {
    pub fn new() -> Self {
        Self { replica: fastrand::i64(..), latest: 0 }
    }

    /// Returns the statement that numbers the next transaction that writes.
    pub fn next(&mut self, now: Micros) -> Statement {
        self.latest += 1;
        self.statement(NUMBER, now)
    }

    /// Whether the last numbered transaction has committed. If it has not, it never will.
    pub async fn has_latest_committed(&self, connection: &Connection, now: Micros) -> Result<bool> {
        let results = connection.transact(&[self.statement(GIVE_UP, now)]).await;
        let results = results.map_err(|fault| fault.error)?;
        Ok(results[0].first().context("the table commits gave no row")?.try_get("has_committed")?)
    }

    fn statement(&self, sql: &'static str, now: Micros) -> Statement {
        Statement::prepared(sql).with(self.replica).with(self.latest).with(signed(now))
    }
}
