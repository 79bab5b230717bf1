//! Streams replies that can be long. Each is written in chunks, no faster than it is read, and the number
//! being written at once is bounded.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame};
use http_body_util::Either;
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc},
    time::timeout,
};
use tonic::Status;

use super::reply::{Reply, reply};
use crate::{
    limiter::Shared,
    telemetry::Shed,
    time::{self, Instant},
};

// Each kind of reply has its own semaphore, so that scrapers cannot lock an operator out.
pub static SCRAPES: Semaphore = Semaphore::const_new(16);
pub static STATUS_LISTINGS: Semaphore = Semaphore::const_new(4);
pub static OVERRIDE_LISTINGS: Semaphore = Semaphore::const_new(4);

const CHUNK_BYTES: usize = 32 << 10;
const TURN_TIMEOUT: Duration = Duration::from_secs(5);
/// The total time that a reply may wait for its reader, so that a slow one cannot hold a permit for ever.
const READER_TIMEOUT: Duration = Duration::from_secs(60);

enum Chunk {
    More(Bytes),
    Last(Bytes),
    Failed(Status),
}

/// The writing end of a reply. If it is dropped before it has finished, the reply is broken off.
pub struct Sender {
    chunks: mpsc::Sender<Chunk>,
    _turn: SemaphorePermit<'static>,
}

impl Sender {
    /// Fails if the reader has gone.
    pub async fn send(&self, bytes: Vec<u8>) -> Result<(), Status> {
        self.chunks.send(Chunk::More(bytes.into())).await.map_err(|_| broken_off())
    }

    pub async fn finish(self, last: Result<Vec<u8>, Status>) {
        self.chunks
            .send(last.map_or_else(Chunk::Failed, |last| Chunk::Last(last.into())))
            .await
            .ok();
    }
}

fn broken_off() -> Status {
    Status::internal("the reply was broken off")
}

/// Waits for a permit from `turns`, and replies with what the task that `start` spawns sends. A failure
/// before the first chunk is an ordinary error, and a reply of one chunk has a `Content-Length`.
pub async fn stream(
    shared: &Arc<Shared>,
    turns: &'static Semaphore,
    content_type: &'static str,
    start: impl FnOnce(Sender),
) -> Result<Reply, Status> {
    let Ok(Ok(turn)) = timeout(TURN_TIMEOUT, turns.acquire()).await else {
        shared.metrics.shed(Shed::Listing);
        return Err(Status::unavailable("too many replies of this kind are being written"));
    };
    let (sender, mut chunks) = mpsc::channel(1);
    start(Sender { chunks: sender, _turn: turn });
    match chunks.recv().await.ok_or_else(broken_off)? {
        Chunk::Failed(status) => Err(status),
        Chunk::Last(all) => Ok(reply(StatusCode::OK, content_type, all)),
        Chunk::More(first) => {
            let body = Streamed {
                first: Some(first),
                chunks: Some(chunks),
                handed_over: None,
                waited: Duration::ZERO,
                shared: shared.clone(),
            };
            let body = Either::Right(axum::body::Body::new(body));
            Ok(reply(StatusCode::OK, content_type, "").map(|_| body))
        }
    }
}

/// Like [`stream`], but runs `write` on a blocking thread, so that it delays no calls.
pub async fn write(
    shared: &Arc<Shared>,
    turns: &'static Semaphore,
    content_type: &'static str,
    write: impl FnOnce(&mut dyn io::Write, &Shared) -> io::Result<()> + Send + 'static,
) -> Result<Reply, Status> {
    let task_shared = shared.clone();
    let work = move |sender| {
        let mut writer = Writer { sender, buffer: Vec::new() };
        if write(&mut writer, &task_shared).is_ok() {
            writer.sender.chunks.blocking_send(Chunk::Last(writer.buffer.into())).ok();
        }
    };
    let start = |sender| drop(tokio::task::spawn_blocking(move || work(sender)));
    stream(shared, turns, content_type, start).await
}

struct Writer {
    sender: Sender,
    buffer: Vec<u8>,
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() + bytes.len() > CHUNK_BYTES {
            self.flush()?;
        }
        self.buffer.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let full = std::mem::replace(&mut self.buffer, Vec::with_capacity(CHUNK_BYTES));
        let sent = self.sender.chunks.blocking_send(Chunk::More(full.into()));
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// A chunked body. On an error hyper closes the connection early, so no client takes the body as complete.
struct Streamed {
    first: Option<Bytes>,
    /// None after the last chunk.
    chunks: Option<mpsc::Receiver<Chunk>>,
    /// When hyper took the latest chunk. It asks for the next once it has room.
    handed_over: Option<Instant>,
    waited: Duration,
    shared: Arc<Shared>,
}

impl Body for Streamed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = self.get_mut();
        let Some(chunks) = &mut this.chunks else { return Poll::Ready(None) };
        this.waited += this.handed_over.take().map_or(Duration::ZERO, |at| time::now() - at);
        if this.waited > READER_TIMEOUT {
            this.shared.metrics.shed(Shed::SlowReader);
            return Poll::Ready(Some(Err(Status::deadline_exceeded("the reader is too slow"))));
        }
        let next = match this.first.take() {
            Some(first) => Some(Chunk::More(first)),
            None => ready!(chunks.poll_recv(context)),
        };
        this.handed_over = Some(time::now());
        Poll::Ready(Some(match next {
            Some(Chunk::More(bytes)) => Ok(Frame::data(bytes)),
            Some(Chunk::Last(bytes)) => {
                this.chunks = None;
                Ok(Frame::data(bytes))
            }
            Some(Chunk::Failed(status)) => {
                tracing::warn!(error = status.message(), "a listing is broken off");
                Err(status)
            }
            None => Err(broken_off()),
        }))
    }
}
