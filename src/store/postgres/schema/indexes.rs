//! Adds indexes to the tables of release 0.2, which may be large and in use.
//!
//! A migration would block all writes while it ran, and could exceed its connection's timeout. So these
//! indexes are built concurrently, on a connection of their own. Until they are ready, reports are slower.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};
use tokio_postgres::Row;

use crate::store::{
    Failure,
    postgres::{
        connection::{Connection, quoted},
        database::Database,
        errors::{self, Silence},
        queries::AdminQueries,
        statement::Statement,
    },
};

/// The server continues a build that takes longer than this, and a later attempt finds it done.
const LONGEST_WAIT: Duration = Duration::from_secs(3_600);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// `ledger/groups.rs` explains these columns.
const BY_DOMAIN: &str = "hashtextextended(domain, 0), hashtextextended(name, 0), \
    SCHEMA.span_class(ends - starts), (ends + 0), key";

const INDEXES: [Index; 3] = [
    Index {
        name: "budgets_by_domain",
        table: "budgets",
        columns: BY_DOMAIN,
        condition: "WHERE label <> 0",
    },
    Index {
        name: "ended_windows_by_domain",
        table: "ended_windows",
        columns: BY_DOMAIN,
        condition: "",
    },
    Index {
        name: "budgets_by_override",
        table: "budgets",
        columns: "override",
        condition: "WHERE override IS NOT NULL",
    },
];

const LOOK: &str = "\
    SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass($1) AND indisvalid) AS is_ready,
        EXISTS (SELECT FROM pg_stat_progress_create_index
            WHERE datname = current_database() AND relid = to_regclass($2)) AS is_being_built";

struct Index {
    name: &'static str,
    table: &'static str,
    columns: &'static str,
    condition: &'static str,
}

impl Index {
    fn create(&self, manner: &str, schema: &str) -> String {
        let (Self { name, table, columns, condition }, schema) = (self, quoted(schema));
        let columns = columns.replace("SCHEMA", &schema);
        format!("CREATE INDEX {manner} {name} ON {schema}.{table} ({columns}) {condition};")
    }
}

/// Returns SQL that creates the indexes at once, for the transaction that has just created the tables.
pub fn on_empty_tables(schema: &str) -> String {
    INDEXES.iter().map(|index| index.create("", schema)).collect()
}

/// Builds the missing indexes. Returns when all are ready, whichever replica has built them.
pub async fn build(queries: Arc<AdminQueries>) {
    let database = &queries.database;
    for index in &INDEXES {
        let mut pause = SHORTEST_PAUSE;
        loop {
            // The pause is random, because a build fails if two replicas start it at the same time.
            sleep(pause.mul_f64(1.0 + fastrand::f64())).await;
            if database.connections() == 0 || !database.is_up() {
                continue;
            }
            match look(&queries, index).await {
                Ok(Progress::Ready) => break,
                Ok(Progress::Missing) => {
                    if let Err(error) = build_one(database, index).await {
                        let (postgres, error) = (&database.settings.url, errors::describe(&error));
                        tracing::warn!(store = database.metrics.name, %postgres, error, "cannot build an index for usage reports yet");
                    }
                }
                Ok(Progress::BeingBuilt) | Err(_) => {}
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

enum Progress {
    Missing,
    BeingBuilt,
    Ready,
}

async fn look(queries: &Arc<AdminQueries>, index: &Index) -> Result<Progress, Failure> {
    let look = Statement::new(LOOK).with(index.name.to_owned()).with(index.table.to_owned());
    let read = |rows: Vec<Row>| {
        let row = rows.first().context("the catalog has given no row")?;
        Ok(match (row.try_get("is_ready")?, row.try_get("is_being_built")?) {
            (true, _) => Progress::Ready,
            (false, true) => Progress::BeingBuilt,
            (false, false) => Progress::Missing,
        })
    };
    queries.run(vec![look], read).await
}

async fn build_one(database: &Database, index: &Index) -> Result<()> {
    let settings = &database.settings;
    let opening =
        timeout(settings.step_timeout(), Connection::open(settings, database.host(), LONGEST_WAIT));
    let connection = opening.await.map_err(|_| Silence)??;
    tracing::info!(postgres = %settings.url, index = index.name, "building an index for usage reports");
    // Each statement runs outside a transaction. An interrupted build leaves an invalid index to drop.
    for sql in [
        "SET statement_timeout = 0; SET lock_timeout = 0".to_owned(),
        format!("DROP INDEX CONCURRENTLY IF EXISTS {}.{}", quoted(&settings.schema()), index.name),
        index.create("CONCURRENTLY", &settings.schema()),
        "RESET statement_timeout; RESET lock_timeout".to_owned(),
    ] {
        connection.execute(Some(&sql), &[]).await.map_err(|fault| fault.error)?;
    }
    Ok(())
}
