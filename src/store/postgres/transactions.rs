//! Runs a batch of requests as a transaction, and handles locked rows, races and broken connections.

mod budgets;
mod charge_rows;
mod commits;
mod decide;
mod ended_windows;
mod locks;
mod records;
mod window;
pub mod work;

use std::{sync::Arc, time::Duration};

use anyhow::Result;

pub use self::{budgets::WindowChange, ended_windows::WindowId, locks::Key};
use self::{
    commits::Commits,
    decide::Decided,
    locks::OnLock,
    work::{Outcome, Request},
};
use super::{connection::Connection, database::Database, errors::Fault};
use crate::{
    store::{Cause, batcher::Request as _},
    time::{self, Instant},
};

/// A conflict usually means that another replica inserted a row first, which the next try can then lock.
const MOST_CONFLICTS: usize = 16;
/// After a lock timeout, transactions skip locked rows for this long instead of waiting for them.
const SKIP_LOCKS_FOR: Duration = Duration::from_secs(10);

pub struct Transactions {
    database: Arc<Database>,
    commits: Commits,
    skips_locks_until: Instant,
    /// The requests of a transaction that may have committed, each with its outcome if it did.
    in_doubt: Vec<(Request, Outcome)>,
    /// Requests that need a locked row, to be tried again.
    pub locked_out: Vec<Request>,
}

impl Transactions {
    pub fn new(database: Arc<Database>) -> Self {
        let (in_doubt, locked_out) = Default::default();
        Self {
            database,
            commits: Commits::new(),
            skips_locks_until: time::now(),
            in_doubt,
            locked_out,
        }
    }

    /// Answers the requests that were in doubt when the last connection broke.
    pub async fn resolve_doubt(&mut self, connection: &Connection) -> Result<()> {
        if !self.in_doubt.is_empty() {
            let has_committed =
                self.commits.has_latest_committed(connection, self.database.now()).await?;
            for (Request { work, .. }, outcome) in self.in_doubt.drain(..) {
                match has_committed {
                    true => work.answer(outcome),
                    false => work.fail(Cause::Unavailable.not_run()),
                }
            }
        }
        Ok(())
    }

    /// Runs the requests and answers them. After an error, the connection must not be used again.
    pub async fn run(&mut self, connection: &Connection, requests: Vec<Request>) -> Result<()> {
        let (mut batches, mut conflicts) = (vec![requests], 0);
        while let Some(requests) = batches.pop() {
            let mut requests = self.drop_unwanted(requests);
            if requests.is_empty() {
                continue;
            }
            let is_skipping = time::now() < self.skips_locks_until;
            let on_lock = if is_skipping { OnLock::Skip } else { OnLock::Wait };
            let Err(fault) = self.attempt(connection, &mut requests, on_lock).await else {
                continue;
            };
            if fault.is_conflict() && conflicts < MOST_CONFLICTS {
                conflicts += 1;
                batches.push(requests);
            } else if fault.is_bad_value() && requests.len() > 1 {
                // Halve the batch to find the request that has the value.
                batches.extend([requests.split_off(requests.len() / 2), requests]);
            } else if fault.is_bad_value() {
                self.database.warn(&fault.error);
                requests.into_iter().for_each(|request| request.fail(Cause::Unreadable.not_run()));
            } else if !fault.is_lock_timeout() {
                let unsent = batches.into_iter().flatten().chain(self.locked_out.drain(..));
                requests
                    .into_iter()
                    .chain(unsent)
                    .for_each(|request| request.work.fail(fault.failure()));
                return Err(fault.error);
            } else if !is_skipping {
                self.skips_locks_until = time::now() + SKIP_LOCKS_FOR;
                batches.push(requests);
            } else if requests.len() > 1 {
                // `SKIP LOCKED` did not avoid this lock, so halve the batch to find which request needs it.
                batches.extend([requests.split_off(requests.len() / 2), requests]);
            } else {
                requests.into_iter().for_each(|request| self.lock_out(request));
            }
        }
        Ok(())
    }

    fn drop_unwanted(&mut self, mut requests: Vec<Request>) -> Vec<Request> {
        let now = time::now();
        for request in requests.extract_if(.., |request| request.is_unwanted(now)) {
            if request.has_met_lock {
                self.skips_locks_until = now + SKIP_LOCKS_FOR;
            }
            let cause = if request.has_met_lock { Cause::TimedOut } else { Cause::Overloaded };
            request.work.fail(cause.not_run());
        }
        requests
    }

    /// Tries one transaction. The requests stay in `requests` only if they have certainly not taken effect.
    async fn attempt(
        &mut self,
        connection: &Connection,
        requests: &mut Vec<Request>,
        on_lock: OnLock,
    ) -> Result<(), Fault> {
        let work: Vec<_> = requests.iter().map(|request| &request.work).collect();
        let Decided { outcomes, mut writes } =
            match decide::begin(connection, &self.database, &work, on_lock).await {
                Err(fault)
                    if fault.is_conflict() || fault.is_lock_timeout() || fault.is_bad_value() =>
                {
                    return connection.roll_back().await.and(Err(fault));
                }
                decided => decided?,
            };
        let ended = if writes.is_empty() {
            // Nothing was written, and committing only row locks would still wait for the disk.
            connection.roll_back().await
        } else {
            writes.push(self.commits.next(self.database.now()));
            connection.commit(&writes).await.map(drop)
        };
        match ended {
            Ok(()) => {
                for (request, outcome) in requests.drain(..).zip(outcomes) {
                    match outcome {
                        Outcome::Locked => self.lock_out(request),
                        outcome => request.work.answer(outcome),
                    }
                }
                Ok(())
            }
            Err(fault) if fault.in_doubt => {
                self.in_doubt = requests.drain(..).zip(outcomes).collect();
                Err(Fault { in_doubt: false, ..fault })
            }
            Err(fault) => Err(fault),
        }
    }

    fn lock_out(&mut self, request: Request) {
        self.locked_out.push(Request { has_met_lock: true, ..request });
    }
}
