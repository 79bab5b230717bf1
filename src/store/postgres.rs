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
mod ended_windows;
mod errands;
mod errors;
mod groups;
mod indexes;
mod lane;
mod ledger;
mod link;
mod locks;
mod overrides;
mod records;
mod round;
mod schema;
mod settings;
mod statement;
mod summaries;
mod sweep;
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
    errands::Errands,
    lane::Lane,
    ledger::Reports,
    link::Link,
    overrides::Overrides,
    statement::{Statement, unsigned},
    summaries::Summaries,
    work::Work,
};
use super::{
    Answer, Backend, Call, Cause, EarlierReservation, Failure, Item, Ledger, Needs, OverrideStore,
    Store, SummaryStore, Verdict,
    reply::{self, Reply},
};
use crate::{
    policy::{BudgetKey, Limit},
    telemetry::StoreMetrics,
    time::{Instant, Micros},
};

const REPORT_PATIENCE: Duration = Duration::from_secs(30);

pub struct PostgresStore {
    link: Arc<Link>,
    lane: Lane,
    quick: Arc<Errands>,
    census: Census,
    overrides: Overrides,
    summaries: Summaries,
    reports: Reports,
}

impl PostgresStore {
    /// Its thread ends when it is dropped.
    pub fn new(settings: PostgresSettings, metrics: StoreMetrics) -> anyhow::Result<Arc<Self>> {
        settings.check()?;
        let (patience, link) = (settings.patience(), Arc::new(Link::new(settings, metrics)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let errands = |patience| Errands::new(link.clone(), runtime.handle().clone(), patience);
        let (quick, slow) = (errands(patience), errands(patience.max(REPORT_PATIENCE)));
        let (lane, driver) = Lane::new(link.clone());
        runtime.spawn(sweep::sweep_for_ever(slow.clone()));
        runtime.spawn(indexes::build(slow.clone()));
        thread::Builder::new()
            .name("postgres".into())
            .spawn(move || runtime.block_on(driver.run()))?;
        let (census, summaries) = (Census::new(quick.clone()), Summaries(quick.clone()));
        Ok(Arc::new(Self {
            link,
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
    pub async fn sweep(&self) {
        sweep::sweep(&self.reports.0).await.unwrap();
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

    fn expect(&self, _: Needs) {}

    fn is_refusing(&self) -> bool {
        self.link.is_refusing()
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

    async fn forget(&self, item: &Item) -> Result<(), Failure> {
        self.ask(|reply| Work::Forget(item.clone().into(), reply)).await
    }

    fn name_of(&self, _: &Item) -> Option<String> {
        None
    }

    fn now(&self) -> Micros {
        self.link.now()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(self.link.settings.timeout)
    }

    fn can_reach(&self, _: &Item) -> bool {
        self.link.is_up()
    }

    fn why_late(&self, _: &Item, asked_at: Instant) -> Cause {
        self.link.why_late(asked_at)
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
    ) -> Result<Option<EarlierReservation>, Failure> {
        let find = Statement::new(
            "SELECT since, ends - since AS hold, contents FROM reservations WHERE key = $1",
        );
        let read = |row: &Row| {
            Ok(EarlierReservation {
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
