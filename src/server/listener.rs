//! Accepts connections and hands them to the workers.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::net::TcpListener;

use super::{connection::Protocol, worker::Workers};

/// Accepting fails when descriptors run out, and would fail again at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

pub struct Listener {
    socket: TcpListener,
    protocol: Protocol,
    /// As bound, with the real port if 0 was asked for.
    pub address: String,
}

impl Listener {
    pub async fn bind(flag: &str, address: &str, protocol: Protocol) -> Result<Self> {
        let socket = TcpListener::bind(address).await;
        let socket = socket.with_context(|| format!("cannot listen on {flag} {address}"))?;
        Ok(Self { address: socket.local_addr()?.to_string(), socket, protocol })
    }

    pub async fn accept(self, workers: Arc<Workers>) {
        loop {
            match self.socket.accept().await.and_then(|(stream, _)| stream.into_std()) {
                Ok(stream) => workers.assign(stream, self.protocol).await,
                Err(error) => {
                    tracing::warn!(%error, address = self.address, "cannot accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }
}
