//! The store in PostgreSQL, for budgets that must not be lost.
//!
//! All threads share it, and it has a thread of its own with three connections: the lane, for decisions
//! and reservations; one for overrides, heartbeats and summaries; and one for reports and sweeps, which are slow.

mod budgets;
mod census;
mod charge_listing;
mod charge_rows;
mod commits;
mod connection;
mod database;
mod ended_windows;
mod errors;
mod expiry;
mod groups;
mod indexes;
mod lane;
mod ledger;
mod locks;
mod overrides;
mod queries;
mod records;
mod round;
mod schema;
mod settings;
mod statement;
mod summaries;
mod transactions;
mod usage;
mod window;
mod work;

#[cfg(test)]
mod cost_tests;

use std::{sync::Arc, thread, time::Duration};

use async_trait::async_trait;
use tokio_postgres::Row;

pub use self::settings::{PostgresSettings, PostgresUrl};
use self::{
    census::Census,
    database::Database,
    lane::Lane,
    ledger::Reports,
    overrides::Overrides,
    queries::AdminQueries,
    statement::{Statement, unsigned},
    summaries::Summaries,
    work::Work,
};
use super::{
    Answer, Backend, Call, Cause, Failure, Item, Ledger, LegacyReservation, OverrideStore,
    PolicyNeeds, Store, SummaryStore, Verdict,
    reply::{self, Reply},
};
use crate::{
    policy::{BudgetKey, Limit},
    telemetry::StoreMetrics,
    time::{Instant, Micros},
};

const REPORT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct PostgresStore {
    database: Arc<Database>,
    lane: Lane,
    quick: Arc<AdminQueries>,
    census: Census,
    overrides: Overrides,
    summaries: Summaries,
    reports: Reports,
}

impl PostgresStore {
    /// Its thread ends when it is dropped.
    pub fn new(settings: PostgresSettings, metrics: StoreMetrics) -> anyhow::Result<Arc<Self>> {
        settings.check()?;
        let (step_timeout, database) =
            (settings.step_timeout(), Arc::new(Database::new(settings, metrics)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let queries = |step_timeout| {
            AdminQueries::new(database.clone(), runtime.handle().clone(), step_timeout)
        };
        let (quick, slow) = (queries(step_timeout), queries(step_timeout.max(REPORT_TIMEOUT)));
        let (lane, driver) = Lane::new(database.clone());
        runtime.spawn(expiry::remove_expired_for_ever(slow.clone()));
        runtime.spawn(indexes::build(slow.clone()));
        thread::Builder::new()
            .name("postgres".into())
            .spawn(move || runtime.block_on(driver.run()))?;
        let (census, summaries) = (Census::new(quick.clone()), Summaries(quick.clone()));
        Ok(Arc::new(Self {
            database,
            lane,
            census,
            summaries,
            overrides: Overrides(quick.in_live_schema()),
            quick,
            reports: Reports(slow),
        }))
    }

    fn ask<T: Send + 'static>(&self, work: impl FnOnce(Reply<T>) -> Work) -> Answer<T> {
        let (reply, answer) = reply::channel();
        self.lane.submit(work(reply));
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

    fn objection(&self, limit: &Limit) -> Option<&'static str> {
        let is_large = limit.rate.algorithm.kind().is_large();
        let of_block = limit.block.as_ref().map(|_| "PostgreSQL holds no `block`");
        let of_pool = limit.pool.as_ref().map(|_| "PostgreSQL holds neither `fair` nor `adaptive`");
        is_large
            .then_some("PostgreSQL holds fixed windows, sliding counters and buckets")
            .or(of_block)
            .or(of_pool)
    }

    fn ledger(&self) -> Option<&dyn Ledger> {
        Some(&self.reports)
    }

    fn expect(&self, _: PolicyNeeds) {}

    fn is_misconfigured(&self) -> bool {
        self.database.is_misconfigured()
    }

    async fn start(self: Arc<Self>) {
        self.flush().await;
    }

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        self.flush().await;
        self
    }
}

#[async_trait]
impl Store for PostgresStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        self.ask(|reply| Work::Decide(call.clone(), reply))
    }

    fn partition_of(&self, _: &Item) -> u64 {
        0
    }

    fn record_partition(&self, _: BudgetKey) -> u8 {
        0
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        self.ask(|reply| Work::Reset(item.clone().into(), reply)).await
    }

    fn name_of(&self, _: &Item) -> Option<String> {
        None
    }

    fn now(&self) -> Micros {
        self.database.now()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(self.database.settings.timeout)
    }

    fn can_reach(&self, _: &Item) -> bool {
        self.database.is_up()
    }

    fn timeout_cause(&self, _: &Item, asked_at: Instant) -> Cause {
        self.database.timeout_cause(asked_at)
    }

    /// It goes through the lane too, so that an idle replica knows of an outage.
    async fn heartbeat(&self) -> Result<u64, Failure> {
        self.ask(Work::Ping).await?;
        self.census.beat().await
    }

    async fn has_lost_data(&self) -> bool {
        self.census.take_loss()
    }

    async fn leave(&self) {
        self.census.leave().await;
    }

    async fn flush(&self) {
        self.ask(Work::Ping).await.ok();
    }

    async fn earlier_reservation(
        &self,
        key: [u8; 16],
    ) -> Result<Option<LegacyReservation>, Failure> {
        let find = Statement::new(
            "SELECT since, ends - since AS hold, contents FROM reservations WHERE key = $1",
        );
        let read = |row: &Row| {
            Ok(LegacyReservation {
                renewed_at: unsigned(row, "since")?,
                hold: unsigned(row, "hold")?,
                contents: row.try_get("contents")?,
            })
        };
        self.quick
            .run(vec![find.with(key.to_vec())], move |rows| rows.first().map(read).transpose())
            .await
    }

    async fn remove_earlier_reservation(&self, key: [u8; 16]) -> Result<(), Failure> {
        let delete = Statement::new("DELETE FROM reservations WHERE key = $1");
        self.quick.run(vec![delete.with(key.to_vec())], |_| Ok(())).await
    }

    fn overrides(&self) -> &dyn OverrideStore {
        &self.overrides
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        Some(&self.summaries)
    }
}
