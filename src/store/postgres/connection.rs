//! One connection, and transactions on it. The statements of each step are pipelined in one round trip.

use std::{fmt::Display, time::Duration};

use anyhow::Result;
use futures_util::future::{join_all, join3};
use tokio::time::timeout;
use tokio_postgres::Row;

use super::{
    errors::{Fault, Silence},
    login::{Session, log_in},
    prepared::{self, Prepared},
    settings::PostgresSettings,
    statement::Statement,
};

/// The setting can be turned off on a running server, so each transaction pins it. Any other value is kept.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SELECT set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)";

/// The rows of each statement.
pub type Results = Vec<Vec<Row>>;

/// Dropping a connection closes it, which rolls back any open transaction.
pub struct Connection {
    pub session: Session,
    /// The settings for its transactions, each as `name = value`.
    options: Vec<String>,
    begin: String,
    /// None if each transaction may run in a different session.
    prepared: Option<Prepared>,
    step_timeout: Duration,
}

impl Connection {
    /// `step_timeout` applies to connecting, and then to each round trip.
    pub async fn open(
        settings: &PostgresSettings,
        first_host: usize,
        step_timeout: Duration,
    ) -> Result<Self> {
        let session = log_in(settings, first_host, step_timeout).await?;
        let (options, begin) = (Vec::new(), BEGIN.to_owned());
        let mut connection = Self { session, options, begin, prepared: None, step_timeout };
        connection.set("search_path", quoted(&settings.schema()));
        connection.set("jit", "off");
        connection.set("statement_timeout", milliseconds(step_timeout));
        connection
            .set("idle_in_transaction_session_timeout", milliseconds(settings.longest_silence()));
        Ok(connection)
    }

    /// A pooler may run each transaction in a different session, so each transaction sets its own options.
    fn set(&mut self, name: &str, value: impl Display) {
        self.options.push(format!("{name} = {value}"));
        self.begin += &format!("; SET LOCAL {name} = {value}");
    }

    /// Readies the connection for many short transactions that find their rows by key. A statement then fails
    /// if it waits longer than `lock_timeout` for a lock.
    pub async fn use_for_decisions(&mut self, lock_timeout: Duration) -> Result<()> {
        self.set("lock_timeout", milliseconds(lock_timeout));
        // A small table that changes often would otherwise be read in full, with all its dead rows.
        self.set("enable_seqscan", "off");
        let asking = timeout(self.step_timeout, prepared::has_own_session(&self.session.client));
        if asking.await.map_err(|_| Silence)?? {
            self.set("plan_cache_mode", "force_generic_plan");
            let script: String =
                self.options.iter().map(|option| format!("SET {option};")).collect();
            self.execute(Some(&script), &[]).await.map_err(|fault| fault.error)?;
            (self.begin, self.prepared) = (BEGIN.to_owned(), Some(Prepared::default()));
        }
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.session.client.is_closed()
    }

    /// Runs a whole transaction in one round trip.
    pub async fn transact(&self, statements: &[Statement]) -> Result<Results, Fault> {
        self.step(Some(&self.begin), statements, Some("COMMIT")).await
    }

    /// Begins a transaction, runs the statements, and leaves the transaction open.
    pub async fn begin(&self, statements: &[Statement]) -> Result<Results, Fault> {
        self.step(Some(&self.begin), statements, None).await
    }

    /// Runs `script`, which may hold many statements, and then `statements`. It adds no `BEGIN` or `COMMIT`.
    pub async fn execute(
        &self,
        script: Option<&str>,
        statements: &[Statement],
    ) -> Result<Results, Fault> {
        self.step(script, statements, None).await
    }

    pub async fn commit(&self, statements: &[Statement]) -> Result<Results, Fault> {
        self.step(None, statements, Some("COMMIT")).await
    }

    pub async fn roll_back(&self) -> Result<(), Fault> {
        self.step(Some("ROLLBACK"), &[], None).await.map(drop)
    }

    async fn step(
        &self,
        before: Option<&str>,
        statements: &[Statement],
        commit: Option<&str>,
    ) -> Result<Results, Fault> {
        let prepared = self.prepare(statements).await?;
        let queries = statements.iter().zip(&prepared).map(|(statement, prepared)| async move {
            let typed = statement.parameters();
            match prepared {
                Some(prepared) => {
                    let values: Vec<_> = typed.iter().map(|(value, _)| *value).collect();
                    self.session.client.query(prepared, &values).await
                }
                None => self.session.client.query_typed(statement.sql, &typed).await,
            }
        });
        // The client sends each query when it is first polled, and these futures are polled in order.
        let all = join3(self.run_script(before), join_all(queries), self.run_script(commit));
        let Ok((began, results, committed)) = timeout(self.step_timeout, all).await else {
            return Err(Fault { error: Silence.into(), in_doubt: commit.is_some() });
        };
        let results = began.and_then(|()| results.into_iter().collect::<Result<Results, _>>());
        // After an error from the database, `COMMIT` rolls back, so the result is not in doubt.
        let results = results.map_err(|error| Fault {
            in_doubt: commit.is_some() && error.as_db_error().is_none(),
            error: error.into(),
        })?;
        committed.map(|()| results).map_err(|error| Fault { error: error.into(), in_doubt: true })
    }

    /// Returns the prepared form of each statement that can have one. An error ends any open transaction.
    async fn prepare(
        &self,
        statements: &[Statement],
    ) -> Result<Vec<Option<tokio_postgres::Statement>>> {
        let Some(prepared) = &self.prepared else { return Ok(vec![None; statements.len()]) };
        let preparing = async {
            let all = prepared.forms_of(&self.session.client, statements).await;
            if all.is_err() {
                self.session.client.batch_execute("ROLLBACK").await?;
            }
            all
        };
        Ok(timeout(self.step_timeout, preparing).await.map_err(|_| Silence)??)
    }

    async fn run_script(&self, script: Option<&str>) -> Result<(), tokio_postgres::Error> {
        match script {
            Some(script) => self.session.client.batch_execute(script).await,
            None => Ok(()),
        }
    }
}

fn milliseconds(span: Duration) -> u128 {
    span.as_millis().clamp(1, i32::MAX as u128)
}

pub fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
