//! Notices a caller that has stopped reading, with no timer or clock reading for each response.
//!
//! Data that waits to be written holds a ticket, which is counted under the current period. One timer per
//! connection ends each period. If a ticket from the previous period is still held, the caller has stalled.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::sleep,
};

use crate::net::Stream;

/// A write may always wait for one period, and never for more than two.
const PERIOD: Duration = Duration::from_secs(10);

/// What one connection has yet to write.
#[derive(Default)]
pub struct Backlog {
    /// The current period's index into `tickets`, which alternates between 0 and 1.
    period: AtomicUsize,
    tickets: [AtomicUsize; 2],
}

struct Ticket {
    backlog: Arc<Backlog>,
    period: usize,
}

impl Backlog {
    fn ticket(self: &Arc<Self>) -> Ticket {
        let period = self.period.load(Relaxed);
        self.tickets[period].fetch_add(1, Relaxed);
        Ticket { backlog: self.clone(), period }
    }

    /// Returns once something has waited too long.
    pub async fn stalled(&self) {
        loop {
            sleep(PERIOD).await;
            let earlier = 1 - self.period.load(Relaxed);
            if self.tickets[earlier].load(Relaxed) > 0 {
                return;
            }
            self.period.store(earlier, Relaxed);
        }
    }

    pub fn track(self: &Arc<Self>, bytes: Bytes) -> Unsent {
        Unsent { bytes, _ticket: self.ticket() }
    }

    pub fn watch(self: &Arc<Self>, stream: impl Stream + 'static) -> Box<dyn Stream> {
        Box::new(Watched { stream, backlog: self.clone(), blocked: None })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.backlog.tickets[self.period].fetch_sub(1, Relaxed);
    }
}

/// Part of a response. HTTP/2 keeps it until the caller's flow-control window has taken all of it.
pub struct Unsent {
    bytes: Bytes,
    _ticket: Ticket,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// A socket that holds a ticket for as long as writes to it are blocked.
struct Watched<S> {
    stream: S,
    backlog: Arc<Backlog>,
    blocked: Option<Ticket>,
}

impl<S> Watched<S> {
    fn note<T>(&mut self, written: Poll<T>) -> Poll<T> {
        if written.is_ready() {
            self.blocked = None;
        } else if self.blocked.is_none() {
            self.blocked = Some(self.backlog.ticket());
        }
        written
    }
}

impl<S: Stream> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: Stream> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.note(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.note(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;
    use crate::time;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_is_served_until_it_stops() {
        let backlog = Arc::<Backlog>::default();
        let (near, mut far) = duplex(1);
        let mut near = backlog.watch(near);
        tokio::spawn(async move { near.write_all(&[0; 100]).await });
        let reading = async {
            for _ in 0..20 {
                sleep(PERIOD * 9 / 10).await;
                far.read_u8().await.unwrap();
            }
            time::now()
        };
        let stalling = async {
            backlog.stalled().await;
            time::now()
        };
        let (last_read, stalled) = tokio::join!(reading, stalling);
        assert!((last_read + PERIOD..=last_read + 2 * PERIOD).contains(&stalled));
    }
}
