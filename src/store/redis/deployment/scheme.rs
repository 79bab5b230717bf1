//! Finds out whether a node that gives no answer is of another kind than the URL says. It sends no secret.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    store::redis::{
        errors::{HAS_NO_TLS, HAS_TLS},
        settings::url::Address,
    },
    tls::{Checks, ClientTls},
};

const TIMEOUT: Duration = Duration::from_millis(500);

/// The first byte of a TLS alert.
const ALERT: u8 = 21;

/// Returns the error to report, if the node answers in another way than the URL says.
pub async fn mismatch(node: &Address, uses_tls: bool) -> Option<&'static str> {
    let Address::Tcp { host, port } = node else { return None };
    let connect = async || TcpStream::connect((host.as_str(), *port)).await.ok();
    let ping = async {
        let mut stream = connect().await?;
        stream.write_all(b"*1\r\n$4\r\nPING\r\n").await.ok()?;
        stream.read_u8().await.ok()
    };
    let handshake = async {
        let tls = ClientTls { checks: Checks::Nothing, ..ClientTls::default() };
        if uses_tls { None } else { tls.connect(host, connect().await?).await.ok() }
    };
    match tokio::join!(timeout(TIMEOUT, ping), timeout(TIMEOUT, handshake)) {
        (_, Ok(Some(_))) => Some(HAS_TLS),
        (Ok(Some(b'+' | b'-')), _) => uses_tls.then_some(HAS_NO_TLS),
        (Ok(Some(first)), _) if first != ALERT => Some("this server speaks another protocol"),
        _ => None,
    }
}
