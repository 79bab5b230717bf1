//! Accepts connections and hands them to the workers.

use std::{
    fs, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::{self, fs::FileTypeExt},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpSocket, UnixListener, lookup_host};

use super::{connection::Protocol, socket::Socket, worker::Workers};

/// `accept` fails when file descriptors run out, and an immediate retry would fail again.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);
/// Large, because a whole service mesh connects at once after a rollout.
const BACKLOG: u32 = 4096;

enum Bound {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub struct Listener {
    bound: Bound,
    /// The bound address, with the real port if 0 was asked for.
    pub address: String,
}

impl Listener {
    pub async fn bind(flag: &str, address: &str) -> Result<Self> {
        let bound = match address.strip_prefix("unix:") {
            Some(path) => bind_unix(path).map(Bound::Unix),
            None => bind_tcp(address).await.map(Bound::Tcp),
        };
        let bound = bound.with_context(|| format!("cannot listen on {address} ({flag})"))?;
        let address = match &bound {
            Bound::Tcp(listener) => listener.local_addr()?.to_string(),
            Bound::Unix(_) => address.to_owned(),
        };
        Ok(Self { bound, address })
    }

    pub fn is_on_loopback(&self) -> bool {
        match &self.bound {
            Bound::Tcp(listener) => {
                listener.local_addr().is_ok_and(|local| local.ip().is_loopback())
            }
            Bound::Unix(_) => true,
        }
    }

    pub async fn accept(self, protocol: Protocol, uses_tls: bool, workers: Arc<Workers>) {
        loop {
            match self.next().await {
                Ok(socket) => workers.assign(socket, protocol.clone(), uses_tls),
                Err(error) => {
                    tracing::warn!(%error, address = self.address, "cannot accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    async fn next(&self) -> io::Result<Socket> {
        match &self.bound {
            Bound::Tcp(listener) => listener.accept().await?.0.into_std().map(Socket::Tcp),
            Bound::Unix(listener) => listener.accept().await?.0.into_std().map(Socket::Unix),
        }
    }
}

async fn bind_tcp(address: &str) -> io::Result<TcpListener> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    // With no host, listen on every interface: on IPv6 and IPv4 together if possible, or else on IPv4.
    let addresses: Vec<SocketAddr> =
        match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
            Some(port) => {
                vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
            None => lookup_host(address).await?.collect(),
        };
    for address in addresses {
        outcome = outcome.or_else(|_| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            if address.is_ipv6() {
                socket2::SockRef::from(&socket).set_only_v6(false)?;
            }
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
    }
    outcome
}

/// Binds a Unix socket. It replaces a stale socket that a dead process left behind, but no other file.
fn bind_unix(path: &str) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && unix::net::UnixStream::connect(path).is_err_and(refused) {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
