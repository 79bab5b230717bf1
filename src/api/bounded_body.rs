//! Bounds the time and the memory that callers' messages take while they arrive.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Sleep, sleep};
use tonic::Status;
use tower::BoxError;

use crate::{
    limiter::Limiter,
    proto::{self, PoolShare},
    telemetry::Shed,
};

const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// A gRPC message's prefix: one byte that says whether it is compressed, and four for its length.
const GRPC_PREFIX_BYTES: usize = 5;

/// A request body that holds one message. A large one holds a share of the memory pool until it is dropped.
pub struct BoundedBody<B> {
    body: B,
    /// This thread's limiter, whose reference count is not shared between cores.
    limiter: Arc<Limiter>,
    received: usize,
    /// As much of the gRPC prefix as has arrived. None if the body is JSON.
    grpc_prefix: Option<[u8; GRPC_PREFIX_BYTES]>,
    pool_share: Option<PoolShare>,
    /// The receive timeout. It is created only if the message has to be waited for, which is rare.
    timer: Option<Pin<Box<Sleep>>>,
}

impl<B> BoundedBody<B> {
    pub fn json(body: B, limiter: Arc<Limiter>) -> Self {
        Self { body, limiter, received: 0, grpc_prefix: None, pool_share: None, timer: None }
    }

    pub fn grpc(body: B, limiter: Arc<Limiter>) -> Self {
        Self { grpc_prefix: Some([0; GRPC_PREFIX_BYTES]), ..Self::json(body, limiter) }
    }

    fn admit(&mut self, data: &[u8]) -> Result<(), Status> {
        let before = self.received;
        self.received += data.len();
        if let Some(prefix) = &mut self.grpc_prefix {
            prefix.iter_mut().skip(before).zip(data).for_each(|(kept, byte)| *kept = *byte);
            let [_, length @ ..] = *prefix;
            // tonic would unpack and decode any further messages, only to drop them.
            if self.received > GRPC_PREFIX_BYTES + u32::from_be_bytes(length) as usize {
                return Err(Status::invalid_argument("a call has one message"));
            }
        } else if self.received > proto::MAX_MESSAGE_BYTES {
            return Err(Status::resource_exhausted(proto::MESSAGE_TOO_LARGE));
        }
        if self.received > proto::UNPOOLED_BYTES {
            let more = proto::take_from_pool(data.len())?;
            match &mut self.pool_share {
                Some(share) => share.merge(more),
                none => *none = Some(more),
            }
        }
        Ok(())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for BoundedBody<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(context) {
            return Poll::Ready(next.map(|frame| {
                let frame = frame.map_err(|error| Status::from_error(error.into()))?;
                self.admit(frame.data_ref().map_or(&[], |data| data)).map(|()| frame)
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
