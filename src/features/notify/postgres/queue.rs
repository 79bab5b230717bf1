//! Claims, deletes and counts the rows of `events`.

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio_postgres::Row;

use crate::{
    features::notify::{
        algorithm::Share,
        store::{Backlog, Event, EventQueue},
    },
    store::{
        Failure,
        postgres::{
            PostgresStore, read_usage,
            statement::{Statement, signed, unsigned},
        },
    },
    time::Micros,
};

const CLAIM: &str = "\
    UPDATE events SET attempts = attempts + 1, next_at = $1 + $3 WHERE id = ANY(ARRAY(
        SELECT id FROM events WHERE next_at <= $1 ORDER BY attempts, next_at, at LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING *, NULL::text AS parts";

const DELETE: &str = "DELETE FROM events WHERE id = ANY($1)";

const POSTPONE: &str = "\
    UPDATE events SET next_at = failed.next_at FROM unnest($1, $2) AS failed (id, next_at)
    WHERE events.id = failed.id";

/// Replicas that trim at once pick the same rows, so they delete no more than one would.
const TRIM: &str = "\
    DELETE FROM events WHERE id = ANY(ARRAY(SELECT id FROM events ORDER BY at DESC, id OFFSET $1 LIMIT 1000))
    RETURNING *, NULL::text AS parts";

const BACKLOG: &str = "SELECT count(*) AS events, coalesce($1 - min(at), 0) AS age FROM events";

#[async_trait]
impl EventQueue for PostgresStore {
    async fn claim(&self, most: usize, span: Micros) -> Result<Vec<Event>, Failure> {
        let claim = Statement::new(CLAIM).with(signed(self.reports.now())).with(most as i64);
        self.admin_queries.run(vec![claim.with(signed(span))], read_all).await
    }

    async fn conclude(
        &self,
        accepted: Vec<String>,
        failed: Vec<(String, Micros)>,
    ) -> Result<(), Failure> {
        let now = self.reports.now();
        let delete = Statement::new(DELETE).with_column(&accepted, |id| Some(id.clone()));
        let postpone = Statement::new(POSTPONE)
            .with_column(&failed, |(id, _)| Some(id.clone()))
            .with_column(&failed, |(_, wait)| signed(now + wait));
        self.admin_queries.run(vec![delete, postpone], |_| Ok(())).await
    }

    async fn trim(&self, most: usize) -> Result<Vec<Event>, Failure> {
        self.reports.list(Statement::new(TRIM).with(signed(most as u64)), read).await
    }

    async fn backlog(&self) -> Result<Backlog, Failure> {
        let read = |rows: Vec<Row>| {
            let row = rows.first().context("a count gave no row")?;
            Ok(Backlog { events: unsigned(row, "events")?, age: unsigned(row, "age")? })
        };
        self.admin_queries
            .run(vec![Statement::new(BACKLOG).with(signed(self.reports.now()))], read)
            .await
    }
}

fn read_all(rows: Vec<Row>) -> Result<Vec<Event>> {
    rows.iter().map(read).collect()
}

fn read(row: &Row) -> Result<Event> {
    let share = row.try_get::<_, Option<i64>>("share")?.map(u32::try_from).transpose()?;
    Ok(Event {
        id: row.try_get("id")?,
        at: unsigned(row, "at")?,
        share: share.map(Share),
        domain: row.try_get("domain")?,
        usage: read_usage(row)?,
        attempts: unsigned(row, "attempts")?,
    })
}
