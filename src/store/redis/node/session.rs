//! A connection to a node, and the batches that are in flight on it. Redis answers them in order.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, future::BoxFuture};
use redis::Value;

use super::{connection::Connection, pipeline::Pipeline};
use crate::{
    algorithm::Action,
    store::{
        Item,
        batcher::{Breaker, Room, Window},
    },
    time::{self, Instant},
};

/// Dropping a session fails its requests as being in doubt.
pub struct Session {
    pub connection: Connection,
    /// The requests that are to be sent next.
    pub next: Pipeline,
    in_flight: VecDeque<InFlight>,
    window: Window,
    breaker: Arc<Breaker>,
    timeout: Duration,
}

struct InFlight {
    pipeline: Pipeline,
    requests: usize,
    /// Its timeout starts when it is first polled, which is when the batch is the oldest in flight.
    replies: BoxFuture<'static, Result<Vec<Value>>>,
    sent_at: Instant,
    was_alone: bool,
    /// No new batch may follow until this one is answered.
    holds_back: bool,
}

pub struct Answered {
    pub pipeline: Pipeline,
    pub replies: Vec<Value>,
    pub round_trip: Duration,
}

impl Session {
    pub fn new(
        connection: Connection,
        next: Pipeline,
        breaker: Arc<Breaker>,
        timeout: Duration,
    ) -> Self {
        let (in_flight, window) = Default::default();
        Self { connection, next, in_flight, window, breaker, timeout }
    }

    pub fn room(&self) -> Room {
        match self.in_flight.back() {
            Some(latest) if latest.holds_back => Room::Full,
            _ => self.window.room(|| time::now() - self.in_flight[0].sent_at),
        }
    }

    pub fn send_next(&mut self) {
        // Redis may refuse a batch and run the one behind it, as when it lacks only the first one's script.
        // No caller waits for a refund without a record, and a later check must not overtake it.
        let is_refund =
            |item: &Item| item.params().action == Action::Refund && item.record.is_none();
        let has_refund = self.next.calls().flat_map(|call| &call.items).any(is_refund);
        let pipeline = self.next.take();
        self.send(pipeline, has_refund);
    }

    /// Sends again the requests that Redis has refused, ahead of any new batch.
    pub fn resend(&mut self, pipeline: Pipeline) {
        self.send(pipeline, true);
    }

    fn send(&mut self, pipeline: Pipeline, holds_back: bool) {
        let (breaker, timeout) = (self.breaker.clone(), self.timeout);
        let (requests, was_alone) = (pipeline.requests().count(), self.in_flight.is_empty());
        let replies = self.connection.start(pipeline.commands());
        let replies = async move { Ok(breaker.wait(timeout, replies).await??) }.boxed();
        self.window.note_sent(requests);
        let sent_at = time::now();
        self.in_flight.push_back(InFlight {
            pipeline,
            requests,
            replies,
            sent_at,
            was_alone,
            holds_back,
        });
    }

    /// Waits for the replies to the oldest batch in flight, if there is one. It is safe to cancel.
    pub async fn receive(&mut self) -> Option<Result<Answered>> {
        let oldest = &mut self.in_flight.front_mut()?.replies;
        let replies = poll_fn(|context| self.connection.poll(oldest.as_mut(), context)).await;
        let InFlight { pipeline, requests, sent_at, was_alone, .. } = self.in_flight.pop_front()?;
        let round_trip = time::now() - sent_at;
        self.window.note_answered(requests, was_alone, round_trip);
        Some(replies.map(|replies| Answered { pipeline, replies, round_trip }))
    }
}
