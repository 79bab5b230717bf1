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
    database::Database,
    schema,
    transactions::{Request, Transactions},
    work::Work,
};
use crate::{
    algorithm::{Kind, Params},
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
    requests: mpsc::Sender<Request>,
    database: Arc<Database>,
}

/// Serves the queue until its [`Lane`] is dropped.
pub struct Driver {
    queue: mpsc::Receiver<Request>,
    transactions: Transactions,
    database: Arc<Database>,
}

impl Lane {
    /// Work queues while the first attempt to connect lasts.
    pub fn new(database: Arc<Database>) -> (Self, Driver) {
        let (requests, queue) = mpsc::channel(QUEUE);
        let transactions = Transactions::new(database.clone());
        (Self { requests, database: database.clone() }, Driver { queue, transactions, database })
    }

    pub fn submit(&self, work: Work) {
        if !self.database.is_up() {
            return work.fail(Cause::Unavailable.not_run());
        }
        let step_timeout = match work {
            Work::Ping(_) => Duration::from_secs(86_400),
            _ => self.database.settings.timeout,
        };
        let sent = self.requests.try_send(Request {
            work,
            expires: time::now() + step_timeout,
            has_met_lock: false,
        });
        if let Err(TrySendError::Full(request) | TrySendError::Closed(request)) = sent {
            request.work.fail(Cause::Overloaded.not_run());
        }
    }
}

impl Driver {
    pub async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        while !self.queue.is_closed() {
            let ended = match self.connect().await {
                Ok(connection) => {
                    self.database.set_up();
                    pause = SHORTEST_PAUSE;
                    self.serve(&connection).await
                }
                Err(error) => Err(error),
            };
            let Err(error) = ended else { return };
            self.database.set_down(&error);
            timeout(pause, self.turn_away()).await.ok();
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// The probe is a real charge, so that a missing permission or a full disk shows.
    async fn connect(&mut self) -> Result<Connection> {
        let settings = &self.database.settings;
        let mut connection = Connection::open(settings, settings.step_timeout()).await?;
        schema::migrate(&connection, &settings.schema()).await.map_err(|fault| fault.error)?;
        self.transactions.resolve_doubt(&connection).await?;
        connection.set_lock_timeout(settings.lock_timeout());
        let params = Params::of_past_charge(Kind::FixedWindow, MINUTE, 1, u32::MAX.into())
            .as_extra_charge(1);
        let probe = Item::new(StoreId::DEFAULT, BudgetKey::new(*b"penstock's probe", 0), params);
        let work = Work::Decide(Call::single(probe), reply::channel().0);
        let request =
            Request { work, expires: time::now() + settings.timeout, has_met_lock: false };
        self.transactions.run(&connection, vec![request]).await?;
        Ok(connection)
    }

    async fn serve(&mut self, connection: &Connection) -> Result<()> {
        loop {
            let mut requests = std::mem::take(&mut self.transactions.locked_out);
            let next = match requests.is_empty() {
                true => Ok(self.queue.recv().await),
                false => timeout(LOCKED_PAUSE, self.queue.recv()).await,
            };
            match next {
                Ok(Some(first)) => self.gather(first, &mut requests),
                Ok(None) => return Ok(()),
                Err(_) => {}
            }
            let is_new_call = |request: &&Request| {
                matches!(request.work, Work::Decide(..)) && !request.has_met_lock
            };
            let (calls, started) = (requests.iter().filter(is_new_call).count(), time::now());
            // A reset has a transaction of its own, so that no charge has the same moment.
            let resets: Vec<_> = requests
                .extract_if(.., |request| matches!(request.work, Work::Reset(..)))
                .collect();
            let ran = self.transactions.run(connection, requests).await;
            if ran.is_err() {
                resets
                    .into_iter()
                    .for_each(|request| request.work.fail(Cause::Unavailable.not_run()));
                return ran;
            }
            self.transactions.run(connection, resets).await?;
            self.database.metrics.batch(calls, time::now() - started);
        }
    }

    fn gather(&mut self, first: Request, requests: &mut Vec<Request>) {
        let (mut items, mut next) = (0, Some(first));
        while let Some(request) = next {
            items += request.work.items().len().max(1);
            requests.push(request);
            next = if items < ITEMS_AT_ONCE { self.queue.try_recv().ok() } else { None };
        }
    }

    /// For what was queued as the breaker opened.
    async fn turn_away(&mut self) -> Infallible {
        while let Some(request) = self.queue.recv().await {
            request.work.fail(Cause::Unavailable.not_run());
        }
        std::future::pending().await
    }
}

/// Nothing will answer after a panic, and the metrics must say so.
impl Drop for Driver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.database.set_down(&anyhow!("its thread has failed: restart this replica"));
        }
    }
}
