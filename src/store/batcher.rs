//! The queue, the batching and the circuit breaker in front of one server, for any remote store.
//!
//! While the server is busy with one batch, the requests that arrive gather into the next. So a lone request
//! waits for nothing, and many requests share one round trip. There is no timer. If the server is far away, a
//! client can have several batches in flight: see [`Window`].

mod breaker;
mod window;

use std::{collections::VecDeque, future::ready, ops::RangeInclusive, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::{
    sync::{
        mpsc::{self, error::TrySendError},
        oneshot,
    },
    time::{sleep, timeout},
};

pub use self::{breaker::Breaker, window::Window};
use super::{Call, Cause, Failure};
use crate::time::{self, Instant};

/// After a batch of this weight, more requests are likely to be waiting in the callers' sockets.
const BUSY_WEIGHT: usize = 8;

/// Where a request's answer goes.
pub type Reply<T> = oneshot::Sender<Result<T, Failure>>;

/// Makes a request's reply channel. If the sender is dropped, the answer is a failure that is in doubt.
pub fn reply_channel<T>() -> (Reply<T>, impl Future<Output = Result<T, Failure>>) {
    let (reply, answer) = oneshot::channel();
    (reply, answer.map(|answer| answer.unwrap_or(Err(Cause::Unavailable.in_doubt()))))
}

/// One piece of work for a server.
pub trait Request {
    /// The deadline after which the request is not sent.
    fn expires(&self) -> Instant;

    /// Returns `None` if the request is not a decision.
    fn call(&self) -> Option<&Call>;

    fn fail(self, failure: Failure);

    /// Whether the request has expired or its caller has left. Refunds and unconditional charges are still
    /// sent if their caller has left.
    fn is_unwanted(&self, now: Instant) -> bool {
        let is_abandoned = |call: &Call| call.is_abandoned() && !call.is_unconditional();
        self.expires() <= now || self.call().is_some_and(is_abandoned)
    }
}

/// What a store supplies to have its requests batched: how to talk to one of its servers.
pub trait Client {
    type Request: Request;
    type Connection;

    const QUEUE_LENGTH: usize;
    /// A batch takes no more requests once it has this weight.
    const BATCH_WEIGHT: usize;
    /// The time from one attempt to connect to the next. It doubles with each failure.
    const RECONNECT_PAUSE: RangeInclusive<Duration>;

    /// Connects, and probes that the server can do real work. Success closes the breaker.
    async fn connect(&mut self) -> Result<Self::Connection>;

    /// Adds a request to the next batch, and returns its weight.
    fn add(&mut self, connection: &mut Self::Connection, request: Self::Request) -> usize;

    /// Sends the batch, which may be empty. Its requests are answered either here or in [`Self::idle`]. An
    /// error opens the breaker.
    async fn send(&mut self, connection: &mut Self::Connection) -> Result<()>;

    /// Waits for an event other than a request. It is cancelled when a request arrives.
    async fn idle(&mut self, connection: &mut Self::Connection) -> Wakeup;

    /// Whether a batch may be sent now. A client whose `send` waits for the answers is always idle here.
    fn room(&self, _: &Self::Connection) -> Room {
        Room::Idle
    }

    /// Reports the error that has opened the breaker. Returns false if the server is gone for good.
    fn note_outage(&mut self, error: &anyhow::Error) -> bool;

    /// Called when the breaker has closed.
    fn note_connected(&mut self) {}
}

pub enum Wakeup {
    /// A batch in flight has been answered.
    Answered,
    /// The client has work of its own for [`Client::send`].
    WorkIsDue,
    /// The connection must be replaced, and nothing is in flight. The breaker stays closed.
    Closed,
    /// The batches in flight will get no answer. The breaker opens.
    Failed(anyhow::Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// Nothing is in flight.
    Idle,
    /// A batch of at least this many requests may follow those in flight.
    ForBatchOf(usize),
    Full,
}

/// The sending end of a queue.
pub struct Batcher<R> {
    queue: mpsc::Sender<R>,
    breaker: Arc<Breaker>,
}

impl<R: Request> Batcher<R> {
    /// Returns the batcher and its connection task, which the caller must run. The task ends when the batcher
    /// is dropped. Requests wait in the queue during the first attempt to connect.
    pub fn new<C: Client<Request = R>>(
        client: C,
        breaker: Arc<Breaker>,
    ) -> (Self, impl Future<Output = ()>) {
        let (sender, queue) = mpsc::channel(C::QUEUE_LENGTH);
        let task =
            ConnectionTask { client, queue, waiting: VecDeque::new(), breaker: breaker.clone() };
        (Self { queue: sender, breaker }, task.run())
    }

    pub fn submit(&self, request: R) {
        if self.breaker.is_open() {
            return request.fail(Cause::Unavailable.not_run());
        }
        if let Err(TrySendError::Full(request) | TrySendError::Closed(request)) =
            self.queue.try_send(request)
        {
            request.fail(Cause::Overloaded.not_run());
        }
    }

    pub fn breaker(&self) -> &Arc<Breaker> {
        &self.breaker
    }

    /// Whether the connection task has ended, because its server is gone for good.
    pub fn has_ended(&self) -> bool {
        self.queue.is_closed()
    }
}

struct ConnectionTask<C: Client> {
    client: C,
    queue: mpsc::Receiver<C::Request>,
    /// Requests from the front of the queue, which are too few for a batch so far.
    waiting: VecDeque<C::Request>,
    breaker: Arc<Breaker>,
}

impl<C: Client> ConnectionTask<C> {
    async fn run(mut self) {
        let (shortest, longest) = C::RECONNECT_PAUSE.into_inner();
        let mut pause = shortest;
        while !self.queue.is_closed() {
            let started = time::now();
            let ended = match self.client.connect().await {
                Ok(connection) => {
                    pause = shortest;
                    self.serve(connection).await
                }
                Err(error) => Err(error),
            };
            // A connection that has lasted longer than the pause is replaced at once.
            let left = pause.saturating_sub(time::now() - started);
            let Err(error) = ended else {
                sleep(left).await;
                continue;
            };
            self.breaker.open();
            if !self.client.note_outage(&error) {
                self.queue.close();
            }
            timeout(left, self.fail_queued()).await.ok();
            pause = longest.min(2 * pause);
        }
        self.fail_queued().await;
    }

    /// Returns without an error if the connection or the queue is closed between batches.
    async fn serve(&mut self, mut connection: C::Connection) -> Result<()> {
        self.breaker.close();
        self.client.note_connected();
        let (mut weight, mut is_closed) = (0, false);
        loop {
            let wanted = match self.client.room(&connection) {
                Room::Idle if is_closed && self.waiting.is_empty() => return Ok(()),
                Room::Idle => Some(1),
                Room::ForBatchOf(requests) if !is_closed => Some(requests),
                Room::ForBatchOf(_) | Room::Full => None,
            };
            let has_enough = |waiting: &VecDeque<_>| wanted.is_some_and(|n| waiting.len() >= n);
            tokio::select! {
                biased;
                wakeup = self.client.idle(&mut connection) => match wakeup {
                    Wakeup::Answered => continue,
                    Wakeup::WorkIsDue => {
                        self.client.send(&mut connection).await?;
                        continue;
                    }
                    Wakeup::Closed => return Ok(()),
                    Wakeup::Failed(error) => return Err(error),
                },
                () = ready(()), if has_enough(&self.waiting) => {}
                request = self.queue.recv(), if wanted.is_some() => {
                    is_closed = request.is_none();
                    self.waiting.extend(request);
                    while !has_enough(&self.waiting) && let Ok(request) = self.queue.try_recv() {
                        self.waiting.push_back(request);
                    }
                    // The room may have gone during the wait, if a batch in flight has become overdue.
                    if !has_enough(&self.waiting) || self.client.room(&connection) == Room::Full {
                        continue;
                    }
                }
            }
            if (BUSY_WEIGHT..C::BATCH_WEIGHT).contains(&weight) {
                // Let the thread read more calls first, since a round trip costs as much as ten calls.
                tokio::task::yield_now().await;
            }
            weight = self.fill_batch(&mut connection);
            self.client.send(&mut connection).await?;
        }
    }

    /// Adds the queued requests to the next batch, and returns the batch's weight.
    fn fill_batch(&mut self, connection: &mut C::Connection) -> usize {
        let (mut weight, now) = (0, time::now());
        while weight < C::BATCH_WEIGHT
            && let Some(request) = self.next_queued()
        {
            if request.is_unwanted(now) {
                request.fail(Cause::Overloaded.not_run());
            } else {
                weight += self.client.add(connection, request);
            }
        }
        weight
    }

    fn next_queued(&mut self) -> Option<C::Request> {
        self.waiting.pop_front().or_else(|| self.queue.try_recv().ok())
    }

    /// Fails the requests that were queued before the breaker opened. It returns only if the queue is closed.
    async fn fail_queued(&mut self) {
        // `recv` alone would stop after a few, to let other tasks run.
        while let Some(request) = match self.next_queued() {
            None => self.queue.recv().await,
            request => request,
        } {
            request.fail(Cause::Unavailable.not_run());
        }
    }
}
