//! Runs admin queries one at a time on a separate connection, so that they delay no decision.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    runtime::Handle,
    sync::{Mutex, Semaphore},
};
use tokio_postgres::Row;

use super::{
    connection::Connection, database::Database, errors::Fault, schema, settings::PostgresSettings,
    statement::Statement,
};
use crate::store::{Cause, Failure};

const MOST_WAITING: usize = 64;

pub struct AdminQueries {
    pub database: Arc<Database>,
    /// The runtime of the store's thread, which runs the connection whichever thread makes the query.
    runtime: Handle,
    step_timeout: Duration,
    /// Set if these queries use a different schema from the decisions: see [`Self::in_live_schema`].
    live_settings: Option<PostgresSettings>,
    /// The open connection, with the value of [`Database::connections`] when it was opened.
    connection: Arc<Mutex<Option<(Connection, u64)>>>,
    queue_slots: Semaphore,
}

impl AdminQueries {
    pub fn new(database: Arc<Database>, runtime: Handle, step_timeout: Duration) -> Arc<Self> {
        Arc::new(Self::in_own_schema(database, runtime, step_timeout))
    }

    /// Returns queries that use the live replicas' schema. That is a different schema only under `--shadow`.
    pub fn in_live_schema(self: &Arc<Self>) -> Arc<Self> {
        let settings = &self.database.settings;
        if !settings.is_shadow {
            return self.clone();
        }
        let queries =
            Self::in_own_schema(self.database.clone(), self.runtime.clone(), self.step_timeout);
        Arc::new(Self {
            live_settings: Some(PostgresSettings { is_shadow: false, ..settings.clone() }),
            ..queries
        })
    }

    fn in_own_schema(database: Arc<Database>, runtime: Handle, step_timeout: Duration) -> Self {
        Self {
            live_settings: None,
            database,
            runtime,
            step_timeout,
            connection: Arc::default(),
            queue_slots: Semaphore::new(MOST_WAITING),
        }
    }

    /// Runs the statements in one transaction, and returns the result of `read` on the last one's rows.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        statements: Vec<Statement>,
        read: impl FnOnce(Vec<Row>) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let _slot = self.queue_slots.try_acquire().map_err(|_| Cause::Overloaded.not_run())?;
        // The lock is awaited before spawning, so that a caller who gives up leaves nothing in the queue.
        let (mut connection, queries) = (self.connection.clone().lock_owned().await, self.clone());
        let running = self.runtime.spawn(async move {
            if !queries.database.is_up() {
                return Err(Cause::Unavailable.not_run());
            }
            let rows = queries.transact(&mut connection, &statements).await;
            let read =
                rows.and_then(|rows| read(rows).map_err(|error| Fault { error, in_doubt: true }));
            read.inspect_err(|fault| queries.database.warn(&fault.error))
                .map_err(|fault| fault.failure())
        });
        running.await.unwrap_or(Err(Cause::Unavailable.in_doubt()))
    }

    async fn transact(
        &self,
        kept: &mut Option<(Connection, u64)>,
        statements: &[Statement],
    ) -> Result<Vec<Row>, Fault> {
        let number = self.database.connections();
        // If the connection for decisions has been reopened, this one may lead to a server that is gone.
        let connection =
            match kept.take().filter(|(open, made)| !open.is_closed() && *made == number) {
                Some((connection, _)) => connection,
                None => self.connect().await?,
            };
        let rows = connection.transact(statements).await?.pop().unwrap_or_default();
        *kept = Some((connection, number));
        Ok(rows)
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        let settings = self.live_settings.as_ref().unwrap_or(&self.database.settings);
        let connection =
            Connection::open(settings, self.database.host(), self.step_timeout).await?;
        if self.live_settings.is_some() {
            schema::migrate(&connection, &settings.schema()).await?;
        }
        Ok(connection)
    }
}
