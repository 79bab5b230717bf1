//! The process's one queue for the database. While a transaction is under way, the work that arrives
//! gathers into the next, so a crowd shares one commit.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::timeout,
};

use super::{connection::Connection, link::Link, round, schema, work::Work};
use crate::{
    algorithm::{Kind, Terms},
    policy::BudgetKey,
    store::{Call, Cause, Item, StoreId, reply},
    time::{self, Instant, MINUTE},
};

const QUEUE: usize = 16_384;
const ITEMS_AT_ONCE: usize = 1_024;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

struct Job {
    work: Work,
    /// After this it is not sent.
    expires: Instant,
}

pub struct Lane {
    jobs: mpsc::Sender<Job>,
    link: Arc<Link>,
}

/// Serves the queue until its [`Lane`] is dropped.
pub struct Driver {
    queue: mpsc::Receiver<Job>,
    link: Arc<Link>,
}

impl Lane {
    /// Work queues while the first attempt to connect lasts.
    pub fn new(link: Arc<Link>) -> (Self, Driver) {
        let (jobs, queue) = mpsc::channel(QUEUE);
        (Self { jobs, link: link.clone() }, Driver { queue, link })
    }

    pub fn submit(&self, work: Work) {
        if !self.link.is_up() {
            return work.fail(Cause::Unavailable.not_run());
        }
        let patience = match work {
            Work::Ping(_) => Duration::from_secs(86_400),
            _ => self.link.settings.timeout,
        };
        let sent = self.jobs.try_send(Job { work, expires: time::now() + patience });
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
    async fn connect(&self) -> Result<Connection> {
        let settings = &self.link.settings;
        let connection = Connection::open(settings, settings.patience()).await?;
        schema::migrate(&connection, &settings.schema).await.map_err(|fault| fault.error)?;
        let terms =
            Terms::of_past_charge(Kind::FixedWindow, MINUTE, 1, u32::MAX.into()).topping_up(1);
        let probe = Item::new(StoreId::DEFAULT, BudgetKey::new(*b"penstock's probe", 0), terms);
        round::run(
            &connection,
            &self.link,
            vec![Work::Decide(Call::single(probe), reply::channel().0)],
        )
        .await?;
        Ok(connection)
    }

    async fn serve(&mut self, connection: &Connection) -> Result<()> {
        while let Some(first) = self.queue.recv().await {
            let (work, started) = (self.gather(first), time::now());
            let calls = work.iter().filter(|work| matches!(work, Work::Decide(..))).count();
            if !work.is_empty() {
                round::run(connection, &self.link, work).await?;
                self.link.metrics.batch(calls, time::now() - started);
            }
        }
        Ok(())
    }

    fn gather(&mut self, first: Job) -> Vec<Work> {
        let (mut all, mut items, mut next, now) = (Vec::new(), 0, Some(first), time::now());
        while let Some(Job { work, expires }) = next {
            if expires <= now || work.is_needless() {
                work.fail(Cause::Overloaded.not_run());
            } else {
                items += work.items().len().max(1);
                all.push(work);
            }
            next = if items < ITEMS_AT_ONCE { self.queue.try_recv().ok() } else { None };
        }
        all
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
