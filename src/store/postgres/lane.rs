//! The process's one queue for the database. While a transaction is under way, the work that arrives
//! gathers into the next, so a crowd shares one commit.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::timeout,
};

use super::{
    connection::Connection,
    link::Link,
    schema,
    transactions::{Job, Transactions},
    work::Work,
};
use crate::{
    algorithm::{Kind, Terms},
    policy::BudgetKey,
    store::{Call, Cause, Item, StoreId, reply},
    time::{self, MINUTE},
};

const QUEUE: usize = 16_384;
const ITEMS_AT_ONCE: usize = 1_024;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Before work that needs a locked row is tried again, unless other work comes first.
const LOCKED_PAUSE: Duration = Duration::from_millis(2);

pub struct Lane {
    jobs: mpsc::Sender<Job>,
    link: Arc<Link>,
}

/// Serves the queue until its [`Lane`] is dropped.
pub struct Driver {
    queue: mpsc::Receiver<Job>,
    transactions: Transactions,
    link: Arc<Link>,
}

impl Lane {
    /// Work queues while the first attempt to connect lasts.
    pub fn new(link: Arc<Link>) -> (Self, Driver) {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let transactions = Transactions::new(link.clone());
        (Self { jobs, link: link.clone() }, Driver { queue, transactions, link })
    }

    pub fn submit(&self, work: Work) {
        if !self.link.is_up() {
            return work.fail(Cause::Unavailable.not_run());
        }
        let patience = match work {
            Work::Ping(_) => Duration::from_secs(86_400),
            _ => self.link.settings.timeout,
        };
        let sent =
            self.jobs.try_send(Job { work, expires: time::now() + patience, has_met_lock: false });
        if let Err(TrySendError::Full(job) | TrySendError::Closed(job)) = sent {
            job.work.fail(Cause::Overloaded.not_run());
        }
    }
}

impl Driver {
    pub async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        while !self.queue.is_closed() {
            let ended = match self.connect().await {
                Ok(connection) => {
                    self.link.set_up();
                    pause = SHORTEST_PAUSE;
                    self.serve(&connection).await
                }
                Err(error) => Err(error),
            };
            let Err(error) = ended else { return };
            self.link.set_down(&error);
            timeout(pause, self.turn_away()).await.ok();
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// The probe is a real charge, so that a missing permission or a full disk shows.
    async fn connect(&mut self) -> Result<Connection> {
        let settings = &self.link.settings;
        let mut connection = Connection::open(settings, settings.patience()).await?;
        schema::migrate(&connection, &settings.schema()).await.map_err(|fault| fault.error)?;
        self.transactions.resolve_doubt(&connection).await?;
        connection.set_lock_timeout(settings.lock_timeout());
        let terms =
            Terms::of_past_charge(Kind::FixedWindow, MINUTE, 1, u32::MAX.into()).topping_up(1);
        let probe = Item::new(StoreId::DEFAULT, BudgetKey::new(*b"penstock's probe", 0), terms);
        let work = Work::Decide(Call::single(probe), reply::channel().0);
        let job = Job { work, expires: time::now() + settings.timeout, has_met_lock: false };
        self.transactions.run(&connection, vec![job]).await?;
        Ok(connection)
    }

    async fn serve(&mut self, connection: &Connection) -> Result<()> {
        loop {
            let mut jobs = std::mem::take(&mut self.transactions.locked_out);
            let next = match jobs.is_empty() {
                true => Ok(self.queue.recv().await),
                false => timeout(LOCKED_PAUSE, self.queue.recv()).await,
            };
            match next {
                Ok(Some(first)) => self.gather(first, &mut jobs),
                Ok(None) => return Ok(()),
                Err(_) => {}
            }
            let is_new_call =
                |job: &&Job| matches!(job.work, Work::Decide(..)) && !job.has_met_lock;
            let (calls, started) = (jobs.iter().filter(is_new_call).count(), time::now());
            // A reset has a transaction of its own, so that no charge has the same moment.
            let resets: Vec<_> =
                jobs.extract_if(.., |job| matches!(job.work, Work::Forget(..))).collect();
            let ran = self.transactions.run(connection, jobs).await;
            if ran.is_err() {
                resets.into_iter().for_each(|job| job.work.fail(Cause::Unavailable.not_run()));
                return ran;
            }
            self.transactions.run(connection, resets).await?;
            self.link.metrics.batch(calls, time::now() - started);
        }
    }

    fn gather(&mut self, first: Job, jobs: &mut Vec<Job>) {
        let (mut items, mut next) = (0, Some(first));
        while let Some(job) = next {
            items += job.work.items().len().max(1);
            jobs.push(job);
            next = if items < ITEMS_AT_ONCE { self.queue.try_recv().ok() } else { None };
        }
    }

    /// For what was queued as the breaker opened.
    async fn turn_away(&mut self) -> Infallible {
        while let Some(job) = self.queue.recv().await {
            job.work.fail(Cause::Unavailable.not_run());
        }
        std::future::pending().await
    }
}

/// Nothing will answer after a panic, and the metrics must say so.
impl Drop for Driver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.link.set_down(&anyhow!("its thread has failed: restart this replica"));
        }
    }
}
