//! Connects to the database for the batcher, and runs each batch as one transaction, so that its calls
//! share one commit.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use futures_util::FutureExt;
use tokio::time::sleep;

use super::{
    connection::Connection,
    database::Database,
    errors::{self, TablesInUse},
    schema,
    transactions::{
        Transactions,
        work::{Request, Work},
    },
};
use crate::{
    algorithm::{Kind, Params},
    policy::BudgetKey,
    store::{
        batcher::{Client, Request as _, Wakeup, reply_channel},
        call::{Call, Item, failure::Cause, place::StoreId},
    },
    time::{self, MINUTE},
};

/// How long a request that needs a locked row waits for its next try, unless another request comes first.
const LOCKED_PAUSE: Duration = Duration::from_millis(2);
/// The pause after an upgrade has found the tables in use. Each try holds up the other replicas' decisions briefly.
const UPGRADE_PAUSE: Duration = Duration::from_secs(2);

pub struct DatabaseClient {
    database: Arc<Database>,
    transactions: Transactions,
    batch: Vec<Request>,
    /// The host after the one last used. That one has failed if a new connection is needed, and if it has been
    /// replaced it may still take logins, so it is tried last.
    first_host: usize,
    found_tables_in_use: bool,
}

impl DatabaseClient {
    pub fn new(database: Arc<Database>) -> Self {
        Self {
            transactions: Transactions::new(database.clone()),
            database,
            batch: Vec::new(),
            first_host: 0,
            found_tables_in_use: false,
        }
    }
}

impl Client for DatabaseClient {
    type Request = Request;
    type Connection = Connection;

    const QUEUE_LENGTH: usize = 16_384;
    const BATCH_WEIGHT: usize = 1_024;
    const RECONNECT_PAUSE: RangeInclusive<Duration> =
        Duration::from_millis(25)..=Duration::from_millis(500);

    /// Probes with a real charge, which reveals a missing permission or a full disk.
    async fn connect(&mut self) -> Result<Connection> {
        if self.found_tables_in_use {
            sleep(UPGRADE_PAUSE).await;
        }
        let settings = &self.database.settings;
        let mut connection =
            Connection::open(settings, self.first_host, settings.step_timeout()).await?;
        self.first_host = connection.session.host + 1;
        self.database.set_host(connection.session.host);
        if let Some(error) = connection.session.why_no_tls.as_ref().map(errors::describe) {
            let store = self.database.metrics.name;
            tracing::warn!(
                store,
                error,
                "TLS has failed, so PostgreSQL is used without it, as sslmode=prefer allows"
            );
        }
        // A request to reconnect that was made before now is about the last connection.
        self.database.reconnect.notified().now_or_never();
        schema::migrate(&connection, &settings.schema()).await.map_err(|fault| fault.error)?;
        schema::check_privileges(&connection).await?;
        self.transactions.resolve_doubt(&connection).await?;
        connection.use_for_decisions(settings.lock_timeout()).await?;
        let params = Params::of_past_charge(Kind::SIMPLEST, MINUTE, 1, u32::MAX.into());
        let key = BudgetKey::new(*b"penstock's probe", 0);
        let probe = Call::single(Item::new(StoreId::DEFAULT, key, params.as_extra_charge(1)));
        let (reply, answer) = reply_channel();
        let request = Request::new(Work::Decide(probe, reply), settings.timeout);
        self.transactions.run(&connection, vec![request]).await?;
        let failure = answer.now_or_never().and_then(Result::err);
        let is_refused = failure.is_some_and(|failure| failure.cause == Cause::Unreadable);
        ensure!(!is_refused, "the database has refused a trial charge");
        Ok(connection)
    }

    fn add(&mut self, _: &mut Connection, request: Request) -> usize {
        let weight = request.work.items().len().max(1);
        self.batch.push(request);
        weight
    }

    async fn send(&mut self, connection: &mut Connection) -> Result<()> {
        let new_calls = self.batch.iter().filter(|request| request.call().is_some()).count();
        let (mut requests, started) =
            (std::mem::take(&mut self.transactions.locked_out), time::now());
        requests.append(&mut self.batch);
        // Resets have a transaction of their own, so that no charge has the same time as one.
        let resets: Vec<_> =
            requests.extract_if(.., |request| matches!(request.work, Work::Reset(..))).collect();
        if let Err(error) = self.transactions.run(connection, requests).await {
            resets.into_iter().for_each(|request| request.fail(Cause::Unavailable.not_run()));
            return Err(error);
        }
        self.transactions.run(connection, resets).await?;
        self.database.metrics.batch(new_calls, time::now() - started);
        Ok(())
    }

    async fn idle(&mut self, _: &mut Connection) -> Wakeup {
        tokio::select! {
            () = self.database.reconnect.notified() => Wakeup::Closed,
            () = sleep(LOCKED_PAUSE), if !self.transactions.locked_out.is_empty() => Wakeup::WorkIsDue,
        }
    }

    fn note_outage(&mut self, error: &anyhow::Error) -> bool {
        self.found_tables_in_use = error.is::<TablesInUse>();
        self.database.note_outage(error);
        true
    }

    fn note_connected(&mut self) {
        self.found_tables_in_use = false;
        self.database.note_connected();
    }
}

/// After a panic nothing will answer requests, so this opens the breaker and reports an outage.
impl Drop for DatabaseClient {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.database.breaker.open();
            self.database.note_outage(&anyhow!("its thread has failed: restart this replica"));
        }
    }
}
