//! Stores the replicas' summaries. Their table is outside the versioned schema, so that earlier releases can
//! share the database. It is unlogged, since a summary is stale long before a crashed server is back.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    store::{
        Failure, MAX_SUMMARIES, SummaryStore,
        postgres::{
            queries::AdminQueries,
            statement::{Statement, signed},
        },
    },
    time::Micros,
};

/// Checks for the table first, since `IF NOT EXISTS` needs the CREATE privilege even if the table exists.
const MAKE_TABLE: &str = "\
    DO $$ BEGIN IF to_regclass('summaries') IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('penstock ' || current_schema()));
        CREATE UNLOGGED TABLE IF NOT EXISTS summaries (
            id bigint PRIMARY KEY, lapses bigint NOT NULL, contents bytea NOT NULL);
    END IF; END $$";

const PUBLISH: &str = "\
    WITH lapsed AS (
        DELETE FROM summaries WHERE id IN
            (SELECT id FROM summaries WHERE lapses <= $4 AND id <> $1 FOR UPDATE SKIP LOCKED))
    INSERT INTO summaries VALUES ($1, $2, $3)
    ON CONFLICT (id) DO UPDATE SET lapses = excluded.lapses, contents = excluded.contents";

const READ: &str = "SELECT contents FROM summaries WHERE lapses > $1 ORDER BY lapses DESC LIMIT $2";

pub struct Summaries(pub Arc<AdminQueries>);

impl Summaries {
    async fn run(&self, statement: Statement) -> Result<Vec<Vec<u8>>, Failure> {
        let statements = vec![Statement::new(MAKE_TABLE), statement];
        self.0.run(statements, |rows| rows.iter().map(|row| Ok(row.try_get(0)?)).collect()).await
    }
}

#[async_trait]
impl SummaryStore for Summaries {
    async fn publish(
        &self,
        replica: u64,
        contents: Vec<u8>,
        lifetime: Micros,
    ) -> Result<(), Failure> {
        let now = self.0.database.now();
        let row = Statement::new(PUBLISH).with(replica as i64).with(signed(now + lifetime));
        self.run(row.with(contents).with(signed(now))).await.map(drop)
    }

    async fn withdraw(&self, replica: u64) -> Result<(), Failure> {
        let delete = Statement::new("DELETE FROM summaries WHERE id = $1").with(replica as i64);
        self.run(delete).await.map(drop)
    }

    async fn read_all(&self) -> Result<Vec<Vec<u8>>, Failure> {
        self.run(
            Statement::new(READ).with(signed(self.0.database.now())).with(MAX_SUMMARIES as i64),
        )
        .await
    }
}
