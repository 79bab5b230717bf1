//! A caller's socket, which follows its connection from one worker thread to another.

use std::{
    io::{self, IoSlice},
    net, os,
    pin::Pin,
    task::{Context, Poll},
    thread::{self, ThreadId},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};

use crate::net::Stream;

/// A socket that is not registered with any runtime.
pub enum Socket {
    Tcp(net::TcpStream),
    Unix(os::unix::net::UnixStream),
}

enum Registered {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Socket {
    fn register(self) -> io::Result<Registered> {
        match self {
            Self::Tcp(stream) => TcpStream::from_std(stream).map(Registered::Tcp),
            Self::Unix(stream) => UnixStream::from_std(stream).map(Registered::Unix),
        }
    }
}

impl Registered {
    fn deregister(self) -> io::Result<Socket> {
        match self {
            Self::Tcp(stream) => stream.into_std().map(Socket::Tcp),
            Self::Unix(stream) => stream.into_std().map(Socket::Unix),
        }
    }
}

thread_local! {
    static THREAD: ThreadId = thread::current().id();
}

/// Registers itself with the runtime of whichever thread uses it, so that no other thread has to wake that one.
pub struct MovableSocket {
    /// None if a move has failed.
    socket: Option<Registered>,
    thread: ThreadId,
}

impl MovableSocket {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { socket: Some(socket.register()?), thread: THREAD.with(|id| *id) })
    }

    fn on_this_thread(&mut self) -> io::Result<Pin<&mut dyn Stream>> {
        if THREAD.with(|id| *id) != self.thread
            && let Some(socket) = self.socket.take()
        {
            *self = Self::new(socket.deregister()?)?;
        }
        match &mut self.socket {
            Some(Registered::Tcp(stream)) => Ok(Pin::new(stream)),
            Some(Registered::Unix(stream)) => Ok(Pin::new(stream)),
            None => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl AsyncRead for MovableSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.on_this_thread()?.poll_read(context, buffer)
    }
}

impl AsyncWrite for MovableSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.on_this_thread()?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.on_this_thread()?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.on_this_thread()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.on_this_thread()?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::{io::AsyncReadExt, runtime::Builder};

    use super::*;

    #[test]
    fn a_socket_is_read_in_order_on_threads_whose_earlier_runtimes_have_stopped() {
        let (near, mut far) = os::unix::net::UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let runtime = || Builder::new_current_thread().enable_io().build().unwrap();
        let first = runtime();
        let mut socket = first.block_on(async { MovableSocket::new(Socket::Unix(near)) }).unwrap();
        far.write_all(&[0, 1, 2]).unwrap();
        for expected in 0..3 {
            let read = || runtime().block_on(socket.read_u8()).unwrap();
            assert_eq!(thread::scope(|scope| scope.spawn(read).join()).unwrap(), expected);
        }
    }
}
