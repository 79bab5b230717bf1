//! A connection for work that no decision waits for, one transaction at a time.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    runtime::Handle,
    sync::{Mutex, Semaphore},
};
use tokio_postgres::Row;

use super::{
    connection::Connection,
    database::Database,
    errors::{self, Fault},
    schema,
    settings::PostgresSettings,
    statement::Statement,
};
use crate::{
    store::{Cause, Failure},
    telemetry::LogCap,
};

const MOST_WAITING: usize = 64;

pub struct AdminQueries {
    pub database: Arc<Database>,
    /// The store's own thread, where the connection lives whichever thread asks.
    runtime: Handle,
    step_timeout: Duration,
    /// Set if it works in another schema than the lane.
    elsewhere: Option<PostgresSettings>,
    /// With the number of the lane's connection that it was made under.
    connection: Arc<Mutex<Option<(Connection, u64)>>>,
    places: Semaphore,
    log_cap: LogCap,
}

impl AdminQueries {
    pub fn new(database: Arc<Database>, runtime: Handle, step_timeout: Duration) -> Arc<Self> {
        Arc::new(Self::in_own_schema(database, runtime, step_timeout))
    }

    /// The same for the schema of the live replicas, which under `--shadow` is another.
    pub fn in_live_schema(self: &Arc<Self>) -> Arc<Self> {
        let settings = &self.database.settings;
        if !settings.is_shadow {
            return self.clone();
        }
        let own =
            Self::in_own_schema(self.database.clone(), self.runtime.clone(), self.step_timeout);
        Arc::new(Self {
            elsewhere: Some(PostgresSettings { is_shadow: false, ..settings.clone() }),
            ..own
        })
    }

    fn in_own_schema(database: Arc<Database>, runtime: Handle, step_timeout: Duration) -> Self {
        Self {
            elsewhere: None,
            database,
            runtime,
            step_timeout,
            connection: Arc::default(),
            places: Semaphore::new(MOST_WAITING),
            log_cap: LogCap::default(),
        }
    }

    /// Gives what `read` makes of the last statement's rows.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        statements: Vec<Statement>,
        read: impl FnOnce(Vec<Row>) -> Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let _place = self.places.try_acquire().map_err(|_| Cause::Overloaded.not_run())?;
        // The caller does the waiting, so that one who gives up leaves nothing in the queue.
        let (mut connection, own) = (self.connection.clone().lock_owned().await, self.clone());
        let running = self.runtime.spawn(async move {
            if !own.database.is_up() {
                return Err(Cause::Unavailable.not_run());
            }
            let rows = own.transact(&mut connection, &statements).await;
            let read =
                rows.and_then(|rows| read(rows).map_err(|error| Fault { error, in_doubt: true }));
            read.inspect_err(|fault| own.warn(&fault.error)).map_err(|fault| fault.failure())
        });
        running.await.unwrap_or(Err(Cause::Unavailable.in_doubt()))
    }

    async fn transact(
        &self,
        kept: &mut Option<(Connection, u64)>,
        statements: &[Statement],
    ) -> Result<Vec<Row>, Fault> {
        let number = self.database.connections();
        // If the lane has had to connect again, this connection may be to a server that is gone.
        let connection = match kept.take().filter(|(own, made)| !own.is_closed() && *made == number)
        {
            Some((connection, _)) => connection,
            None => self.connect().await?,
        };
        let rows = connection.transact(statements).await?.pop().unwrap_or_default();
        *kept = Some((connection, number));
        Ok(rows)
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        let settings = self.elsewhere.as_ref().unwrap_or(&self.database.settings);
        let connection = Connection::open(settings, self.step_timeout).await?;
        if self.elsewhere.is_some() {
            schema::migrate(&connection, &settings.schema()).await?;
        }
        Ok(connection)
    }

    fn warn(&self, error: &anyhow::Error) {
        if let Some(suppressed) = self.log_cap.admit(1, self.database.now()) {
            let (postgres, error) = (&self.database.settings.url, errors::describe(error));
            tracing::warn!(%postgres, error, suppressed, "PostgreSQL has failed a statement");
        }
    }
}
