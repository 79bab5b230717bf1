//! Finds out whether a node that gives no answer is of another kind than the URL says. It sends no secret.

use std::time::Duration;

use anyhow::anyhow;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    net,
    store::redis::{
        RedisSettings,
        errors::{HAS_NO_TLS, HAS_TLS},
        settings::url::Address,
    },
    tls::{Checks, ClientTls},
};

const TIMEOUT: Duration = Duration::from_millis(500);

/// The first byte of a TLS alert.
const ALERT: u8 = 21;

/// Returns the error to report, if the node answers in another way than the settings expect.
pub async fn mismatch(node: &Address, settings: &RedisSettings) -> Option<anyhow::Error> {
    let (Address::Tcp { host, port }, uses_tls) = (node, settings.url.tls) else { return None };
    let connect = async || TcpStream::connect((host.as_str(), *port)).await.ok();
    let in_plain_text = async {
        let mut stream = connect().await?;
        stream.write_all(b"*1\r\n$4\r\nPING\r\n").await.ok()?;
        match stream.read_u8().await.ok()? {
            b'+' | b'-' => uses_tls.then(|| anyhow!(HAS_NO_TLS)),
            ALERT => None,
            _ => Some(anyhow!("this server speaks another protocol")),
        }
    };
    let over_tls = async {
        if !uses_tls {
            let tls = ClientTls { checks: Checks::Nothing, ..ClientTls::default() };
            return tls.connect(host, connect().await?).await.ok().map(|_| anyhow!(HAS_TLS));
        }
        // TLS 1.3 refuses a client's certificate after the handshake, and the Redis client hides that error.
        let mut stream = settings.tls.connect(host, connect().await?).await.ok()?;
        stream.read_u8().await.err().filter(|error| !net::is_unreachable(error)).map(Into::into)
    };
    let (over_tls, in_plain_text) =
        tokio::join!(timeout(TIMEOUT, over_tls), timeout(TIMEOUT, in_plain_text));
    over_tls.ok().flatten().or(in_plain_text.ok().flatten())
}
