//! Bounds the time and the memory that callers' messages take while they arrive.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Sleep, sleep},
};
use tonic::Status;

use crate::{limiter::Limiter, telemetry::Shed};

/// A message up to this size takes nothing from the pool. Envoy's headers stop at 60 KiB by default.
const UNPOOLED_BYTES: usize = 64 << 10;
/// What all messages together may take beyond that.
const POOL_BYTES: usize = 128 << 20;
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);

static POOL: Semaphore = Semaphore::const_new(POOL_BYTES);

pub struct BoundedBody {
    body: Incoming,
    /// This thread's, so that counting its owners is no work shared between cores.
    limiter: Arc<Limiter>,
    received: usize,
    pool_permit: Option<SemaphorePermit<'static>>,
    /// Made only if the message has to be waited for, which is rare.
    timer: Option<Pin<Box<Sleep>>>,
}

impl BoundedBody {
    pub fn new(body: Incoming, limiter: Arc<Limiter>) -> Self {
        Self { body, limiter, received: 0, pool_permit: None, timer: None }
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), Status> {
        self.received += bytes;
        if self.received > UNPOOLED_BYTES {
            let more = POOL.try_acquire_many(bytes as u32).map_err(|_| {
                self.limiter.shared.metrics.shed(Shed::LargeMessage);
                Status::unavailable("too many large messages are arriving")
            })?;
            match &mut self.pool_permit {
                Some(pool_permit) => pool_permit.merge(more),
                none => *none = Some(more),
            }
        }
        Ok(())
    }
}

impl Body for BoundedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(context) {
            return Poll::Ready(next.map(|frame| {
                let frame = frame.map_err(|error| Status::from_error(error.into()))?;
                self.reserve(frame.data_ref().map_or(0, Bytes::len)).map(|()| frame)
            }));
        }
        ready!(
            self.timer
                .get_or_insert_with(|| Box::pin(sleep(RECEIVE_TIMEOUT)))
                .as_mut()
                .poll(context)
        );
        self.limiter.shared.metrics.shed(Shed::SlowMessage);
        Poll::Ready(Some(Err(Status::deadline_exceeded("a message must arrive within 10 s"))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
