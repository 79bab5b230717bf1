//! The store in PostgreSQL, for budgets that must not be lost.
//!
//! All threads share one store. It runs on its own thread, with three connections: one for decisions, one for
//! overrides, heartbeats and summaries, and one for reports and expiry, which are slow.

mod client;
mod connection;
mod database;
mod errors;
mod expiry;
mod ledger;
mod login;
mod prepared;
pub mod queries;
mod replicas;
mod schema;
mod settings;
pub mod statement;
mod transactions;

use std::{sync::Arc, thread, time::Duration};

use async_trait::async_trait;

use self::{
    client::DatabaseClient,
    database::Database,
    ledger::Reports,
    queries::AdminQueries,
    replicas::{Replicas, summaries::Summaries},
    schema::indexes,
    transactions::work::Request,
};
pub use self::{
    ledger::read_usage,
    settings::{ConnectionString, PostgresSettings},
    transactions::{Key, WindowChange, WindowId, work::Work},
};
use super::{
    Answer, Backend, Call, Failure, Heartbeat, Item, Ledger, Remote, Store, SummaryStore, Verdict,
    batcher::{Batcher, Breaker, Reply, reply_channel},
};
use crate::{
    features::{
        credit::CreditStore,
        notify::EventQueue,
        overrides::{OverrideStore, postgres::PostgresOverrides},
        reservations::LegacyReservations,
    },
    telemetry::StoreMetrics,
    time::Micros,
};

const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_LIFE: Duration = Duration::from_secs(86_400);

pub struct PostgresStore {
    database: Arc<Database>,
    batcher: Batcher<Request>,
    pub admin_queries: Arc<AdminQueries>,
    replicas: Replicas,
    overrides: PostgresOverrides,
    summaries: Summaries,
    pub reports: Reports,
}

impl PostgresStore {
    /// Starts the store's thread, which ends when the store is dropped.
    pub fn new(settings: PostgresSettings, metrics: StoreMetrics) -> anyhow::Result<Arc<Self>> {
        settings.check()?;
        let (step_timeout, database) =
            (settings.step_timeout(), Arc::new(Database::new(settings, metrics)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let queries = |step_timeout| {
            AdminQueries::new(database.clone(), runtime.handle().clone(), step_timeout)
        };
        let (admin_queries, slow_queries) =
            (queries(step_timeout), queries(step_timeout.max(REPORT_TIMEOUT)));
        let client = DatabaseClient::new(database.clone());
        let (batcher, connection_task) = Batcher::new(client, database.breaker.clone());
        runtime.spawn(expiry::remove_expired_for_ever(slow_queries.clone()));
        runtime.spawn(indexes::build(slow_queries.clone()));
        thread::Builder::new()
            .name("postgres".into())
            .spawn(move || runtime.block_on(connection_task))?;
        let (replicas, summaries) =
            (Replicas::new(admin_queries.clone()), Summaries(admin_queries.clone()));
        Ok(Arc::new(Self {
            database,
            batcher,
            replicas,
            summaries,
            overrides: PostgresOverrides(admin_queries.in_live_schema()),
            admin_queries,
            reports: Reports(slow_queries),
        }))
    }

    pub fn ask<T: Send + 'static>(&self, work: impl FnOnce(Reply<T>) -> Work) -> Answer<T> {
        let (reply, answer) = reply_channel();
        let work = work(reply);
        // A ping must wait until every earlier request has been tried, so it gets a much longer deadline.
        let life =
            if matches!(work, Work::Ping(_)) { PING_LIFE } else { self.database.settings.timeout };
        self.batcher.submit(Request::new(work, life));
        Box::pin(answer)
    }

    #[cfg(test)]
    pub async fn remove_expired(&self) {
        expiry::remove_expired(&self.reports.0).await.unwrap();
    }
}

#[async_trait]
impl Backend for PostgresStore {
    fn kind(&self) -> &'static str {
        "postgres"
    }

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        self.flush().await;
        self
    }

    async fn start(self: Arc<Self>) {
        self.flush().await;
    }

    fn ledger(&self) -> Option<&dyn Ledger> {
        Some(&self.reports)
    }

    fn credit(&self) -> Option<&dyn CreditStore> {
        Some(self)
    }

    fn events(&self) -> Option<&dyn EventQueue> {
        Some(self)
    }

    fn is_misconfigured(&self) -> bool {
        self.database.is_misconfigured()
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        self.ask(|reply| Work::Decide(call.clone(), reply))
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.ask(|reply| Work::Reset(item.clone().into(), reply)).await
    }

    fn now(&self) -> Micros {
        self.database.now()
    }

    fn overrides(&self) -> &dyn OverrideStore {
        &self.overrides
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }
}

#[async_trait]
impl Remote for PostgresStore {
    fn timeout(&self) -> Duration {
        self.database.settings.timeout
    }

    fn breaker(&self, _: &Item) -> Option<Arc<Breaker>> {
        Some(self.batcher.breaker().clone())
    }

    async fn flush(&self) {
        self.ask(Work::Ping).await.ok();
    }

    /// This also pings the connection for decisions, so that an idle replica notices an outage.
    async fn heartbeat(&self) -> Heartbeat {
        let heartbeat = async {
            self.ask(Work::Ping).await?;
            self.replicas.heartbeat().await
        };
        heartbeat.await.unwrap_or_default()
    }

    async fn leave(&self) {
        self.replicas.leave().await;
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        Some(&self.summaries)
    }

    fn legacy_reservations(&self) -> Option<&dyn LegacyReservations> {
        Some(self)
    }
}
