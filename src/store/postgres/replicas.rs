//! Counts the replicas that share the database, and detects when the database has lost data.

pub mod summaries;

use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use super::{
    queries::AdminQueries,
    statement::{Statement, signed, unsigned},
};
use crate::{
    store::{Cause, Failure, Heartbeat},
    time::{Micros, SECOND},
};

const ALIVE_FOR: Micros = 3 * SECOND;

/// Writes this replica's heartbeat. The columns `found` and `alive` see the table as it was before the write.
const HEARTBEAT: &str = "\
    WITH written AS (
        INSERT INTO replicas VALUES ($1, $2)
        ON CONFLICT (id) DO UPDATE SET beat = greatest(replicas.beat + 1, excluded.beat) RETURNING beat)
    SELECT beat,
        coalesce((SELECT beat FROM replicas WHERE id = $1), 0) AS found,
        1 + (SELECT count(*) FROM replicas WHERE id <> $1 AND beat > $3) AS alive
    FROM written";

pub struct Replicas {
    queries: Arc<AdminQueries>,
    own_id: i64,
    /// The time of the latest heartbeat that has been committed.
    confirmed: Mutex<Micros>,
}

impl Replicas {
    pub fn new(queries: Arc<AdminQueries>) -> Self {
        Self { queries, own_id: fastrand::i64(..), confirmed: Mutex::default() }
    }

    pub async fn heartbeat(&self) -> Result<Heartbeat, Failure> {
        let (now, confirmed) = (self.queries.database.now(), *self.confirmed.lock());
        let statement = Statement::new(HEARTBEAT)
            .with(self.own_id)
            .with(signed(now))
            .with(signed(now - ALIVE_FOR));
        let answer = self.queries.run(vec![statement], |rows| {
            let row = rows.first().context("no heartbeat was written")?;
            Ok((unsigned(row, "beat")?, unsigned(row, "found")?, unsigned(row, "alive")?))
        });
        let answer = answer.await;
        if answer.is_err_and(|failure| failure.cause == Cause::TimedOut) {
            self.queries.database.reconnect.notify_one();
        }
        let (written, found, alive) = answer?;
        *self.confirmed.lock() = written;
        Ok(Heartbeat { replicas: Some(alive), has_lost_data: found < confirmed })
    }

    pub async fn leave(&self) {
        let leave = Statement::new("DELETE FROM replicas WHERE id = $1").with(self.own_id);
        self.queries.run(vec![leave], |_| Ok(())).await.ok();
    }
}
